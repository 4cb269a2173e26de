//! Ollama's API. Its embeddings are in [`crate::encoding`].

mod models;
mod read;
mod write;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use serde_json::{Value, json};

use self::read::{Asked, Endpoint};
use crate::body::prepare;
use crate::error::{Result, json_response};
use crate::fields::Fields;
use crate::job::Visit;
use crate::limits::CHAT_VALUES;
use crate::models::{Models, Served};
use crate::respond;
use crate::routes::Shared;
use crate::service::Service;

/// Clients choose features by Ollama's version. This is the first with all that is served here, logprobs included.
const VERSION: &str = "0.12.11";

pub const ROUTES: &str = "of Ollama's routes this server has chat, generate, embed, embeddings, tags, show, ps and \
                          version; to get or remove a model, run `soliton pull` or `soliton rm` on its machine";

pub fn routes() -> Router<Arc<Models>> {
    let version = async || json_response(&json!({ "version": VERSION, "soliton": env!("CARGO_PKG_VERSION") }));
    Router::new()
        .route("/api/chat", post(|State(models): Shared, body| generate(models, body, Endpoint::Chat)))
        .route("/api/generate", post(|State(models): Shared, body| generate(models, body, Endpoint::Generate)))
        .route("/api/tags", get(models::tags))
        .route("/api/show", post(models::show))
        .route("/api/ps", get(models::ps))
        .route("/api/version", get(version))
}

enum Work {
    Generate(Arc<Service>, Asked),
    Load(Arc<Service>),
    Unload(Served),
}

async fn generate(models: Arc<Models>, body: Body, endpoint: Endpoint) -> Result<Response> {
    let arrived = Instant::now();
    let read = move |models: &Models, served, fields: &mut Fields| {
        let (stay, is_empty) = (keep_alive(fields)?, endpoint.is_empty(fields));
        // `ollama stop` sends this for an encoder too.
        if is_empty && stay == Some(Duration::ZERO) {
            return Ok((stay, Work::Unload(served)));
        }
        let service = models.generating(served)?;
        let asked = (!is_empty).then(|| endpoint.read(&service, fields)).transpose()?;
        Ok((stay, asked.map_or(Work::Load(service.clone()), |asked| Work::Generate(service, asked))))
    };
    let (stay, work) = prepare(&models, body, CHAT_VALUES, read).await?;
    match work {
        Work::Generate(service, call) => {
            respond::run(service, call, Visit { arrived, stay, start: OnceLock::new() }).await
        }
        Work::Load(service) => {
            let mut reservation = service.host.reserve(1)?;
            reservation.stay = stay;
            reservation.engine().await?;
            Ok(json_response(&write::nothing(endpoint, &service.offer.name, "load")))
        }
        Work::Unload(served) => {
            models.room.dismiss(served.tenant());
            Ok(json_response(&write::nothing(endpoint, &served.offer().name, "unload")))
        }
    }
}

/// Seconds, or a time with its units. A negative one is for ever.
pub fn keep_alive(fields: &mut Fields) -> Result<Option<Duration>> {
    const KEY: &str = "keep_alive";
    let Some(value) = fields.value(KEY) else { return Ok(None) };
    let seconds = match &value {
        Value::String(text) => text.parse().ok().or_else(|| {
            let (sign, time) = text.strip_prefix('-').map_or((1.0, &**text), |time| (-1.0, time));
            Some(sign * humantime::parse_duration(time).ok()?.as_secs_f64())
        }),
        other => other.as_f64(),
    };
    let seconds = seconds.filter(|seconds| !seconds.is_nan());
    let seconds = seconds.ok_or_else(|| fields.error(KEY, r#"expected seconds, or a time such as "10m""#))?;
    Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}
