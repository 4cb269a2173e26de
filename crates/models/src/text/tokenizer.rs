//! Text to tokens.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use soliton_graph::TokenId;
use tokenizers::AddedToken;

use super::encoder::{Encoder, Input};
use super::pieces::PieceDecoder;
use super::{Detokenizer, TokenizerConfig};
use crate::{Error, Result, files};

/// Where a text goes, which decides what is put around it. "BOS" is the token that the tokenizer
/// starts every text with; many tokenizers have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Raw text that starts a sequence: transformers' `encode`, but never with a second BOS.
    Start,
    /// A template's output that starts a sequence: it gets a BOS if it has none, and nothing else.
    Rendered,
    /// Text after other tokens: no BOS, and no space in front.
    Continuation,
    /// transformers' `encode` with `add_special_tokens=False`: a BOS only if the text spells one.
    Verbatim,
}

/// Cloning shares the tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<Tables>);

struct Tables {
    core: tokenizers::Tokenizer,
    encoder: Encoder,
    pieces: PieceDecoder,
    /// The model's vocabulary, which may be larger or smaller than the tokenizer's.
    vocab: usize,
    /// What the tokenizer puts before and after a text.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    /// The tokens of [`GUARD`], if the tokenizer puts a space in front of a text.
    guard: Option<Vec<u32>>,
}

/// A private-use character, which merges with nothing. Encoded in front of a text and then cut off,
/// it takes the added space with it.
const GUARD: &str = "\u{10FFFD}";

impl Tokenizer {
    pub(crate) fn read(path: &Path, config: &TokenizerConfig, vocab: usize) -> Result<Self> {
        Self::new(read_core(path, config)?, path, vocab)
    }

    /// `path` is the file that `core` came from.
    pub(crate) fn new(core: tokenizers::Tokenizer, path: &Path, vocab: usize) -> Result<Self> {
        let damaged = |error| damaged(path, error);
        let decoder = serde_json::to_value(core.get_decoder()).map_err(|error| damaged(error.into()))?;
        let pieces = PieceDecoder::of(&decoder).ok_or_else(|| {
            let reason = "only byte-level and SentencePiece decoders are supported";
            Error::unsupported(path, format!("the decoder is {}, but {reason}", decoder["type"]))
        })?;

        let probe = core.encode("a", true).map_err(damaged)?;
        let (ids, added) = (probe.get_ids(), probe.get_special_tokens_mask());
        let (prefix, rest) = ids.split_at(added.iter().take_while(|&&added| added == 1).count());
        let (body, suffix) = rest.split_at(added[prefix.len()..].iter().take_while(|&&added| added == 0).count());
        let first = body.first().and_then(|&id| core.id_to_token(id)).unwrap_or_default();
        let guard = match pieces.bytes(&first).first() {
            Some(b' ') => Some(core.encode(GUARD, false).map_err(damaged)?.get_ids().to_vec()),
            _ => None,
        };
        let encoder = Encoder::new(&core).map_err(damaged)?;
        let (prefix, suffix) = (prefix.into(), suffix.into());
        Ok(Self(Arc::new(Tables { core, encoder, pieces, vocab, prefix, suffix, guard })))
    }

    /// As a `tokenizer.json`.
    pub(crate) fn to_json(&self) -> Result<serde_json::Value> {
        serde_json::to_value(&self.0.core)
            .map_err(|error| Error::Text(format!("the tokenizer cannot be saved: {error}")))
    }

    /// The token that every text starts with, if there is one.
    pub(crate) fn bos(&self) -> Option<TokenId> {
        self.0.prefix.first().copied().map(TokenId)
    }

    /// A special token that is spelt out in `text` becomes that token.
    pub fn encode(&self, text: &str, placement: Placement) -> Result<Vec<TokenId>> {
        self.encode_input(text, Input::Plain, placement)
    }

