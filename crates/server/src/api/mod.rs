//! The wire protocols. Each file reads one kind of request, and writes its reply.

pub mod adapters;
pub mod chat_completions;
pub mod completions;
mod constraint;
mod custom;
pub mod infill;
pub mod messages;
pub mod ollama;
mod openai;
mod options;
pub mod responses;
pub mod status;
pub mod tokens;
pub mod weights;

use serde_json::{Map, Value};
use soliton_models::Placement;

use self::constraint::Constraint;
use crate::chat::{Format, Image, Prompt, Request, ToolChoice, wants_thinking};
use crate::error::{ApiError, Result};
use crate::fields::{Fields, brief, ignore};
use crate::job::Task;
use crate::limits;
use crate::service::Service;

/// A request that is ready to run.
pub struct Call<W> {
    pub tasks: Vec<Task>,
    pub stream: bool,
    pub writer: W,
}

/// Why a conversation is rendered. A count may be past the context.
#[derive(Clone, Copy)]
enum Purpose {
    Reply,
    Count,
}

/// What the APIs do in their own ways.
#[derive(Default)]
struct Own {
    /// Whether to think unless the request or the server says. If it is given, an effort does not switch thinking.
    thinking: Option<bool>,
    /// What the API's own fields hold the answer to, with their names.
    formats: Vec<(&'static str, Format)>,
}

/// Adds the fields that every kind of conversation may have, and renders it.
fn render(service: &Service, fields: &mut Fields, mut request: Request, own: Own, purpose: Purpose) -> Result<Prompt> {
    let parts: usize = request.conversation.messages.iter().map(|message| 1 + message.calls.len()).sum();
    if parts > limits::MESSAGES_AND_CALLS {
        let limit = limits::MESSAGES_AND_CALLS;
        return Err(ApiError::invalid(format_args!("{parts} messages and calls are more than the limit of {limit}")));
    }
    for call in request.conversation.messages.iter().flat_map(|message| &message.calls) {
        fields.count_values(call.arguments.as_str().unwrap_or_default())?;
        if call.name.len() > limits::NAME_BYTES {
            let limit = limits::NAME_BYTES;
            return Err(ApiError::invalid(format_args!("a call's name is longer than the limit of {limit} bytes")));
        }
    }
    let Constraint { format, source } = constraint::read(fields, own.formats)?;
    request.format = format;
    let only_hosted = match &request.tool_choice {
        ToolChoice::Required => request.conversation.tools.is_empty() && !request.hosted.is_empty(),
        ToolChoice::Named(name) => request.hosted.contains(name),
        ToolChoice::Auto | ToolChoice::None => false,
    };
    if only_hosted {
        request.tool_choice = ToolChoice::Auto;
    }
    let kwargs: Map<String, Value> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    let switch = match fields.value("thinking") {
        None => None,
        Some(Value::Bool(on)) => Some(on),
        Some(thinking) => match thinking["type"].as_str() {
            Some(kind) => Some(wants_thinking(kind)),
            None => return Err(fields.error("thinking", r#"expected {"type": "enabled"} or {"type": "disabled"}"#)),
        },
    };
    let asked = switch.or(kwargs.get("enable_thinking").and_then(Value::as_bool));
    let by_effort = request.effort.is_some() && own.thinking.is_none();
    request.conversation.thinking = asked.or(service.config.thinking.or(own.thinking).filter(|_| !by_effort));
    request.conversation.kwargs = kwargs;
    let check = |text: &str| match purpose {
        Purpose::Reply => refuse_huge(service, text),
        Purpose::Count => Ok(()),
    };
    service.chatter().chat_checked(request, check).map_err(|refusal| source.blame(refusal))?
}

/// Tokenising a huge text takes seconds, so one that is far past the context is not read to its end.
fn refuse_huge(service: &Service, text: &str) -> Result<()> {
    const PIECE_BYTES: usize = 32 << 10;
    let (context, mut read, mut tokens) = (service.host.context(), 0, 0);
    while text.len() > limits::PROMPT_BYTES && read < text.len() {
        let piece = &text[read..text.floor_char_boundary(read + PIECE_BYTES)];
        // A text that cannot be encoded is refused when it is read whole.
        tokens += service.chatter().tokenizer().encode(piece, Placement::Continuation).map_or(0, |tokens| tokens.len());
        read += piece.len();
        // Cuts, and the marks that escape special tokens, add tokens; hence the margin.
        if tokens > 2 * context + PIECE_BYTES {
            return Err(service.too_long(tokens * text.len() / read, true));
        }
    }
    Ok(())
}

/// Leaves out a tool that the API's own service would run. `name` is what a `tool_choice` would call it.
fn ignore_hosted(request: &mut Request, kind: &str, name: Option<&str>) {
    ignore("hosted tool", kind);
    request.hosted.push(name.unwrap_or_default().into());
}

/// For a part that the model cannot read. Leaving it out would make the answer wrong.
fn not_text(part: &Fields, kind: &str) -> ApiError {
    part.error("type", format_args!("a part of type {:?} is not supported here; remove it", brief(kind)))
}

/// A data URL, or base64.
fn image(holder: &mut Fields, key: &str) -> Result<Image> {
    Image::from_data(&holder.need::<String>(key)?).map_err(|problem| holder.error(key, problem))
}

/// For a tool whose results are screenshots.
fn needs_images(tool: &Fields) -> ApiError {
    tool.error("type", "this tool for screen images is not supported; declare it as a function with a schema")
}

/// `object` with the fields of `more`.
fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}
