//! The routes about the server itself. Reading them neither loads a model nor keeps one loaded.

use std::time::{Duration, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use soliton_models::Task;

use crate::body::discard;
use crate::error::{Result, json_response};
use crate::host::blocking;
use crate::models::{Offer, Served};
use crate::routes::Shared;
use crate::service::Front;

pub async fn health(State(models): Shared) -> Result<Response> {
    models.room.check()?;
    Ok(json_response(&json!({ "status": "ok", "loaded": !models.room.is_empty() })))
}

pub async fn metrics(State(models): Shared) -> Response {
    models.room.measure();
    ([(header::CONTENT_TYPE, crate::metrics::CONTENT_TYPE)], models.metrics.encode()).into_response()
}

pub async fn models(State(models): Shared) -> Result<Response> {
    let data = blocking(move || Ok(Vec::from_iter(models.list().iter().map(|model| describe(&models, model))))).await?;
    let [first, last] = [data.first(), data.last()].map(|model| model.map(|model| &model["id"]));
    Ok(json_response(&json!({ "object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last })))
}

pub async fn model(State(models): Shared, Path(name): Path<String>) -> Result<Response> {
    blocking(move || Ok(json_response(&describe(&models, &models.describe(&name)?)))).await
}

/// OpenAI's fields and Anthropic's, and the context under each name that clients look for.
fn describe(front: &Front, (offer, served): &(Offer, Option<Served>)) -> Value {
    let (name, context) = (&offer.name, served.as_ref().map_or(offer.summary.context, Served::context));
    let created_at = humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(front.started));
    let task = match offer.summary.task {
        None => "generate",
        Some(Task::Embed { .. }) => "embed",
        Some(Task::Rerank { .. }) => "rerank",
    };
    json!({
        "id": name, "object": "model", "created": front.started, "owned_by": "soliton",
        "type": "model", "display_name": name, "created_at": created_at.to_string(), "lifecycle": "active",
        "max_model_len": context, "context_length": context, "max_input_tokens": context,
        "task": task, "parent": offer.base.as_ref().map(|base| &base.name), "system_fingerprint": front.fingerprint(offer),
        "loaded": served.as_ref().is_some_and(|served| front.room.resident(served.tenant()).is_some()),
    })
}

/// Makes the first model's next run lose the device, to rehearse the restart.
pub async fn lose_device(State(models): Shared, body: Body) -> Result<Response> {
    discard(body);
    let reservation = models.generating(models.open(String::new()).await?)?.host.reserve(0)?;
    reservation.engine().await?.inject_loss();
    Ok(json_response(&json!({ "status": "ok" })))
}