    /// As [`Self::encode`], for a text that has been [escaped](super::escaping).
    pub(super) fn encode_marked(&self, text: &str, placement: Placement) -> Result<Vec<TokenId>> {
        self.encode_input(text, Input::Escaped, placement)
    }

    fn encode_input(&self, text: &str, input: Input, placement: Placement) -> Result<Vec<TokenId>> {
        let Tables { prefix, suffix, guard, .. } = &*self.0;
        let mut ids = match (placement, guard) {
            (Placement::Continuation, Some(guard)) => without(self.ids(&format!("{GUARD}{text}"), input)?, guard),
            _ => self.ids(text, input)?,
        };
        match placement {
            Placement::Start | Placement::Rendered if !ids.starts_with(prefix) => {
                ids.splice(..0, prefix.iter().copied());
            }
            Placement::Continuation => ids = without(ids, prefix),
            _ => {}
        }
        if placement == Placement::Start {
            ids.extend(suffix);
        }
        ids.iter().try_for_each(|&id| self.check_within_model(id))?;
        Ok(ids.into_iter().map(TokenId).collect())
    }

    /// What [`Self::visit_escaped`] visits.
    pub(super) fn encode_escaped(&self, text: &str) -> Result<Vec<(TokenId, Range<usize>)>> {
        let mut tokens = Vec::new();
        self.visit_escaped(text, &mut |token, range| tokens.push((token, range)))?;
        Ok(tokens)
    }

    /// As [`Placement::Rendered`], for a text that a [`Dialect`](super::Dialect) has marked. Each token comes with its
    /// bytes in `text`, and an added BOS with none. After an error, the tokens that were visited mean nothing.
    pub fn visit_escaped(&self, text: &str, visit: &mut dyn FnMut(TokenId, Range<usize>)) -> Result<()> {
        let Tables { core, encoder, prefix, .. } = &*self.0;
        let mut largest = None;
        let mut pass_on = |id, range| {
            largest = largest.max(Some(id));
            visit(TokenId(id), range);
        };
        let begin = |first: Vec<(u32, Range<usize>)>, pass_on: &mut dyn FnMut(u32, Range<usize>)| {
            if !first.iter().map(|(id, _)| id).take(prefix.len()).eq(prefix) {
                prefix.iter().for_each(|&id| pass_on(id, 0..0));
            }
            first.into_iter().for_each(|(id, range)| pass_on(id, range));
        };
        // The first tokens wait until they show whether the text spells the prefix.
        let mut waiting = Some(Vec::new());
        let mut take = |id, range| {
            let Some(first) = &mut waiting else { return pass_on(id, range) };
            first.push((id, range));
            if let Some(first) = waiting.take_if(|first| first.len() >= prefix.len()) {
                begin(first, &mut pass_on);
            }
        };
        encoder.encode(core, text, Input::Escaped, &mut take).map_err(unencodable)?;
        if let Some(first) = waiting {
            begin(first, &mut pass_on);
        }
        largest.map_or(Ok(()), |id| self.check_within_model(id))
    }

    /// The tokens that no merge makes, special or not, in no order.
    pub fn added_tokens(&self) -> impl Iterator<Item = TokenId> {
        self.0.core.get_added_vocabulary().get_added_tokens_decoder().keys().copied().map(TokenId)
    }

    /// Each with its spelling, in no order.
    pub fn special_tokens(&self) -> impl Iterator<Item = (TokenId, &str)> {
        let added = self.0.core.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().filter(|(_, token)| token.special).map(|(&id, token)| (TokenId(id), &*token.content))
    }

    /// Special tokens, and ids that the tokenizer lacks, give no text. Bytes that are not UTF-8 give U+FFFD.
    pub fn decode(&self, tokens: &[TokenId]) -> String {
        let mut stream = self.detokenizer(&[]);
        let text: String = tokens.iter().map(|&token| stream.push(token)).collect();
        text + &stream.finish()
    }

