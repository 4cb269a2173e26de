//! The routes about the server itself. Reading them neither loads the model nor keeps it loaded.

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Result, json_response};
use crate::routes::Shared;
use crate::service::Front;

pub async fn health(State(service): Shared) -> Result<Response> {
    service.host.check()?;
    Ok(json_response(&json!({ "status": "ok", "loaded": service.host.is_loaded() })))
}

pub async fn metrics(State(service): Shared) -> Response {
    service.host.measure();
    write_metrics(&service)
}

pub fn write_metrics(front: &Front) -> Response {
    ([(header::CONTENT_TYPE, crate::metrics::CONTENT_TYPE)], front.metrics.encode()).into_response()
}

pub async fn models(State(service): Shared) -> Response {
    list(&service, service.host.context())
}

pub fn list(front: &Front, context: usize) -> Response {
    let (data, name) = ([describe(front, context)], &front.config.name);
    json_response(&json!({ "object": "list", "data": data, "has_more": false, "first_id": name, "last_id": name }))
}

/// Any name is this model's.
pub async fn model(State(service): Shared) -> Response {
    json_response(&describe(&service, service.host.context()))
}

/// OpenAI's fields and Anthropic's, and the context under each name that clients look for.
pub fn describe(service: &Front, context: usize) -> Value {
    let name = &service.config.name;
    let created_at = humantime::format_rfc3339(std::time::UNIX_EPOCH + std::time::Duration::from_secs(service.started));
    json!({
        "id": name, "object": "model", "created": service.started, "owned_by": "soliton",
        "type": "model", "display_name": name, "created_at": created_at.to_string(), "lifecycle": "active",
        "max_model_len": context, "context_length": context, "max_input_tokens": context,
    })
}

/// Makes the next run lose the device, to rehearse the restart.
pub async fn lose_device(State(service): Shared) -> Result<Response> {
    service.host.reserve(0)?.engine().await?.inject_loss();
    Ok(json_response(&json!({ "status": "ok" })))
}
