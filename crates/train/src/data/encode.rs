//! From a record to the words of its samples.

use serde_json::{Map, Value};
use soliton_graph::TokenId;
use soliton_models::{Checkpoint, Placement};

use super::chat::Turns;
use super::example::{Example, Shape};
use super::fields::{Findings, Omission};
use super::record::Reader;
use super::spool::{DIVISIBLE, STARTS_RECORD, STARTS_SAMPLE, SUPERVISED, WORSE};
use super::{Objective, Options, format1};

pub struct Encoder<'a> {
    checkpoint: &'a Checkpoint,
    reader: Reader<'a>,
    format_1: bool,
    /// Or why the model cannot learn conversations.
    turns: Result<Turns<'a>, String>,
}

#[derive(Default)]
pub struct Encoded {
    /// A record that is left out has none.
    pub shape: Option<Shape>,
    pub samples: Vec<Vec<u32>>,
    pub end_tokens: Vec<TokenId>,
}

impl<'a> Encoder<'a> {
    pub fn new(checkpoint: &'a Checkpoint, options: &'a Options, objective: Objective) -> Self {
        let has_template = !matches!(checkpoint.chat_template(), Err(soliton_models::Error::NotFound(_)));
        let turns = if has_template {
            Turns::new(checkpoint, options).map_err(|error| error.to_string())
        } else {
            Err(format!(
                "is a conversation, but {} has no chat template; give one with --chat-template",
                checkpoint.name
            ))
        };
        let (system, vocab) = (options.system.as_deref(), checkpoint.graph.vocab());
        let is_settled = options.objective.is_some();
        let reader = Reader { schema: options.schema(), system, vocab, has_template, objective, is_settled };
        Self { checkpoint, reader, format_1: options.format_1, turns }
    }

    /// `findings` are filled even if the record is refused.
    pub fn encode(&self, record: Map<String, Value>, findings: &mut Findings) -> Result<Encoded, String> {
        let mut encoded = Encoded::default();
        let lesson = if self.format_1 {
            format1::read(record, self.reader).map(|(shape, example)| Some((shape, vec![(example, false)])))?
        } else {
            self.reader.read(record, findings)?
        };
        encoded.shape = lesson.as_ref().map(|&(shape, _)| shape);
        let flags = if encoded.shape == Some(Shape::Text) { STARTS_SAMPLE | DIVISIBLE } else { STARTS_SAMPLE };
        for (example, worse) in lesson.into_iter().flat_map(|(_, examples)| examples) {
            for mut sample in self.samples(example, &mut encoded, findings)? {
                // Nothing predicts the first token, and nothing after the last supervised one matters.
                let last = sample.iter().rposition(|&word| word & SUPERVISED != 0).filter(|&last| last > 0);
                let Some(last) = last else { continue };
                sample.truncate(last + 1);
                sample[0] = sample[0] & !SUPERVISED | flags | if worse { WORSE } else { 0 };
                encoded.samples.push(sample);
            }
        }
        if encoded.samples.is_empty() {
            encoded.samples.push(vec![STARTS_SAMPLE]);
        }
        encoded.samples[0][0] |= STARTS_RECORD;
        // Both answers of a pair may have had the same thing left out.
        findings.omitted.dedup();
        Ok(encoded)
    }

    fn samples(
        &self,
        example: Example,
        encoded: &mut Encoded,
        findings: &mut Findings,
    ) -> Result<Vec<Vec<u32>>, String> {
        Ok(match example {
            Example::Chat(conversation, context) => {
                let samples =
                    self.turns.as_ref()?.samples(conversation, &context).map_err(|error| error.to_string())?;
                encoded.end_tokens.extend(samples.ends);
                findings.omitted.extend(samples.lost_reasoning.then_some(Omission::Reasoning));
                samples.words
            }
            Example::Pair { prompt, completion } => {
                let given = self.tokens(&prompt, Placement::Rendered)?.into_iter().map(|token| token.0);
                vec![given.chain(self.ended(&completion, Placement::Continuation)?).collect()]
            }
            Example::Text(text) if text.trim().is_empty() => Vec::new(),
            Example::Text(text) => vec![self.ended(&text, Placement::Start)?],
            Example::Ids(ids) => vec![ids.into_iter().map(|(id, on)| if on { id | SUPERVISED } else { id }).collect()],
        })
    }

    fn tokens(&self, text: &str, placement: Placement) -> Result<Vec<TokenId>, String> {
        let tokens = self.checkpoint.tokenizer().and_then(|tokenizer| tokenizer.encode(text, placement));
        tokens.map_err(|error| error.to_string())
    }

    /// All supervised, with one end token after it.
    fn ended(&self, text: &str, placement: Placement) -> Result<Vec<u32>, String> {
        let mut tokens = self.tokens(text, placement)?;
        if !tokens.last().is_some_and(|last| self.checkpoint.end_tokens.contains(last)) {
            tokens.extend(self.checkpoint.eos());
        }
        Ok(tokens.into_iter().map(|token| token.0 | SUPERVISED).collect())
    }
}