    /// Streams the text of the tokens that follow `context`.
    pub fn detokenizer(&self, context: &[TokenId]) -> Detokenizer {
        let strip_first_space = self.0.pieces == PieceDecoder::SentencePiece { strip_first_space: true };
        Detokenizer::new(self.clone(), strip_first_space, context)
    }

    /// The id of a vocabulary entry, such as `<|im_end|>`.
    pub fn token_id(&self, entry: &str) -> Option<TokenId> {
        self.0.core.token_to_id(entry).map(TokenId)
    }

    /// What `token` adds to a text, which may be part of a character.
    pub fn token_bytes(&self, token: TokenId) -> Vec<u8> {
        let Tables { core, pieces, .. } = &*self.0;
        match core.get_added_vocabulary().get_added_tokens_decoder().get(&token.0) {
            Some(added) if added.special => Vec::new(),
            Some(added) if *pieces == PieceDecoder::ByteLevel => added.content.clone().into(),
            Some(added) => pieces.bytes(&added.content),
            None => core.id_to_token(token.0).map_or_else(Vec::new, |entry| pieces.bytes(&entry)),
        }
    }

    /// As [`Self::token_bytes`], but a special token gives its spelling.
    pub fn spelt_out(&self, token: TokenId) -> Vec<u8> {
        let bytes = self.token_bytes(token);
        if bytes.is_empty() { self.0.core.id_to_token(token.0).unwrap_or_default().into() } else { bytes }
    }

    /// Its entries, with the added ones.
    pub(crate) fn size(&self) -> usize {
        self.0.core.get_vocab_size(true)
    }

    fn ids(&self, text: &str, input: Input) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.0.encoder.encode(&self.0.core, text, input, &mut |id, _| ids.push(id)).map_err(unencodable)?;
        Ok(ids)
    }

    fn check_within_model(&self, id: u32) -> Result<()> {
        let Tables { core, vocab, .. } = &*self.0;
        if id as usize >= *vocab {
            return Err(Error::Text(format!(
                "the text has the token {:?} (id {id}), but the model has only {vocab} tokens; \
                 check that the tokenizer belongs to this model",
                core.id_to_token(id).unwrap_or_default()
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("pieces", &self.0.pieces).finish_non_exhaustive()
    }
}

/// A `tokenizer.json` with the tokens that `config` adds. It neither pads nor truncates.
pub(super) fn read_core(path: &Path, config: &TokenizerConfig) -> Result<tokenizers::Tokenizer> {
    let damaged = |error| damaged(path, error);
    let mut core = tokenizers::Tokenizer::from_bytes(files::read_text(path)?).map_err(damaged)?;
    core.with_padding(None).with_truncation(None).map_err(damaged)?;

    let named = config.named.values().map(|token| AddedToken::from(token, true));
    let known = core.get_added_vocabulary().get_vocab();
    let more: Vec<_> = config.added.iter().cloned().chain(named).filter(|t| !known.contains_key(&t.content)).collect();
    if !more.is_empty() {
        core.add_tokens(more).map_err(damaged)?;
    }
    Ok(core)
}

pub(super) fn damaged(path: &Path, error: tokenizers::Error) -> Error {
    // If it is whole JSON, it is what its publisher wrote.
    let remedy = match error.downcast_ref::<serde_json::Error>() {
        Some(error) if error.is_eof() || error.is_syntax() => files::download_again(path),
        _ => "use the base model's, or save it again with transformers".into(),
    };
    Error::file(path, format!("is not a valid tokenizer ({error}); {remedy}"))
}

fn unencodable(error: tokenizers::Error) -> Error {
    Error::Text(format!("the tokenizer cannot encode this text: {error}"))
}

fn without(mut ids: Vec<u32>, prefix: &[u32]) -> Vec<u32> {
    if ids.starts_with(prefix) {
        ids.drain(..prefix.len());
    }
    ids
}
