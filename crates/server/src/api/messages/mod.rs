//! Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`: the requests.

mod tools;
mod write;

use axum::response::Response;
use serde_json::json;

use super::options::{Options, stop_strings};
use super::{Call, Own, Purpose, image, not_text};
use crate::chat::{Format, Message, Prompt, Request, Role, ToolCall, ToolChoice};
use crate::error::{Result, json_response};
use crate::fields::{Fields, TextOrList, ignore};
use crate::service::Service;

/// Blocks are separate paragraphs, unlike OpenAI's parts.
const BETWEEN_BLOCKS: &str = "\n\n";
/// Claude Code starts its system prompt with a line that differs in each request, which would defeat the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn read(service: &Service, fields: &mut Fields) -> Result<Call<write::Messages>> {
    let max_tokens = fields.count("max_tokens", 1..=usize::MAX)?;
    let (options, stream) = (Options::read(service, fields, max_tokens)?, fields.flag("stream")?);
    let prompt = prompt(service, fields, Purpose::Reply)?;
    let tasks = options.tasks(service, &prompt)?;
    let room = service.host.context().saturating_sub(prompt.tokens.len());
    Ok(Call { tasks, stream, writer: write::Messages { context_ends_first: room < options.max_tokens } })
}

pub fn count_tokens(service: &Service, fields: &mut Fields) -> Result<Response> {
    Ok(json_response(&json!({ "input_tokens": prompt(service, fields, Purpose::Count)?.tokens.len() })))
}

fn prompt(service: &Service, fields: &mut Fields, purpose: Purpose) -> Result<Prompt> {
    let mut request = Request { prefill: true, stop: stop_strings(fields, "stop_sequences")?, ..Request::default() };
    let (messages, system) = (&mut request.conversation.messages, text(fields, "system")?);
    let system = match system.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches('\n')),
        None => &system,
    };
    if !system.is_empty() {
        messages.push(Message::new(Role::System, system));
    }
    let turns = fields.list("messages")?;
    if turns.is_empty() {
        return Err(fields.error("messages", "at least one message is required"));
    }
    turns.into_iter().try_for_each(|turn| read_turn(turn, messages))?;

    tools::read(fields.list("tools")?, &mut request)?;
    let mut choice = fields.object("tool_choice")?;
    request.single_call = choice.flag("disable_parallel_tool_use")?;
    request.tool_choice = match choice.get::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("any") => ToolChoice::Required,
        Some("none") => ToolChoice::None,
        Some("tool") => ToolChoice::Named(choice.need("name")?),
        Some(_) => return Err(choice.error("type", "expected auto, any, tool or none")),
    };

    let mut config = fields.object("output_config")?;
    let formats = vec![
        ("output_config.format", format(config.object("format")?)?),
        ("output_format", format(fields.object("output_format")?)?),
    ];
    request.effort = config.get("effort")?;
    config.finish();
    if fields.peek("thinking").get("budget_tokens").is_some() {
        ignore("field", "thinking.budget_tokens");
    }
    super::render(service, fields, request, Own { thinking: Some(false), formats }, purpose)
}

fn format(mut format: Fields) -> Result<Format> {
    if format.keys().next().is_none() { Ok(Format::Text) } else { format.need("schema").map(Format::Schema) }
}

/// A user's turn holds tool results too, which are messages of their own in a template.
fn read_turn(mut turn: Fields, messages: &mut Vec<Message>) -> Result<()> {
    let role = match &*turn.need::<String>("role")? {
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "system" | "developer" => Role::System,
        _ => return Err(turn.error("role", "expected user, assistant or system")),
    };
    if turn.peek("content").is_null() {
        return Err(turn.missing("content"));
    }
    let (mut message, mut has_results) = (Message::new(role, ""), false);
    match turn.text_or_list("content")? {
        TextOrList::Text(text) => message.text = text,
        TextOrList::List(blocks) => {
            for mut block in blocks {
                match (block.peek("type").as_str().unwrap_or_default(), role) {
                    ("thinking", _) => append(&mut message.reasoning, &block.need::<String>("thinking")?),
                    ("tool_use", Role::Assistant) => {
                        let (id, name) = (block.need("id")?, block.need("name")?);
                        message.calls.push(ToolCall { id, name, arguments: block.value("input").unwrap_or_default() });
                    }
                    ("tool_result", Role::User) => {
                        let mut result = Message::new(Role::Tool, "");
                        match block.text_or_list("content")? {
                            TextOrList::Text(text) => result.text = text,
                            TextOrList::List(blocks) => blocks.into_iter().try_for_each(|it| add(&mut result, it))?,
                        }
                        messages.push(Message { call_id: block.need("tool_use_id")?, ..result });
                        has_results = true;
                    }
                    (kind @ ("tool_use" | "tool_result"), _) => {
                        return Err(block.error("type", format_args!("a {kind} block cannot have this role")));
                    }
                    _ => add(&mut message, block)?,
                }
            }
        }
    }
    if !(has_results && message.text.is_empty() && message.images.is_empty()) {
        messages.push(message);
    }
    Ok(())
}

/// Adds a block of text or an image. An image is all that parts the texts beside it.
fn add(message: &mut Message, mut block: Fields) -> Result<()> {
    if block.peek("type") == "image" {
        let mut source = block.object("source")?;
        message.push_image(match source.need::<String>("type")?.as_str() {
            "base64" => image(&mut source, "data")?,
            "url" => image(&mut source, "url")?,
            _ => return Err(source.error("type", "Soliton keeps no files; send the image as base64")),
        });
    } else if message.images.last().is_some_and(|&(offset, _)| offset == message.text.len()) {
        message.text += &block_text(block)?;
    } else {
        append(&mut message.text, &block_text(block)?);
    }
    Ok(())
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(BETWEEN_BLOCKS);
    }
    text.push_str(more);
}

/// A string, or blocks of text.
fn text(holder: &mut Fields, key: &str) -> Result<String> {
    match holder.text_or_list(key)? {
        TextOrList::Text(text) => Ok(text),
        TextOrList::List(blocks) => blocks.into_iter().try_fold(String::new(), |mut text, block| {
            append(&mut text, &block_text(block)?);
            Ok(text)
        }),
    }
}

fn block_text(mut block: Fields) -> Result<String> {
    match &*block.need::<String>("type")? {
        "text" => block.need("text"),
        "tool_reference" => block.need("tool_name"),
        "search_result" => text(&mut block, "content"),
        "document" if block.peek("source")["type"] == "text" => block.object("source")?.need("data"),
        "document" if block.peek("source")["type"] == "content" => text(&mut block.object("source")?, "content"),
        kind if kind == "redacted_thinking" || kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {
            ignore("block", kind);
            Ok(String::new())
        }
        kind => Err(not_text(&block, kind)),
    }
}
