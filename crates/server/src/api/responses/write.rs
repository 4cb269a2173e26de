//! The Responses API's replies and stream events.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::builtin::Builtin;
use super::input::{Declared, ToolKind};
use crate::api::{custom, merged, openai};
use crate::error::ApiError;
use crate::job::Reason;
use crate::reply::{Block, Change, Kind, Reply, Step};
use crate::respond::{Frames, Writer};

pub struct Responses {
    /// The request's fields that a response repeats.
    pub(super) settings: Value,
    /// For the memory of `settings`.
    pub(super) _room: OwnedSemaphorePermit,
    /// By the name that the model uses.
    pub(super) declared: HashMap<String, Declared>,
    pub(super) logprobs: bool,
    /// The next `sequence_number`.
    pub(super) sent: u64,
}

impl Responses {
    fn is_custom(&self, name: &str) -> bool {
        self.declared.get(name).is_some_and(|tool| tool.kind == ToolKind::Custom)
    }

    fn builtin(&self, block: &Block) -> Option<Builtin> {
        let Kind::Call(name) = &block.kind else { return None };
        let ToolKind::Builtin(builtin) = self.declared.get(name)?.kind else { return None };
        Some(builtin)
    }

    /// A call to a built-in tool that lacks what its own kind of item needs is given as a function's.
    fn builtin_item(&self, block: &Block) -> Option<Value> {
        let builtin = self.builtin(block)?;
        let ids = json!({ "id": ([builtin.id_prefix(), &block.id].concat()), "call_id": format!("call_{}", block.id) });
        Some(merged(merged(ids, json!({ "status": "completed" })), builtin.item(&block.text)?))
    }

    /// The events of such a call. Its kind of item is known only at its end, so they all come then.
    fn builtin_events(&self, reply: &Reply, index: usize) -> Vec<(String, Value)> {
        let done = self.item(reply, index, true);
        let mut added = merged(done.clone(), json!({ "status": "in_progress" }));
        let commands = added.pointer_mut("/action/commands").and_then(Value::as_array_mut).map(mem::take);
        let mut events = vec![("output_item.added".into(), json!({ "item": added }))];
        for (at, command) in commands.into_iter().flatten().enumerate() {
            for (verb, key, text) in
                [("added", "command", &"".into()), ("delta", "delta", &command), ("done", "command", &command)]
            {
                events.push((format!("shell_call_command.{verb}"), json!({ "command_index": at, key: text })));
            }
        }
        events.push(("output_item.done".into(), json!({ "item": done })));
        events
    }

    /// The prefix of a block's item id, and the stem of its events' names.
    fn names(&self, kind: &Kind) -> (&'static str, &'static str) {
        match kind {
            Kind::Reasoning => ("rs_", "reasoning_text"),
            Kind::Text => ("msg_", "output_text"),
            Kind::Call(name) if self.is_custom(name) => ("ctc_", "custom_tool_call_input"),
            Kind::Call(_) => ("fc_", "function_call_arguments"),
        }
    }

    fn logprobs(&self, reply: &Reply, tokens: &Range<usize>) -> Value {
        openai::logprobs(reply, if self.logprobs { &reply.choices[0].tokens[tokens.clone()] } else { &[] })
    }

    /// The one part of reasoning or of a message: whole, or as a stream opens it.
    fn part(&self, reply: &Reply, block: &Block, done: bool) -> Value {
        let (text, tokens) = if done { (&*block.text, block.tokens.clone()) } else { ("", 0..0) };
        let part = json!({ "type": self.names(&block.kind).1, "text": text });
        match block.kind {
            Kind::Text => merged(part, json!({ "annotations": [], "logprobs": self.logprobs(reply, &tokens) })),
            _ => part,
        }
    }

    fn item(&self, reply: &Reply, index: usize, done: bool) -> Value {
        let block = &reply.choices[0].blocks[index];
        if let Some(item) = self.builtin_item(block) {
            return item;
        }
        let content = || Value::from_iter(done.then(|| self.part(reply, block, true)));
        let own = match &block.kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content() }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": content() }),
            Kind::Call(name) => {
                let arguments = if done { &*block.text } else { "" };
                let mut call = match self.is_custom(name) {
                    true => json!({ "type": "custom_tool_call", "input": custom::input(arguments) }),
                    false => json!({ "type": "function_call", "arguments": arguments }),
                };
                let declared = self.declared.get(name);
                call["call_id"] = format!("call_{}", block.id).into();
                call["name"] = declared.map_or(name, |tool| &tool.name).as_str().into();
                if let Some(namespace) = declared.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        let status = match (done, reply.choices[0].is_cut(index)) {
            (false, _) => "in_progress",
            (true, true) => "incomplete",
            (true, false) => "completed",
        };
        merged(json!({ "id": ([self.names(&block.kind).0, &block.id].concat()), "status": status }), own)
    }

    fn send(&mut self, name: &str, fields: Value, out: &mut Frames) {
        out.typed(&merged(json!({ "type": format!("response.{name}"), "sequence_number": self.sent }), fields));
        self.sent += 1;
    }

