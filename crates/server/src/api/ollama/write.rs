//! Ollama's replies. A stream has a JSON object on each line.

use std::ops::Range;
use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

use super::read::Endpoint;
use crate::api::{merged, openai};
use crate::error::{ApiError, Dialect};
use crate::job::Reason;
use crate::reply::{Change, Choice, Kind, Reply, Step};
use crate::respond::{Frames, Writer};

pub struct Ollama {
    endpoint: Endpoint,
    logprobs: bool,
}

/// What one object says of the reply.
#[derive(Default)]
struct Part {
    text: String,
    thinking: String,
    calls: Vec<Value>,
}

impl Part {
    fn object(self, endpoint: Endpoint, model: &str) -> Value {
        let mut said = match endpoint {
            Endpoint::Chat => json!({ "role": "assistant", "content": self.text }),
            Endpoint::Generate => json!({ "response": self.text }),
        };
        if !self.thinking.is_empty() {
            said["thinking"] = self.thinking.into();
        }
        if !self.calls.is_empty() {
            said["tool_calls"] = self.calls.into();
        }
        let created_at = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let said = if endpoint == Endpoint::Chat { json!({ "message": said }) } else { said };
        merged(merged(json!({ "model": model, "created_at": created_at }), said), json!({ "done": false }))
    }
}

/// For a request that only loads or unloads.
pub fn nothing(endpoint: Endpoint, model: &str, reason: &str) -> Value {
    merged(Part::default().object(endpoint, model), json!({ "done": true, "done_reason": reason }))
}

/// Arguments are an object here, so a call that was cut off cannot be written.
fn call(choice: &Choice, index: usize) -> Option<Value> {
    let block = &choice.blocks[index];
    let Kind::Call(name) = &block.kind else { return None };
    let arguments = serde_json::from_str(&block.text).ok().filter(Value::is_object)?;
    let earlier = choice.blocks[..index].iter().filter(|block| matches!(block.kind, Kind::Call(_))).count();
    let function = json!({ "index": earlier, "name": name, "arguments": arguments });
    Some(json!({ "id": format!("call_{}", block.id), "function": function }))
}

/// Times are in nanoseconds.
fn ending(reply: &Reply) -> Value {
    let is_cut = matches!(reply.choices[0].reason, Some(Reason::Length | Reason::BrokenCall));
    let (usage, arrived, now) = (reply.usage(), reply.visit.arrived, Instant::now());
    let ready = reply.visit.start.get().map_or(now, |start| start.time);
    let first = reply.first_event.unwrap_or(now);
    let between = |from, to: Instant| to.saturating_duration_since(from).as_nanos() as u64;
    json!({
        "done": true,
        "done_reason": if is_cut { "length" } else { "stop" },
        "system_fingerprint": reply.fingerprint(),
        "total_duration": between(arrived, now),
        "load_duration": between(arrived, ready),
        "prompt_eval_count": usage.prompt,
        "prompt_eval_duration": between(ready, first),
        "eval_count": usage.generated,
        "eval_duration": between(first, now),
    })
}

impl Ollama {
    pub fn new(endpoint: Endpoint, logprobs: bool) -> Self {
        Self { endpoint, logprobs }
    }

    fn object(&self, reply: &Reply, part: Part, tokens: Range<usize>) -> Value {
        let mut object = part.object(self.endpoint, reply.model());
        if self.logprobs && !tokens.is_empty() {
            object["logprobs"] = openai::logprobs(reply, &reply.choices[0].tokens[tokens]);
        }
        object
    }
}

impl Writer for Ollama {
    const STREAM_TYPE: &str = "application/x-ndjson";

    fn whole(&self, reply: &Reply) -> Value {
        let choice = &reply.choices[0];
        let calls = (0..choice.blocks.len()).filter_map(|index| call(choice, index)).collect();
        let part = Part { text: choice.text(&Kind::Text), thinking: choice.text(&Kind::Reasoning), calls };
        merged(self.object(reply, part, 0..choice.tokens.len()), ending(reply))
    }

    fn begin(&mut self, _: &Reply, _: &mut Frames) {}

    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames) {
        let (choice, mut part) = (&reply.choices[0], Part::default());
        for (index, change) in &step.changes {
            match (&choice.blocks[*index].kind, change) {
                (Kind::Text, Change::Append(text, _)) => part.text += text,
                (Kind::Reasoning, Change::Append(text, _)) => part.thinking += text,
                (Kind::Call(_), Change::Close) => part.calls.extend(call(choice, *index)),
                _ => {}
            }
        }
        let is_blank = part.text.is_empty() && part.thinking.is_empty() && part.calls.is_empty();
        if !is_blank || (self.logprobs && !step.tokens.is_empty()) {
            out.line(&self.object(reply, part, step.tokens.clone()));
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Frames) {
        out.line(&merged(self.object(reply, Part::default(), 0..0), ending(reply)));
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Frames) {
        out.line(&error.body(Dialect::Ollama));
    }

    /// Clients parse every line, so there can be no comment.
    fn keep_alive(&mut self, reply: &Reply, out: &mut Frames) {
        out.line(&self.object(reply, Part::default(), 0..0));
    }
}
