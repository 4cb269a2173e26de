//! `POST /api/chat` and `/api/generate`. A conversation is put into Chat Completions' fields, and read from there.

use std::collections::{HashMap, VecDeque};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use soliton_engine::MAX_TOP_LOGPROBS;
use soliton_models::{Gap, Placement};

use super::write::Ollama;
use crate::api::options::{Options, stop_strings};
use crate::api::{Call, Purpose, chat_completions, constraint, infill, refuse_huge};
use crate::chat::{Prompt, Refusal};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::reply;
use crate::service::Service;

pub type Asked = Call<Ollama>;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Generate,
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == "" || *value == json!([])
}

impl Endpoint {
    /// Whether the request only loads or unloads the model.
    pub fn is_empty(self, fields: &Fields) -> bool {
        let keys: &[_] = if self == Self::Chat { &["messages"] } else { &["prompt", "suffix", "images"] };
        keys.iter().all(|key| is_blank(fields.peek(key)))
    }

    pub fn read(self, service: &Service, fields: &mut Fields) -> Result<Asked> {
        let (mut options, stream) = (options(service, fields)?, fields.get("stream")?.unwrap_or(true));
        options.top_logprobs = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        let logprobs = fields.flag("logprobs")? || options.top_logprobs > 0;
        options.listing = (logprobs && !stream).then_some(1);
        match fields.value("format").filter(|format| !is_blank(format)) {
            None => {}
            Some(format) if format == "json" => fields.set(Refusal::FORMAT, json!({ "type": "json_object" })),
            Some(schema @ Value::Object(_)) => {
                fields.set(Refusal::FORMAT, json!({ "type": "json_schema", "schema": schema }));
            }
            Some(_) => return Err(fields.error("format", r#"expected "json", or a JSON Schema"#)),
        }
        match fields.value("think") {
            None => {}
            Some(Value::Bool(on)) => fields.set("thinking", on),
            Some(Value::String(effort)) => fields.set("reasoning_effort", effort),
            Some(_) => return Err(fields.error("think", r#"expected true, false, or a level such as "high""#)),
        }
        let prompt = match self {
            Self::Chat => chat(service, fields),
            Self::Generate => generate(service, fields, &mut options),
        };
        let prompt = prompt.map_err(|error| match error.message.strip_prefix(Refusal::FORMAT) {
            Some(problem) => ApiError::invalid(format_args!("format{problem}")),
            None => error,
        })?;
        Ok(Call { tasks: options.tasks(service, &prompt)?, stream, writer: Ollama::new(self, logprobs) })
    }
}

/// Those that say how to load a model, such as `num_ctx`, are logged and ignored.
fn options(service: &Service, fields: &mut Fields) -> Result<Options> {
    let mut given = fields.object("options")?;
    // Below 1 there is no limit, and a seed of -1 is a fresh one.
    let limit = given.whole("num_predict", -2..=i64::MAX)?;
    let limit = limit.map(|limit| if limit > 0 { limit as usize } else { usize::MAX });
    if *given.peek("seed") == -1 {
        given.set("seed", reply::random());
    }
    let mut options = Options::read(service, &mut given, limit)?;
    if let Some(penalty) = given.number("repeat_penalty", 0.01..=100.0)? {
        options.penalties.repetition = penalty;
    }
    fields.set("stop", stop_strings(&mut given, "stop")?);
    given.finish();
    Ok(options)
}

fn chat(service: &Service, fields: &mut Fields) -> Result<Prompt> {
    let mut messages = fields.list("messages")?.into_iter().map(message).collect::<Result<Vec<_>>>()?;
    link_results(&mut messages);
    fields.set("messages", messages);
    // As in Ollama, a last message of the assistant is continued.
    fields.set("continue_final_message", true);
    Ok(chat_completions::prompt(service, fields, Purpose::Reply)?.0)
}

fn message(mut message: Fields) -> Result<Value> {
    let (role, text) = (message.need::<String>("role")?.to_lowercase(), message.value("content"));
    let mut written = Value::from_iter([("role", role.into()), ("content", content(&mut message, text)?)]);
    for key in ["thinking", "tool_calls", "tool_call_id", "tool_name"] {
        written[key] = message.value(key).into();
    }
    Ok(written)
}

/// Most clients send no ids. A result then answers the next call of its `tool_name`, or the call in its place.
fn link_results(messages: &mut [Value]) {
    let (mut ids, mut by_name) = (VecDeque::new(), HashMap::<String, VecDeque<Value>>::new());
    for (index, message) in messages.iter_mut().enumerate() {
        if message["role"] == "tool" {
            let named = message["tool_name"].as_str().and_then(|name| by_name.get_mut(name)?.pop_front());
            if let Some(id) = named.or(ids.pop_front()).filter(|_| is_blank(&message["tool_call_id"])) {
                message["tool_call_id"] = id;
            }
            continue;
        }
        (ids, by_name) = Default::default();
        for call in message["tool_calls"].as_array_mut().into_iter().flatten().filter(|call| call.is_object()) {
            if is_blank(&call["id"]) {
                call["id"] = format!("call_{index}_{}", ids.len()).into();
            }
            let name = call["function"]["name"].as_str().unwrap_or_default();
            by_name.entry(name.into()).or_default().push_back(call["id"].clone());
            ids.push_back(call["id"].clone());
        }
    }
}

/// The `images` of `holder` as parts, and then the text.
fn content(holder: &mut Fields, text: Option<Value>) -> Result<Value> {
    let images: Vec<String> = holder.get("images")?.unwrap_or_default();
    if images.is_empty() {
        return Ok(text.into());
    }
    let part = |(index, image): (usize, String)| {
        let refusal = || holder.error(&format!("images[{index}]"), "expected a PNG, JPEG, GIF or WebP file in base64");
        Ok(json!({ "type": "image_url", "image_url": { "url": data_url(image).ok_or_else(refusal)? } }))
    };
    let text = text.map(|text| Ok(json!({ "type": "text", "text": text })));
    images.into_iter().enumerate().map(part).chain(text).collect()
}

/// Go's decoder skips line breaks, which the `base64` command writes.
fn data_url(mut image: String) -> Option<String> {
    image.retain(|letter| !matches!(letter, '\r' | '\n'));
    let kind = match BASE64_STANDARD.decode(image.get(..16)?).ok()?[..] {
        [0x89, b'P', b'N', b'G', ..] => "png",
        [0xFF, 0xD8, ..] => "jpeg",
        [b'G', b'I', b'F', ..] => "gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P'] => "webp",
        _ => return None,
    };
    Some(format!("data:image/{kind};base64,{image}"))
}

fn generate(service: &Service, fields: &mut Fields, options: &mut Options) -> Result<Prompt> {
    for (key, remedy) in [("template", r#"render it, and set "raw": true"#), ("context", "use /api/chat")] {
        if fields.value(key).is_some_and(|value| !is_blank(&value)) {
            return Err(fields.error(key, format_args!("it is not supported; {remedy}")));
        }
    }
    let text: String = fields.get("prompt")?.unwrap_or_default();
    let suffix = fields.get::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
    if !fields.flag("raw")? && suffix.is_none() {
        if let Some(refusal) = service.chatter().without_template() {
            return Err(fields.error("raw", format_args!("set it to continue the prompt as it is, since {refusal}")));
        }
        let system = fields.get::<String>("system")?.filter(|system| !system.is_empty());
        let system = system.map(|system| json!({ "role": "system", "content": system }));
        let user = Value::from_iter([("role", "user".into()), ("content", content(fields, Some(text.into()))?)]);
        fields.set("messages", Vec::from_iter(system.into_iter().chain([user])));
        return Ok(chat_completions::prompt(service, fields, Purpose::Reply)?.0);
    }
    if let Some(key) = ["system", "images"].into_iter().find(|key| !is_blank(fields.peek(key))) {
        return Err(fields.error(key, "it needs the chat template, so it cannot come with `raw` or `suffix`"));
    }
    let tokens = match &suffix {
        Some(suffix) => {
            infill::enable(service, options, "suffix")?;
            infill::tokens(service, Gap { prefix: &text, suffix, files: &[] }, true, "prompt")?
        }
        None => {
            refuse_huge(service, &text)?;
            let tokens = service.chatter().tokenizer().encode(&text, Placement::Start);
            tokens.map_err(|error| fields.error("prompt", error))?
        }
    };
    let (stop, constraint) = (stop_strings(fields, "stop")?, constraint::read(fields, Vec::new())?);
    service.chatter().raw(tokens, &stop, &constraint.format).map_err(|refusal| constraint.source.blame(refusal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_with_no_id_answers_the_call_of_its_name_or_its_place() {
        let calls = ["a", "b", "a"].map(|name| json!({ "function": { "name": name } }));
        for (names, answered) in [([Some("b"), Some("a"), Some("a")], [1, 0, 2]), ([None; 3], [0, 1, 2])] {
            let mut messages = vec![json!({ "role": "assistant", "tool_calls": calls })];
            messages.extend(names.map(|name| json!({ "role": "tool", "tool_name": name })));
            link_results(&mut messages);
            let place = |id: &Value| (0..3).find(|&call| messages[0]["tool_calls"][call]["id"] == *id);
            assert_eq!([1, 2, 3].map(|result| place(&messages[result]["tool_call_id"])), answered.map(Some));
        }
    }

    #[test]
    fn images_become_data_urls_before_the_text() {
        let images = [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"[..], b"\xff\xd8\xff\xe0\0\x10JFIF\0\x01\x01"];
        let [png, jpeg] = images.map(|bytes| BASE64_STANDARD.encode(bytes));
        let read = |images: Value| {
            message(Fields::new("m".into(), json!({ "role": "User", "content": "Hi", "images": images })).unwrap())
        };
        let part = |url: String| json!({ "type": "image_url", "image_url": { "url": url } });
        let parts = [
            part(format!("data:image/png;base64,{png}")),
            part(format!("data:image/jpeg;base64,{jpeg}")),
            json!({ "type": "text", "text": "Hi" }),
        ];
        let wrapped = format!("{}\r\n{}\n", &jpeg[..8], &jpeg[8..]);
        assert_eq!(read(json!([png, wrapped])).unwrap()["content"], json!(parts));
        assert!(read(json!([png, "/home/me/a picture.png"])).unwrap_err().message.starts_with("m.images[1]: "));
    }
}
