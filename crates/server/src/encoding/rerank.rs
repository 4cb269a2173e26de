//! `POST /v1/rerank`, in the shape that vLLM, Jina and Cohere share.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};
use soliton_models::{Reading, Task};

use super::inputs::{check_count, reading, refusal};
use super::{Call, Encoding};
use crate::error::{ApiError, Result, json_response};
use crate::fields::Fields;

const DOCUMENTS: &str = "documents";

pub fn read(service: &Encoding, fields: &mut Fields) -> Result<Call> {
    let task @ Task::Rerank { .. } = service.checkpoint.task else { return Err(ApiError::invalid(service.advice())) };
    let query: String = fields.need("query")?;
    let documents = documents(fields)?;
    // To vLLM, 0 means all.
    let top_n = fields.count("top_n", 0..=usize::MAX)?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let returns_documents = fields.get("return_documents")?.unwrap_or(true);
    let document_tokens = fields.count("max_tokens_per_doc", 1..=usize::MAX)?;
    let reading = Reading { document_tokens, ..reading(service, fields)? };
    let samples = service.checkpoint.pairs(&query, &documents, reading).map_err(|mut unfit| {
        if unfit.is_too_long && unfit.index.is_some() {
            unfit.problem = format!("and the query are too long: the pair {}", unfit.problem);
        }
        refusal(DOCUMENTS, "query", unfit)
    })?;

    let mut documents = if returns_documents { documents } else { Vec::new() };
    let kept_bytes = 2 * documents.iter().map(String::len).sum::<usize>();
    let write = move |service: &Encoding, mut vectors: Vec<Vec<f32>>, tokens: usize| {
        vectors.iter_mut().for_each(|vector| task.finish(vector, None));
        let mut order: Vec<_> = (0..vectors.len()).collect();
        order.sort_by(|&a, &b| vectors[b][0].total_cmp(&vectors[a][0]));
        let result = |index: usize| {
            let mut result = json!({ "index": index, "relevance_score": vectors[index][0] });
            if let Some(text) = documents.get_mut(index) {
                result["document"] = json!({ "text": std::mem::take(text) });
            }
            result
        };
        json_response(&json!({
            "id": format!("rerank-{:016x}", RandomState::new().hash_one(())),
            "model": service.offer.name,
            "system_fingerprint": service.offer.fingerprint,
            "results": order.into_iter().take(top_n).map(result).collect::<Vec<_>>(),
            "usage": { "prompt_tokens": tokens, "total_tokens": tokens },
        }))
    };
    Ok(Call { samples, kept_bytes, write: Box::new(write), stay: None })
}

fn documents(fields: &mut Fields) -> Result<Vec<String>> {
    let Some(Value::Array(list)) = fields.value(DOCUMENTS) else {
        return Err(fields.error(DOCUMENTS, "expected a list of texts"));
    };
    check_count(DOCUMENTS, list.len())?;
    let text =
        |(index, mut document): (usize, Value)| match document.get_mut("text").map(Value::take).unwrap_or(document) {
            Value::String(text) => Ok(text),
            _ => Err(ApiError::field(&format!("{DOCUMENTS}[{index}]"), r#"expected a string, or {"text": ...}"#)),
        };
    list.into_iter().enumerate().map(text).collect()
}