    /// The events of one change, each with its name and its own fields.
    fn events(&self, reply: &Reply, index: usize, change: &Change) -> Vec<(String, Value)> {
        let block = &reply.choices[0].blocks[index];
        if self.builtin(block).is_some() {
            return if matches!(change, Change::Close) { self.builtin_events(reply, index) } else { Vec::new() };
        }
        let (stem, mut events) = (self.names(&block.kind).1, Vec::new());
        let mut add = |stem: &str, verb: &str, fields| events.push((format!("{stem}.{verb}"), fields));
        let in_part = |fields, tokens| match block.kind {
            Kind::Text => merged(fields, json!({ "content_index": 0, "logprobs": self.logprobs(reply, tokens) })),
            _ => merged(fields, json!({ "content_index": 0 })),
        };
        let part = |done| json!({ "content_index": 0, "part": self.part(reply, block, done) });
        match (change, &block.kind) {
            (Change::Open, kind) => {
                add("output_item", "added", json!({ "item": self.item(reply, index, false) }));
                if !matches!(kind, Kind::Call(_)) {
                    add("content_part", "added", part(false));
                }
            }
            // A custom tool's text is inside JSON, so it is known only at the end.
            (Change::Append(..), Kind::Call(name)) if self.is_custom(name) => {}
            (Change::Append(text, _), Kind::Call(_)) => add(stem, "delta", json!({ "delta": text })),
            (Change::Append(text, tokens), _) => add(stem, "delta", in_part(json!({ "delta": text }), tokens)),
            (Change::Close, kind) => {
                let item = self.item(reply, index, true);
                match kind {
                    Kind::Call(name) if self.is_custom(name) => {
                        add(stem, "delta", json!({ "delta": item["input"] }));
                        add(stem, "done", json!({ "input": item["input"] }));
                    }
                    Kind::Call(_) => add(stem, "done", json!({ "name": item["name"], "arguments": block.text })),
                    _ => {
                        add(stem, "done", in_part(json!({ "text": block.text }), &block.tokens));
                        add("content_part", "done", part(true));
                    }
                }
                add("output_item", "done", json!({ "item": item }));
            }
        }
        events
    }
}

impl Writer for Responses {
    fn whole(&self, reply: &Reply) -> Value {
        let (choice, usage) = (&reply.choices[0], reply.usage());
        let (status, cut) = match choice.reason {
            None => ("in_progress", false),
            Some(Reason::Length | Reason::BrokenCall) => ("incomplete", true),
            Some(_) => ("completed", false),
        };
        let usage = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": { "cached_tokens": usage.cached, "cache_write_tokens": 0 },
            "output_tokens": usage.generated,
            "output_tokens_details": { "reasoning_tokens": usage.reasoning },
            "total_tokens": usage.prompt + usage.generated,
        });
        let response = json!({
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "created_at": reply.created,
            "model": reply.model(),
            "system_fingerprint": reply.fingerprint(),
            "status": status,
            "error": null,
            "incomplete_details": cut.then(|| json!({ "reason": "max_output_tokens" })),
            "output": Value::from_iter((0..choice.blocks.len()).map(|index| self.item(reply, index, true))),
            "usage": choice.reason.is_some().then_some(usage),
        });
        merged(response, self.settings.clone())
    }

    fn begin(&mut self, reply: &Reply, out: &mut Frames) {
        for name in ["created", "in_progress"] {
            self.send(name, Value::from_iter([("response", self.whole(reply))]), out);
        }
    }

    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames) {
        for (index, change) in &step.changes {
            let block = &reply.choices[0].blocks[*index];
            let item_id = [self.names(&block.kind).0, &block.id].concat();
            for (name, mut fields) in self.events(reply, *index, change) {
                fields["output_index"] = (*index).into();
                if !(name.starts_with("output_item") || name.starts_with("shell_call_command")) {
                    fields["item_id"] = item_id.as_str().into();
                }
                self.send(&name, fields, out);
            }
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Frames) {
        let response = self.whole(reply);
        let status = response["status"].as_str().unwrap_or_default().to_owned();
        self.send(&status, Value::from_iter([("response", response)]), out);
    }

    fn fail(&mut self, reply: &Reply, error: &ApiError, out: &mut Frames) {
        let code = if error.status.is_server_error() { "server_error" } else { error.code };
        let error = json!({ "code": code, "message": error.message });
        let failure = json!({ "status": "failed", "error": error, "output": [] });
        self.send("failed", json!({ "response": merged(self.whole(reply), failure) }), out);
    }

    /// A client that times out between events never sees a comment, so a long prefill gets real ones.
    fn keep_alive(&mut self, reply: &Reply, out: &mut Frames) {
        if reply.choices[0].blocks.is_empty() {
            self.send("in_progress", json!({ "response": self.whole(reply) }), out);
        } else {
            out.raw(": keep-alive\n\n");
        }
    }
}
