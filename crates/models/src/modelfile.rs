//! What the Modelfile of a model in Ollama's store says about replies. Training and conversion take no notice of it.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};
use soliton_graph::{Penalties, Sampling};

use crate::{Checkpoint, Message, Role, message};

/// Any other model's is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Modelfile {
    /// Its model's.
    pub(crate) name: String,
    pub system: Option<String>,
    pub messages: Vec<Message>,
    pub(crate) parameters: Map<String, Value>,
}

impl Modelfile {
    pub fn seed(&self) -> Option<u64> {
        self.parameters.get("seed")?.as_u64()
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.parameters.get("num_predict")?.as_u64()?.try_into().ok().filter(|&count| count > 0)
    }

    /// A request's own stop strings replace these.
    pub fn stops_or(&self, given: &[String]) -> Vec<String> {
        let own = self.parameters.get("stop").and_then(Value::as_array).into_iter().flatten();
        if given.is_empty() { own.filter_map(Value::as_str).map(String::from).collect() } else { given.into() }
    }

    /// Adds the system message if the conversation starts with none, and after it the other messages.
    pub fn begin(&self, messages: &mut Vec<Message>) {
        let at = messages.iter().take_while(|message| message.role == Role::System).count();
        // An empty conversation is still to be refused.
        if !messages.is_empty() {
            messages.splice(at..at, self.opening(at > 0));
        }
    }

    /// As [`Self::begin`], for a template's messages.
    pub fn begin_json(&self, messages: &mut Vec<Value>) {
        let at = messages.iter().take_while(|message| message["role"] == "system").count();
        messages.splice(at..at, self.opening(at > 0).map(|said| message(said.role.name(), &said.text)));
    }

    fn opening(&self, has_system: bool) -> impl Iterator<Item = Message> {
        let system = self.system.as_ref().filter(|_| !has_system).map(|text| Message::new(Role::System, text));
        system.into_iter().chain(self.messages.clone())
    }
}

impl Checkpoint {
    /// Makes the Modelfile's settings the defaults, and warns of those that mean nothing here.
    pub fn follow(&mut self, modelfile: Modelfile) {
        let Sampling { temperature, top_k, top_p, min_p, .. } = &mut self.sampling;
        let Penalties { repetition, frequency, presence } = &mut self.penalties;
        let mut left = Vec::new();
        for (key, value) in &modelfile.parameters {
            let set = |slot: &mut f32, range: RangeInclusive<f64>| {
                value.as_f64().filter(|number| range.contains(number)).map(|number| *slot = number as f32).is_some()
            };
            let is_applied = match key.as_str() {
                "temperature" => set(temperature, 0.0..=1e3),
                "top_k" => value.as_i64().map(|k| *top_k = k.clamp(0, u32::MAX.into()) as u32).is_some(),
                "top_p" => set(top_p, 0.0..=1.0),
                "min_p" => set(min_p, 0.0..=1.0),
                "repeat_penalty" => set(repetition, 0.01..=100.0),
                "frequency_penalty" => set(frequency, -100.0..=100.0),
                "presence_penalty" => set(presence, -100.0..=100.0),
                "seed" | "num_predict" => value.is_i64(),
                "stop" => value.as_array().is_some_and(|stops| stops.iter().all(Value::is_string)),
                _ => false,
            };
            left.extend((!is_applied).then(|| format!("{key} {value}")));
        }
        if !left.is_empty() {
            tracing::warn!("{}: these PARAMETER lines are not applied: {}", modelfile.name, left.join(", "));
        }
        // A special token has no text for a stop string to match.
        let stops = modelfile.stops_or(&[]);
        let special = self.tokenizer().into_iter().flat_map(|tokenizer| tokenizer.special_tokens());
        let ends = special.filter(|(_, spelling)| stops.iter().any(|stop| stop == spelling)).map(|(token, _)| token);
        self.add_end_tokens(&Vec::from_iter(ends));
        self.modelfile = modelfile;
    }
}
