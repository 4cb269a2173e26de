//! What a caller asks of a generation, and what it gets for each token.

use soliton_graph::{Penalties, Sampled, Sampling, TokenId};

use crate::Error;

pub const MAX_TOP_LOGPROBS: usize = 20;

/// A grammar. It is called on the engine's thread, and its error or panic fails its own request alone.
pub trait Guide: Send {
    /// The tokens that may come next, as [`LogitsProcessors::allowed`](soliton_graph::LogitsProcessors::allowed). `None` is any.
    /// It is called at most once for each token.
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String>;

    /// Takes each token that is picked, except one that ends the generation.
    fn push(&mut self, token: TokenId) -> Result<(), String>;

    /// A copy that shares no state, to follow draft tokens with. Without one, the reply gets none.
    fn fork(&self) -> Option<Box<dyn Guide>> {
        None
    }
}

pub struct Request {
    pub sampling: Sampling,
    /// Generation ends after one of these.
    pub stops: Vec<TokenId>,
    pub max_tokens: usize,
    /// Added to these tokens' logits.
    pub bias: Vec<(TokenId, f32)>,
    pub penalties: Penalties,
    /// How many of the likeliest tokens to report at each step, up to [`MAX_TOP_LOGPROBS`].
    pub top_logprobs: usize,
    /// Offsets in the prompt at which messages start. A model with recurrences keeps snapshots near a few of them.
    pub marks: Vec<usize>,
    pub guide: Option<Box<dyn Guide>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Generated {
    pub token: TokenId,
    /// Under the model's own distribution, as those in `top` are.
    pub logprob: f32,
    /// The likeliest first, and the lowest id first among equals.
    pub top: Vec<Sampled>,
}

impl Request {
    pub fn new(sampling: Sampling, stops: Vec<TokenId>, max_tokens: usize) -> Self {
        let (bias, penalties, top_logprobs, marks, guide) = Default::default();
        Self { sampling, stops, max_tokens, bias, penalties, top_logprobs, marks, guide }
    }

    pub(crate) fn check(&self, vocab: usize) -> Result<(), Error> {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let Penalties { repetition, frequency, presence } = self.penalties;
        let fault = if !(temperature.is_finite() && temperature >= 0.0) {
            format!("the temperature is {temperature}; it must be 0 or more")
        } else if !(0.0..=1.0).contains(&top_p) {
            format!("top-p is {top_p}; it must be from 0 to 1")
        } else if !(0.0..=1.0).contains(&min_p) {
            format!("min-p is {min_p}; it must be from 0 to 1")
        } else if !(0.01..=100.0).contains(&repetition) {
            format!("the repetition penalty is {repetition}; it must be from 0.01 to 100, and 1 is none")
        } else if !(-100.0..=100.0).contains(&frequency) {
            format!("the frequency penalty is {frequency}; it must be from -100 to 100")
        } else if !(-100.0..=100.0).contains(&presence) {
            format!("the presence penalty is {presence}; it must be from -100 to 100")
        } else if self.top_logprobs > MAX_TOP_LOGPROBS {
            format!("{} top log-probabilities were asked for; the most is {MAX_TOP_LOGPROBS}", self.top_logprobs)
        } else if let Some((TokenId(id), _)) = self.bias.iter().find(|(token, _)| token.index() >= vocab) {
            format!("token id {id} has a bias, but is outside the model's vocabulary of {vocab}")
        } else if let Some((TokenId(id), bias)) = self.bias.iter().find(|(_, bias)| !(-1e6..=1e6).contains(bias)) {
            format!("the bias of token id {id} is {bias}; it must be from -1000000 to 1000000")
        } else {
            return Ok(());
        };
        Err(Error::Input(fault))
    }
}
