//! `POST /v1/chat/completions`.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::{Value, json};
use soliton_engine::MAX_TOP_LOGPROBS;

use super::openai::{self, Envelope};
use super::options::{Options, stop_strings};
use super::{Call, Own, Purpose, custom, ignore_hosted};
use crate::chat::{Message, Prompt, Request, Tool};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::limits;
use crate::reply::{Block, Change, Choice, Kind, Reply, Step};
use crate::respond::{Frames, Writer};
use crate::service::Service;

pub struct ChatCompletion {
    envelope: Envelope,
    logprobs: bool,
    /// The names of the custom tools.
    custom: HashSet<String>,
}

pub fn read(service: &Service, fields: &mut Fields) -> Result<Call<ChatCompletion>> {
    if fields.get::<Vec<String>>("modalities")?.is_some_and(|kinds| kinds.iter().any(|kind| kind != "text")) {
        return Err(fields.error("modalities", r#"the model writes only text; ask for ["text"]"#));
    }
    let old_limit = fields.count("max_tokens", 1..=usize::MAX)?;
    let max_tokens = fields.count("max_completion_tokens", 1..=usize::MAX)?.or(old_limit);
    let mut options = Options::read(service, fields, max_tokens)?;
    options.n = fields.count("n", 1..=limits::CHOICES)?.unwrap_or(1);
    options.top_logprobs = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let logprobs = fields.flag("logprobs")? || options.top_logprobs > 0;
    let envelope = Envelope::read(fields, "chatcmpl-", ["chat.completion", "chat.completion.chunk"])?;
    let stream = fields.flag("stream")?;
    options.listing = (logprobs && !stream).then_some(options.n);
    let (prompt, custom) = prompt(service, fields, Purpose::Reply)?;
    Ok(Call { tasks: options.tasks(service, &prompt)?, stream, writer: ChatCompletion { envelope, logprobs, custom } })
}

/// With the names of the custom tools.
pub(super) fn prompt(service: &Service, fields: &mut Fields, purpose: Purpose) -> Result<(Prompt, HashSet<String>)> {
    let mut request = Request::default();
    for (index, message) in fields.need::<Vec<Value>>("messages")?.into_iter().enumerate() {
        let message =
            Message::from_json_with_images(&message).map_err(|why| fields.error(&format!("messages[{index}]"), why))?;
        request.conversation.messages.push(message);
    }
    if fields.get::<Vec<Value>>("functions")?.is_some_and(|functions| !functions.is_empty()) {
        return Err(fields.error("functions", "this older form is not supported; send them as `tools`"));
    }
    let mut custom = HashSet::new();
    for (index, tool) in fields.get::<Vec<Value>>("tools")?.unwrap_or_default().into_iter().enumerate() {
        let path = format!("tools[{index}]");
        match tool["type"].as_str() {
            None | Some("function") => {
                request.conversation.tools.push(Tool::from_json(&tool).map_err(|why| fields.error(&path, why))?);
            }
            Some("custom") => {
                let mut declared = Fields::new(path, tool)?.object("custom")?;
                let name: String = declared.need("name")?;
                request.conversation.tools.push(custom::tool(&name, &mut declared)?);
                custom.insert(name);
            }
            Some(hosted) => ignore_hosted(&mut request, hosted, None),
        }
    }
    openai::choose_tools(fields, &mut request, |_, name| name.into())?;
    request.stop = stop_strings(fields, "stop")?;
    let nested = fields.value("reasoning").unwrap_or_default();
    request.effort = fields.get("reasoning_effort")?.or(nested["effort"].as_str().map(String::from));
    request.prefill = fields.flag("continue_final_message")?;
    request.bare = fields.get("add_generation_prompt")? == Some(false) && !request.prefill;
    Ok((super::render(service, fields, request, Own::default(), purpose)?, custom))
}

/// Clients differ in which of the two names they read.
const REASONING_KEYS: [&str; 2] = ["reasoning_content", "reasoning"];

impl ChatCompletion {
    fn call(&self, block: &Block, name: &str, arguments: &str) -> Value {
        let id = format!("call_{}", block.id);
        if self.custom.contains(name) {
            json!({ "id": id, "type": "custom", "custom": { "name": name, "input": custom::input(arguments) } })
        } else {
            json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
        }
    }

    fn message(&self, choice: &Choice) -> Value {
        let calls = choice.blocks.iter().filter_map(|block| match &block.kind {
            Kind::Call(name) => Some(self.call(block, name, &block.text)),
            _ => None,
        });
        let (calls, text, reasoning) = (Vec::from_iter(calls), choice.text(&Kind::Text), choice.text(&Kind::Reasoning));
        let content = (!text.is_empty() || calls.is_empty()).then_some(text);
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !reasoning.is_empty() {
            REASONING_KEYS.into_iter().for_each(|key| message[key] = reasoning.as_str().into());
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn delta(&self, choice: &Choice, index: usize, change: &Change) -> Option<Value> {
        let of_call = |mut call: Value| {
            let earlier = choice.blocks[..index].iter().filter(|block| matches!(block.kind, Kind::Call(_)));
            call["index"] = earlier.count().into();
            json!({ "tool_calls": [call] })
        };
        let block = &choice.blocks[index];
        Some(match (&block.kind, change) {
            (Kind::Text, Change::Append(text, _)) => json!({ "content": text }),
            (Kind::Reasoning, Change::Append(text, _)) => {
                REASONING_KEYS.into_iter().map(|key| (key, &**text)).collect()
            }
            // A custom tool's text is inside JSON, so it is known only at the end.
            (Kind::Call(name), Change::Close) if self.custom.contains(name) => {
                of_call(self.call(block, name, &block.text))
            }
            (Kind::Call(name), _) if self.custom.contains(name) => return None,
            (Kind::Call(name), Change::Open) => of_call(self.call(block, name, "")),
            (Kind::Call(_), Change::Append(text, _)) => of_call(json!({ "function": { "arguments": text } })),
            _ => return None,
        })
    }

    fn choice(&self, reply: &Reply, index: usize, tokens: Range<usize>, key: &str, content: Value) -> Value {
        let reported = &reply.choices[index].tokens[tokens.clone()];
        let logprobs = (self.logprobs && !reported.is_empty())
            .then(|| Value::from_iter([("content", openai::logprobs(reply, reported)), ("refusal", Value::Null)]));
        self.envelope.choice(reply, index, tokens, Value::from_iter([(key, content), ("logprobs", logprobs.into())]))
    }

    fn with_prompt(&self, reply: &Reply, mut object: Value) -> Value {
        if self.envelope.token_ids {
            object["prompt_token_ids"] = openai::ids(&reply.choices[0].prompt);
        }
        object
    }
}

impl Writer for ChatCompletion {
    fn whole(&self, reply: &Reply) -> Value {
        let choices = reply.choices.iter().enumerate();
        let choices =
            choices.map(|(i, choice)| self.choice(reply, i, 0..choice.tokens.len(), "message", self.message(choice)));
        self.with_prompt(reply, self.envelope.whole(reply, choices.collect()))
    }

    fn begin(&mut self, reply: &Reply, out: &mut Frames) {
        for index in 0..reply.choices.len() {
            let role = self.choice(reply, index, 0..0, "delta", json!({ "role": "assistant", "content": "" }));
            let chunk = self.envelope.chunk(reply, role);
            out.data(&if index == 0 { self.with_prompt(reply, chunk) } else { chunk });
        }
    }

    fn step(&mut self, reply: &Reply, step: &Step, out: &mut Frames) {
        let choice = &reply.choices[step.choice];
        let mut tokens = step.tokens.clone();
        for delta in step.changes.iter().filter_map(|(block, change)| self.delta(choice, *block, change)) {
            let mut part = self.choice(reply, step.choice, std::mem::take(&mut tokens), "delta", delta);
            part["finish_reason"] = Value::Null;
            out.data(&self.envelope.chunk(reply, part));
        }
        if choice.reason.is_some() || (!tokens.is_empty() && (self.logprobs || self.envelope.reports_every_token())) {
            out.data(&self.envelope.chunk(reply, self.choice(reply, step.choice, tokens, "delta", json!({}))));
        }
    }

    fn end(&mut self, reply: &Reply, out: &mut Frames) {
        self.envelope.end(reply, out);
    }

    fn fail(&mut self, _: &Reply, error: &ApiError, out: &mut Frames) {
        Envelope::fail(error, out);
    }
}
