//! Anthropic's replies and stream events.

use serde_json::{Value, json};

use crate::api::merged;
use crate::chat::ToolCall;
use crate::error::{ApiError, Dialect};
use crate::job::Reason;
use crate::reply::{Block, Change, Choice, Kind, Reply, Step};
use crate::respond::{Frames, Writer};

pub struct Messages {
    /// Whether the context has less room than `max_tokens` asks for.
    pub(super) context_ends_first: bool,
}

/// `text` is the block's own, or empty when a stream opens it. Some clients drop thinking that has no signature, so
/// it gets its id; none is ever checked.
fn content(block: &Block, text: &str) -> Value {
    match &block.kind {
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Reasoning => {
            json!({ "type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { &block.id } })
        }
        Kind::Call(name) => {
            // The input must be an object, and an empty one could pass for a whole call.
            let input = ToolCall { id: String::new(), name: String::new(), arguments: text.into() }.object();
            json!({ "type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input })
        }
    }
}

impl Messages {
    fn ending(&self, choice: &Choice) -> Value {
        let (reason, sequence) = match &choice.reason {
            None => (None, None),
            Some(Reason::Length) if self.context_ends_first => (Some("model_context_window_exceeded"), None),
            Some(Reason::Length | Reason::BrokenCall) => (Some("max_tokens"), None),
            Some(Reason::Stop(text)) => (Some("stop_sequence"), Some(text)),
            Some(Reason::EndToken) => (Some(if choice.awaits_tools() { "tool_use" } else { "end_turn" }), None),
        };
        json!({ "stop_reason": reason, "stop_sequence": sequence })
    }
}

/// Here `input_tokens` leaves out those that were cached.
fn usage(reply: &Reply) -> Value {
    let usage = reply.usage();
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.generated,
    })
}

impl Writer for Messages {
    fn whole(&self, reply: &Reply) -> Value {
        let choice = &reply.choices[0];
        let message = json!({
            "id": format!("msg_{}", reply.id),
            "type": "message",
            "role": "assistant",
            "model": reply.model(),
            "system_fingerprint": reply.fingerprint(),
            "content": Value::from_iter(choice.blocks.iter().map(|block| content(block, &block.text))),
            "usage": usage(reply),
        });
        merged(message, self.ending(choice))
    }

    fn begin(&mut self, reply: &Reply, out: &mut Frames) {
        out.typed(&json!({ "type": "message_start", "message": self.whole(reply) }));
    }

    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames) {
        for (index, change) in &step.changes {
            let block = &reply.choices[0].blocks[*index];
            let delta = |kind: &str, key: &str, text: &str| json!({ "type": "content_block_delta", "index": index, "delta": { "type": kind, key: text } });
            let event = match (change, &block.kind) {
                (Change::Open, _) => {
                    json!({ "type": "content_block_start", "index": index, "content_block": content(block, "") })
                }
                (Change::Append(text, _), Kind::Text) => delta("text_delta", "text", text),
                (Change::Append(text, _), Kind::Reasoning) => delta("thinking_delta", "thinking", text),
                (Change::Append(text, _), Kind::Call(_)) => delta("input_json_delta", "partial_json", text),
                (Change::Close, kind) => {
                    if *kind == Kind::Reasoning {
                        out.typed(&delta("signature_delta", "signature", &block.id));
                    }
                    json!({ "type": "content_block_stop", "index": index })
                }
            };
            out.typed(&event);
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Frames) {
        let delta = merged(self.ending(&reply.choices[0]), json!({ "system_fingerprint": reply.fingerprint() }));
        out.typed(&json!({ "type": "message_delta", "delta": delta, "usage": usage(reply) }));
        out.typed(&json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Frames) {
        out.typed(&error.body(Dialect::Anthropic));
    }

    fn keep_alive(&mut self, _: &Reply, out: &mut Frames) {
        out.typed(&json!({ "type": "ping" }));
    }
}
