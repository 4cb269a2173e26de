//! `POST /v1/embeddings`, as OpenAI has it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use soliton_graph::TokenId;
use soliton_graph::encoder::Sample;
use soliton_models::{Framing, Reading, Task};

use super::inputs::{check_count, reading, refusal};
use super::{Call, Encoding};
use crate::error::{ApiError, Result, json_response};
use crate::fields::Fields;

const INPUT: &str = "input";

/// LangChain sends the ids of OpenAI's tokenizer unless it is told not to.
const SEND_TEXT: &str = "if these are another tokenizer's ids, send text (in LangChain, set \
                         check_embedding_ctx_length=False), and if they only lack the special tokens, \
                         set add_special_tokens";

/// As a `serde_json::Value`, each number would take 72 bytes.
#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Entry>,
    model: &'a str,
    system_fingerprint: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Embedding,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Embedding {
    Floats(Vec<f32>),
    /// Of little-endian f32.
    Base64(String),
}

pub fn read(service: &Encoding, fields: &mut Fields) -> Result<Call> {
    let task @ Task::Embed { .. } = service.checkpoint.task else { return Err(ApiError::invalid(service.advice())) };
    let as_base64 = match fields.get::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.error("encoding_format", r#"expected "float" or "base64""#)),
    };
    let dimensions = fields.count("dimensions", 1..=service.checkpoint.dimensions())?;
    let has_prompt = !fields.peek("prompt_name").is_null();
    let reading = reading(service, fields)?;
    let samples = samples(service, fields, reading, has_prompt)?;

    let entry = move |(index, mut vector): (usize, Vec<f32>)| {
        task.finish(&mut vector, dimensions);
        let bytes = || vector.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
        let embedding =
            if as_base64 { Embedding::Base64(BASE64_STANDARD.encode(bytes())) } else { Embedding::Floats(vector) };
        Entry { object: "embedding", index, embedding }
    };
    let write = move |service: &Encoding, vectors: Vec<Vec<f32>>, tokens: usize| {
        let data = vectors.into_iter().enumerate().map(entry).collect();
        let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
        let (model, system_fingerprint) = (&service.offer.name, &service.offer.fingerprint);
        json_response(&List { object: "list", data, model, system_fingerprint, usage })
    };
    Ok(Call { samples, kept_bytes: 0, write: Box::new(write), stay: None })
}

fn samples(service: &Encoding, fields: &mut Fields, reading: Reading<'_>, has_prompt: bool) -> Result<Vec<Sample>> {
    let special: Option<bool> = fields.get("add_special_tokens")?;
    let inputs = match fields.value(INPUT).ok_or_else(|| fields.missing(INPUT))? {
        Value::Array(list) if !list.first().is_some_and(Value::is_number) => list,
        one => vec![one],
    };
    check_count(INPUT, inputs.len())?;
    let malformed = |_| ApiError::field(INPUT, "expected a string, a list of token ids, or a list of either");
    if inputs[0].is_string() {
        if special == Some(false) {
            return Err(fields.error("add_special_tokens", "a text always gets them; send ids to do without"));
        }
        let texts: Vec<String> = serde_json::from_value(inputs.into()).map_err(malformed)?;
        return service.checkpoint.texts(&texts, reading).map_err(|unfit| refusal(INPUT, INPUT, unfit));
    }
    let lists: Vec<Vec<u32>> = serde_json::from_value(inputs.into()).map_err(malformed)?;
    if has_prompt {
        return Err(fields.error("prompt_name", "ids get no prompt; send text"));
    }
    let lists: Vec<_> = lists.into_iter().map(|ids| ids.into_iter().map(TokenId).collect()).collect();
    let framing = special.map_or(Framing::Checked, |add| if add { Framing::Added } else { Framing::Unchecked });
    service.checkpoint.ids(&lists, framing, reading).map_err(|mut unfit| {
        if framing == Framing::Checked && unfit.index.is_some() && !unfit.is_too_long {
            unfit.problem = format!("{}; {SEND_TEXT}", unfit.problem);
        }
        refusal(INPUT, INPUT, unfit)
    })
}
