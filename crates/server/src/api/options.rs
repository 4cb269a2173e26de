//! How tokens are chosen and when to stop. Every API takes the same fields for this.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use soliton_engine::Request;
use soliton_graph::{Penalties, Sampling, TokenId};

use crate::chat::Prompt;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, brief};
use crate::job::{Images, Task};
use crate::service::Service;
use crate::{limits, reply};

pub struct Options {
    /// The engine clamps it to the room that is left.
    pub max_tokens: usize,
    /// Choices for each prompt.
    pub n: usize,
    pub top_logprobs: usize,
    pub score: bool,
    /// How many choices share [`limits::LOGPROBS`], if their log-probabilities all go into one object.
    pub listing: Option<usize>,
    pub sampling: Sampling,
    pub penalties: Penalties,
    bias: Vec<(TokenId, f32)>,
    stops: Vec<TokenId>,
    ignore_eos: bool,
}

impl Options {
    /// What a request leaves out comes from the checkpoint.
    pub fn read(service: &Service, fields: &mut Fields, max_tokens: Option<usize>) -> Result<Self> {
        let (sampling, penalties) = (service.sampling, service.penalties);
        let modelfile = &service.chatter().modelfile;
        let seed = match fields.peek("seed").as_u64() {
            Some(_) => fields.get("seed")?,
            None => fields.whole("seed", i64::MIN..=i64::MAX)?.map(i64::cast_unsigned),
        };
        let sampling = Sampling {
            temperature: fields.number("temperature", 0.0..=2.0)?.unwrap_or(sampling.temperature),
            top_k: fields.whole("top_k", -1..=u32::MAX.into())?.map_or(sampling.top_k, |k| k.max(0) as u32),
            top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(sampling.top_p),
            min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(sampling.min_p),
            seed: seed.or(modelfile.seed()).unwrap_or_else(reply::random),
        };
        let penalties = Penalties {
            repetition: fields.number("repetition_penalty", 0.01..=100.0)?.unwrap_or(penalties.repetition),
            frequency: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(penalties.frequency),
            presence: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(penalties.presence),
        };
        let mut stops = token_ids(service, fields, "stop_token_ids")?;
        if stops.len() > limits::STOPS {
            return Err(fields.error("stop_token_ids", format_args!("the limit is {} ids", limits::STOPS)));
        }
        let ignore_eos = fields.flag("ignore_eos")?;
        if !ignore_eos {
            stops.extend(service.chatter().end_tokens());
        } else {
            // It is met, since no end token counts.
            fields.value("min_tokens");
        }
        let (max_tokens, bias) = (max_tokens.or(modelfile.max_tokens()).unwrap_or(usize::MAX), bias(service, fields)?);
        Ok(Self {
            max_tokens,
            n: 1,
            top_logprobs: 0,
            score: false,
            listing: None,
            sampling,
            penalties,
            bias,
            stops,
            ignore_eos,
        })
    }

    /// Adds to the model's end tokens.
    pub fn end_at(&mut self, tokens: &[TokenId]) {
        if !self.ignore_eos {
            self.stops.extend(tokens);
        }
    }

    /// The `n` choices of one prompt. Choice `i` is what a request for one would get with `seed + i`.
    pub fn tasks(&self, service: &Service, prompt: &Prompt) -> Result<Vec<Task>> {
        let (length, context) = (prompt.tokens.len(), service.host.context());
        if length == 0 {
            return Err(ApiError::field("prompt", "it has no tokens; give some text"));
        } else if length + self.max_tokens.min(1) > context {
            return Err(service.too_long(length, false));
        }
        let max_tokens = self.within_listing(length, context)?;
        let tokens: Arc<[TokenId]> = prompt.tokens.as_slice().into();
        let images = prompt.processor.clone().map(|maker| Arc::new(Images { maker, shown: prompt.images.clone() }));
        let task = |choice| {
            let sampling = Sampling { seed: self.sampling.seed.wrapping_add(choice as u64), ..self.sampling };
            let request = Request {
                bias: self.bias.clone(),
                penalties: self.penalties,
                top_logprobs: self.top_logprobs,
                marks: prompt.marks.clone(),
                guide: prompt.guide(),
                ..Request::new(sampling, self.stops.clone(), max_tokens)
            };
            Task { prompt: tokens.clone(), images: images.clone(), request, parser: prompt.parser(), score: self.score }
        };
        Ok((0..self.n).map(task).collect())
    }

    /// The most tokens of a reply to a prompt of `length`. Only a request that set no limit is given a lower one.
    fn within_listing(&self, length: usize, context: usize) -> Result<usize> {
        let asked = self.max_tokens.min(context - length);
        let Some(choices) = self.listing else { return Ok(asked) };
        let listed = limits::LOGPROBS / choices / (1 + self.top_logprobs);
        match listed.checked_sub(if self.score { length } else { 0 }) {
            Some(room) if asked <= room || self.max_tokens == usize::MAX => Ok(asked.min(room)),
            _ => Err(ApiError::invalid(format_args!(
                "the limit of {} log-probabilities in a reply leaves each choice {listed} tokens; \
                 ask for fewer tokens, choices or alternatives",
                limits::LOGPROBS
            ))),
        }
    }
}

/// A string, or a list of them.
pub fn stop_strings(fields: &mut Fields, key: &str) -> Result<Vec<String>> {
    let stops: Vec<String> = match fields.peek(key) {
        Value::String(_) => vec![fields.need(key)?],
        _ => fields.get(key)?.unwrap_or_default(),
    };
    if stops.len() > limits::STOPS || stops.iter().any(|stop| stop.len() > limits::STOP_BYTES) {
        let (count, bytes) = (limits::STOPS, limits::STOP_BYTES);
        return Err(fields.error(key, format_args!("the limit is {count} strings of {bytes} bytes")));
    }
    Ok(stops)
}

pub fn token_ids(service: &Service, fields: &mut Fields, key: &str) -> Result<Vec<TokenId>> {
    in_vocabulary(service, key, fields.get(key)?.unwrap_or_default())
}

pub fn in_vocabulary(service: &Service, key: &str, ids: Vec<u32>) -> Result<Vec<TokenId>> {
    match ids.iter().find(|&&id| id as usize >= service.vocab) {
        Some(id) => Err(ApiError::field(key, format_args!("id {id} is outside the vocabulary of {}", service.vocab))),
        None => Ok(ids.into_iter().map(TokenId).collect()),
    }
}

fn bias(service: &Service, fields: &mut Fields) -> Result<Vec<(TokenId, f32)>> {
    const KEY: &str = "logit_bias";
    let biases: BTreeMap<String, f32> = fields.get(KEY)?.unwrap_or_default();
    if biases.len() > limits::BIASES {
        return Err(fields.error(KEY, format_args!("the limit is {} tokens", limits::BIASES)));
    } else if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(fields.error(KEY, "expected biases from -100 to 100"));
    }
    let id = |id: &String| id.parse().map_err(|_| fields.error(KEY, format_args!("{:?} is not a token id", brief(id))));
    let tokens = in_vocabulary(service, KEY, biases.keys().map(id).collect::<Result<_>>()?)?;
    Ok(tokens.into_iter().zip(biases.into_values()).collect())
}
