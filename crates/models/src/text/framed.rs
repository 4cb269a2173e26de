//! An encoder's tokenizer, which puts special tokens around a text or a pair of texts.

use std::path::Path;

use soliton_graph::TokenId;
use soliton_graph::encoder::Sample;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, NormalizerWrapper, Token};

use super::TokenizerConfig;
use super::encoder::{Encoder, Input};
use super::tokenizer::{damaged, read_core};
use crate::settings::Settings;
use crate::{Error, Result};

/// Ids that stand for the first text and the second in a [`Frame`].
const TEXTS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// The ids that the tokenizer makes of a text or a pair, each with its segment.
pub struct Frame(Vec<(u32, u8)>);

impl Frame {
    /// How many tokens it adds.
    pub fn added(&self) -> usize {
        self.0.iter().filter(|(id, _)| !TEXTS.contains(id)).count()
    }

    /// The tokens before the first text, and those after it.
    pub fn ends(&self) -> [Vec<TokenId>; 2] {
        let mut ends = self.0.split(|&(id, _)| id == TEXTS[0]);
        [(); 2].map(|()| ends.next().into_iter().flatten().map(|&(id, _)| TokenId(id)).collect())
    }

    pub fn fill(&self, texts: &[&[TokenId]]) -> Sample {
        let mut sample = Sample::default();
        for &(id, segment) in &self.0 {
            match TEXTS.iter().position(|&text| text == id) {
                Some(text) => sample.tokens.extend(texts[text]),
                None => sample.tokens.push(TokenId(id)),
            }
            sample.segments.resize(sample.tokens.len(), segment);
        }
        sample
    }
}

pub struct FramedTokenizer {
    core: tokenizers::Tokenizer,
    encoder: Encoder,
    pub single: Frame,
    pub pair: Frame,
}

impl FramedTokenizer {
    /// `settings` are those of `tokenizer_config.json`. `segments` is how many the model tells apart.
    pub fn read(
        path: &Path,
        config: &TokenizerConfig,
        settings: &Settings,
        lower_case: bool,
        segments: usize,
    ) -> Result<Self> {
        let damaged = |error| damaged(path, error);
        let mut core = read_core(path, config)?;
        if settings.text("truncation_side")?.is_some_and(|side| side != "right") {
            return Err(settings.unsupported("truncation_side", "only a text's end can be cut"));
        }
        // As in transformers, the config wins where the two files disagree.
        if let Some(&NormalizerWrapper::BertNormalizer(mut bert)) = core.get_normalizer() {
            bert.lowercase = settings.flag("do_lower_case", bert.lowercase)?;
            bert.handle_chinese_chars = settings.flag("tokenize_chinese_chars", bert.handle_chinese_chars)?;
            bert.strip_accents = settings.get("strip_accents", "true, false or null")?.or(bert.strip_accents);
            core.with_normalizer(Some(bert)).map_err(damaged)?;
        }
        if lower_case {
            let steps = [Lowercase.into()].into_iter().chain(core.get_normalizer().cloned()).collect();
            core.with_normalizer(Some(Sequence::new(steps))).map_err(damaged)?;
        }
        let text =
            |index: usize| Encoding::from_tokens(vec![Token::new(TEXTS[index], String::new(), (0, 0))], index as u32);
        let frame = |second| {
            let framed = core.post_process(text(0), second, true).map_err(damaged)?;
            let segment = |&type_id: &u32| type_id.min(segments as u32 - 1) as u8;
            Result::Ok(Frame(framed.get_ids().iter().copied().zip(framed.get_type_ids().iter().map(segment)).collect()))
        };
        let (single, pair) = (frame(None)?, frame(Some(text(1)))?);
        Ok(Self { encoder: Encoder::new(&core).map_err(damaged)?, core, single, pair })
    }

    /// With nothing around it. A special token that is spelt out becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>> {
        let mut ids = Vec::new();
        let encoded = self.encoder.encode(&self.core, text, Input::Plain, &mut |id, _| ids.push(TokenId(id)));
        encoded.map(|()| ids).map_err(|error| Error::Text(format!("cannot be tokenised: {error}")))
    }
}
