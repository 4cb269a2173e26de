//! What OpenAI's three APIs have in common.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::{Value, json};
use soliton_engine::Generated;
use soliton_graph::TokenId;

use crate::chat::{Request, ToolChoice};
use crate::error::{ApiError, Dialect, Result};
use crate::fields::{Fields, ignore};
use crate::job::Reason;
use crate::reply::{Choice, Reply};
use crate::respond::Frames;

/// Reads `tool_choice` and `parallel_tool_calls`, once the request has its tools. `known_as` gives the name that the
/// model knows a tool by, from its namespace and its own name.
pub fn choose_tools(
    fields: &mut Fields,
    request: &mut Request,
    known_as: impl Fn(Option<&str>, &str) -> String,
) -> Result<()> {
    let name = |tool: &Value| {
        let named = tool.get("function").or(tool.get("custom")).unwrap_or(tool);
        // The tools that OpenAI defines are named by their types.
        let name = named["name"]
            .as_str()
            .or(tool["type"].as_str().filter(|kind| !matches!(*kind, "function" | "custom" | "tool")))?;
        Some(known_as(tool["namespace"].as_str(), name))
    };
    let mode = |mode: &Value| match mode.as_str() {
        Some("auto") => Some(ToolChoice::Auto),
        Some("none") => Some(ToolChoice::None),
        Some("required" | "any") => Some(ToolChoice::Required),
        _ => None,
    };
    let choice = fields.value("tool_choice").unwrap_or("auto".into());
    let read = match choice["type"].as_str() {
        None => mode(&choice),
        Some("function" | "custom" | "tool") => name(&choice).map(ToolChoice::Named),
        Some("allowed_tools") => {
            let allowed = choice.get("allowed_tools").unwrap_or(&choice);
            let names: HashSet<_> = allowed["tools"].as_array().into_iter().flatten().filter_map(name).collect();
            request.conversation.tools.retain(|tool| names.contains(tool.name()));
            mode(&allowed["mode"])
        }
        Some(own) if request.conversation.tools.iter().any(|tool| tool.name() == own) => {
            Some(ToolChoice::Named(own.into()))
        }
        Some(hosted) => mode(&choice["type"]).or_else(|| {
            ignore("choice of the hosted tool", hosted);
            Some(ToolChoice::Auto)
        }),
    };
    request.tool_choice =
        read.ok_or_else(|| fields.error("tool_choice", "expected auto, none, required or a named function"))?;
    request.single_call = fields.get("parallel_tool_calls")? == Some(false);
    Ok(())
}

pub fn finish_reason(choice: &Choice) -> Option<&'static str> {
    choice.reason.as_ref().map(|reason| match reason {
        Reason::Length | Reason::BrokenCall => "length",
        _ if choice.awaits_tools() => "tool_calls",
        _ => "stop",
    })
}

/// JSON has no infinity. OpenAI writes -9999 for a token that cannot come.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

pub fn logprobs(reply: &Reply, tokens: &[Generated]) -> Value {
    let entry = |token, logprob| {
        let bytes = reply.service.chatter().token_bytes(token);
        json!({ "token": String::from_utf8_lossy(&bytes), "logprob": finite(logprob), "bytes": bytes })
    };
    let with_top = |token: &Generated| {
        let mut own = entry(token.token, token.logprob);
        own["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
        own
    };
    tokens.iter().map(with_top).collect()
}

pub fn ids(tokens: &[TokenId]) -> Value {
    tokens.iter().map(|token| token.0).collect()
}

/// What surrounds the choices of a completion or a chat completion.
pub struct Envelope {
    id_prefix: &'static str,
    /// The `object` of a whole reply, and of a chunk.
    objects: [&'static str; 2],
    final_usage: bool,
    running_usage: bool,
    pub token_ids: bool,
}

impl Envelope {
    pub fn read(fields: &mut Fields, id_prefix: &'static str, objects: [&'static str; 2]) -> Result<Self> {
        let mut options = fields.object("stream_options")?;
        let (final_usage, running_usage) = (options.flag("include_usage")?, options.flag("continuous_usage_stats")?);
        options.finish();
        Ok(Self { id_prefix, objects, final_usage, running_usage, token_ids: fields.flag("return_token_ids")? })
    }

    /// Whether a token that makes no text still needs a chunk.
    pub fn reports_every_token(&self) -> bool {
        self.token_ids || self.running_usage
    }

    /// Adds to `fields` what every choice has. `tokens` are those that it reports.
    pub fn choice(&self, reply: &Reply, index: usize, tokens: Range<usize>, mut fields: Value) -> Value {
        let choice = &reply.choices[index];
        fields["index"] = index.into();
        fields["finish_reason"] = finish_reason(choice).into();
        if self.token_ids {
            fields["token_ids"] = choice.tokens[tokens].iter().map(|token| token.token.0).collect();
        }
        fields
    }

    pub fn whole(&self, reply: &Reply, choices: Vec<Value>) -> Value {
        self.wrap(reply, self.objects[0], choices, true)
    }

    pub fn chunk(&self, reply: &Reply, choice: Value) -> Value {
        self.wrap(reply, self.objects[1], vec![choice], self.running_usage)
    }

    pub fn end(&self, reply: &Reply, out: &mut Frames) {
        if self.final_usage {
            out.data(&self.wrap(reply, self.objects[1], Vec::new(), true));
        }
        out.raw("data: [DONE]\n\n");
    }

    pub fn fail(error: &ApiError, out: &mut Frames) {
        out.data(&error.body(Dialect::OpenAi));
        out.raw("data: [DONE]\n\n");
    }

    fn wrap(&self, reply: &Reply, object: &str, choices: Vec<Value>, with_usage: bool) -> Value {
        let id = [self.id_prefix, &reply.id].concat();
        let mut wrapped = json!({ "id": id, "object": object, "created": reply.created, "model": reply.model() });
        wrapped["system_fingerprint"] = reply.fingerprint().into();
        wrapped["choices"] = Value::Array(choices);
        if with_usage {
            let usage = reply.usage();
            wrapped["usage"] = json!({
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.generated,
                "total_tokens": usage.prompt + usage.generated,
                "prompt_tokens_details": { "cached_tokens": usage.cached },
                "completion_tokens_details": { "reasoning_tokens": usage.reasoning },
            });
        } else if self.final_usage {
            wrapped["usage"] = Value::Null;
        }
        wrapped
    }
}
