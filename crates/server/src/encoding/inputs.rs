//! What embeddings and reranking read alike.

use soliton_models::{Reading, Unfit};

use super::Encoding;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::limits;

/// `truncate` is Text Embeddings Inference's field, and `truncate_prompt_tokens` vLLM's.
pub fn reading<'a>(service: &'a Encoding, fields: &mut Fields) -> Result<Reading<'a>> {
    let name: Option<String> = fields.get("prompt_name")?;
    let prompt = service.checkpoint.prompt(name.as_deref()).map_err(|problem| fields.error("prompt_name", problem))?;
    for key in ["truncation_direction", "truncation_side"] {
        if fields.get::<String>(key)?.is_some_and(|side| !side.eq_ignore_ascii_case("right")) {
            return Err(fields.error(key, "only a text's end can be cut"));
        }
    }
    let whole_context = fields.flag("truncate")?.then_some(usize::MAX);
    let length = fields.whole("truncate_prompt_tokens", -1..=i64::MAX)?;
    let truncate = length.map(|length| usize::try_from(length).unwrap_or(usize::MAX)).or(whole_context);
    Ok(Reading { prompt, truncate, document_tokens: None, total_tokens: limits::INPUT_TOKENS })
}

pub fn check_count(key: &str, count: usize) -> Result<()> {
    if !(1..=limits::INPUTS).contains(&count) {
        return Err(ApiError::field(
            key,
            format_args!("it has {count} entries, and must have from 1 to {}", limits::INPUTS),
        ));
    }
    Ok(())
}

/// `list` is the field with the inputs, and `otherwise` the one to name if none of them is at fault.
pub fn refusal(list: &str, otherwise: &str, Unfit { index, is_too_long, problem }: Unfit) -> ApiError {
    let path = index.map_or_else(|| otherwise.into(), |index| format!("{list}[{index}]"));
    let remedy = if is_too_long { r#"; shorten it, or set "truncate": true"# } else { "" };
    let mut error = ApiError::field(&path, format_args!("it {problem}{remedy}"));
    if is_too_long {
        error.code = "context_length_exceeded";
    }
    error
}
