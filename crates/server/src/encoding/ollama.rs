//! Ollama's `POST /api/embed`, and its older `/api/embeddings`. With no text, they only load or unload the model.

use std::time::Instant;

use serde::Serialize;
use serde_json::Value;
use soliton_models::{Reading, Task};

use super::inputs::{check_count, reading, refusal};
use super::{Call, Encoding, Write};
use crate::api::ollama::keep_alive;
use crate::error::{ApiError, Result, json_response};
use crate::fields::Fields;

#[derive(Serialize)]
struct Several<'a> {
    model: &'a str,
    system_fingerprint: &'a str,
    embeddings: Vec<Vec<f32>>,
    total_duration: u128,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct One {
    embedding: Vec<f32>,
}

/// Its vectors always have a length of 1.
pub fn embed(service: &Encoding, fields: &mut Fields) -> Result<Call> {
    let (began, dimensions) = (Instant::now(), fields.count("dimensions", 0..=service.checkpoint.dimensions())?);
    let texts = match fields.peek("input") {
        Value::Array(_) => fields.need("input")?,
        _ => one_text(fields, "input")?,
    };
    let write = move |service: &Encoding, mut embeddings: Vec<Vec<f32>>, prompt_eval_count| {
        let (task, dimensions) = (Task::Embed { normalises: true }, dimensions.filter(|&count| count > 0));
        embeddings.iter_mut().for_each(|vector| task.finish(vector, dimensions));
        let (model, system_fingerprint) = (&service.offer.name, &service.offer.fingerprint);
        let total_duration = began.elapsed().as_nanos();
        json_response(&Several { model, system_fingerprint, embeddings, total_duration, prompt_eval_count })
    };
    call(service, fields, "input", &texts, Box::new(write))
}

pub fn embeddings(service: &Encoding, fields: &mut Fields) -> Result<Call> {
    let texts = one_text(fields, "prompt")?;
    let write = |service: &Encoding, vectors: Vec<Vec<f32>>, _| {
        let mut embedding = vectors.concat();
        service.checkpoint.task.finish(&mut embedding, None);
        json_response(&One { embedding })
    };
    call(service, fields, "prompt", &texts, Box::new(write))
}

fn one_text(fields: &mut Fields, key: &str) -> Result<Vec<String>> {
    Ok(Vec::from_iter(fields.get::<String>(key)?.filter(|text| !text.is_empty())))
}

/// Ollama cuts a long text unless it is told not to.
fn call(service: &Encoding, fields: &mut Fields, key: &str, texts: &[String], write: Write) -> Result<Call> {
    let Task::Embed { .. } = service.checkpoint.task else { return Err(ApiError::invalid(service.advice())) };
    check_count(key, texts.len().max(1))?;
    let truncate = fields.get("truncate")?.unwrap_or(true).then_some(usize::MAX);
    let reading = Reading { truncate, ..reading(service, fields)? };
    let samples = service.checkpoint.texts(texts, reading).map_err(|unfit| refusal(key, key, unfit))?;
    Ok(Call { samples, kept_bytes: 0, write, stay: keep_alive(fields)? })
}
