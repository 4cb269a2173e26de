//! How tokens are chosen, and when to stop.

use std::hash::{BuildHasher, RandomState};

use soliton_engine::Request;
use soliton_graph::{Penalties, Sampling};
use soliton_models::Modelfile;

/// Options for [`Sequence::generate`](crate::Sequence::generate). Sampling settings that are left out
/// come from the checkpoint. They apply in the order penalties, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    seed: Option<u64>,
    pub(crate) stops: Vec<String>,
    pub(crate) ignore_eos: bool,
}

impl GenerateOptions {
    /// Samples as the checkpoint says, until an end token or the end of the context.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens to generate.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Divides the logits. 0 always picks the likeliest token.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Keeps the `k` likeliest tokens. 0 is off.
    pub fn top_k(self, k: u32) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Keeps the likeliest tokens that together have probability `p`. 1 is off.
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: Some(p), ..self }
    }

    /// Keeps tokens that are at least `p` times as likely as the best. 0 is off.
    pub fn min_p(self, p: f32) -> Self {
        Self { min_p: Some(p), ..self }
    }

    /// Divides the positive logits, and multiplies the negative ones, of every token in the sequence. 1 is off.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Subtracted from a token's logit for each time that this generation has made it. 0 is off.
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency_penalty: Some(penalty), ..self }
    }

    /// Subtracted from a token's logit if this generation has made it. 0 is off.
    pub fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence_penalty: Some(penalty), ..self }
    }

    /// Makes sampling repeatable. By default each generation has a fresh seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Adds a string that ends the generation. No part of it appears in the text.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Goes on past the model's end tokens.
    pub fn ignore_eos(self, ignore: bool) -> Self {
        Self { ignore_eos: ignore, ..self }
    }

    /// Fills in what a Modelfile has besides the checkpoint's defaults.
    pub(crate) fn or(&self, modelfile: &Modelfile) -> Self {
        let (max_tokens, seed) = (self.max_tokens.or(modelfile.max_tokens()), self.seed.or(modelfile.seed()));
        Self { max_tokens, seed, stops: modelfile.stops_or(&self.stops), ..*self }
    }

    /// Takes a checkpoint's defaults. The request has no end token.
    pub(crate) fn request(&self, sampling: Sampling, penalties: Penalties) -> Request {
        let penalties = Penalties {
            repetition: self.repetition_penalty.unwrap_or(penalties.repetition),
            frequency: self.frequency_penalty.unwrap_or(penalties.frequency),
            presence: self.presence_penalty.unwrap_or(penalties.presence),
        };
        Request {
            penalties,
            ..Request::new(self.sampling(sampling), Vec::new(), self.max_tokens.unwrap_or(usize::MAX))
        }
    }

    fn sampling(&self, defaults: Sampling) -> Sampling {
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        if filtered && self.temperature.is_none() && defaults.is_greedy() {
            tracing::warn!("top-k, top-p and min-p change nothing at the default temperature of 0; set a temperature");
        }
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
        }
    }
}
