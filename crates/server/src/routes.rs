//! Which path goes where, and what guards it.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::access::{check_host, has_key};
use crate::api::{self, Call, ollama};
use crate::body::{discard, prepare, too_large};
use crate::error::{ApiError, Dialect, Result};
use crate::fields::{Fields, brief};
use crate::job::Visit;
use crate::limits::{CHAT_VALUES, PLAIN_VALUES};
use crate::models::{Models, Served};
use crate::respond::{self, Writer};
use crate::service::Service;
use crate::{encoding, limits, page};

/// The ends of the paths that clients add to a base URL.
const ENDPOINTS: [&str; 8] = [
    "/chat/completions",
    "/completions",
    "/responses",
    "/messages",
    "/messages/count_tokens",
    "/embeddings",
    "/rerank",
    "/models",
];

pub type Shared = State<Arc<Models>>;
type Read<T> = fn(&Service, &mut Fields) -> Result<T>;

pub fn router(models: &Arc<Models>, origins: Vec<HeaderValue>, on_loopback: bool) -> Router {
    let hosts: Arc<[String]> = models.config.allowed_hosts.as_slice().into();
    let router = with_cors(routes(models), origins);
    if on_loopback || !hosts.is_empty() { router.layer(from_fn_with_state(hosts, check_host)) } else { router }
}

/// Only `/health` and the page are open to all.
fn routes(models: &Arc<Models>) -> Router {
    let mut guarded = Router::new()
        .route("/v1/chat/completions", generating(api::chat_completions::read, CHAT_VALUES))
        .route("/v1/completions", generating(api::completions::read, PLAIN_VALUES))
        .route("/v1/responses", generating(api::responses::read, CHAT_VALUES))
        .route("/v1/messages", generating(api::messages::read, CHAT_VALUES))
        .route("/v1/messages/count_tokens", answering(api::messages::count_tokens, CHAT_VALUES))
        .route("/infill", generating(api::infill::read, CHAT_VALUES))
        .route("/tokenize", answering(api::tokens::tokenize, CHAT_VALUES))
        .route("/detokenize", answering(api::tokens::detokenize, PLAIN_VALUES))
        .route("/v1/models", get(api::status::models))
        .route("/v1/models/{*name}", get(api::status::model))
        .route("/metrics", get(api::status::metrics))
        .route("/v1/weights", post(api::weights::swap))
        .route("/v1/load_lora_adapter", post(api::adapters::load))
        .route("/v1/unload_lora_adapter", post(api::adapters::unload))
        .merge(encoding::routes())
        .merge(ollama::routes());
    if models.config.drills {
        guarded = guarded.route("/drills/lose-device", post(api::status::lose_device));
    }
    let guarded = guarded.fallback(not_found).layer(from_fn_with_state(models.clone(), guard));
    let routes = Router::new().route("/health", get(api::status::health)).merge(guarded);
    let routes = routes.layer(from_fn_with_state(models.clone(), write_errors)).with_state(models.clone());
    if matches!(models.only(), Some(Served::Encoding(_))) { routes } else { routes.merge(page::routes()) }
}

fn with_cors(router: Router, origins: Vec<HeaderValue>) -> Router {
    if origins.is_empty() {
        return router;
    }
    let origins = if origins.iter().any(|origin| origin == "*") { AllowOrigin::any() } else { origins.into() };
    let cors = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
    router.layer(cors.allow_headers(AllowHeaders::mirror_request()))
}

fn generating<W: Writer>(read: Read<Call<W>>, values: usize) -> MethodRouter<Arc<Models>> {
    post(move |State(models): Shared, body: Body| async move {
        let visit = Visit { arrived: Instant::now(), stay: None, start: OnceLock::new() };
        let (service, call) = for_language_model(&models, body, values, read).await?;
        respond::run(service, call, visit).await
    })
}

fn answering(read: Read<Response>, values: usize) -> MethodRouter<Arc<Models>> {
    post(move |State(models): Shared, body: Body| async move {
        for_language_model(&models, body, values, read).await.map(|(_, response)| response)
    })
}

/// Reads a body that must name a model that generates.
pub async fn for_language_model<T: Send + 'static>(
    models: &Arc<Models>,
    body: Body,
    values: usize,
    read: impl FnOnce(&Service, &mut Fields) -> Result<T> + Send + 'static,
) -> Result<(Arc<Service>, T)> {
    let read = move |models: &Models, served, fields: &mut Fields| {
        let service = models.generating(served)?;
        read(&service, fields).map(|read| (service, read))
    };
    prepare(models, body, values, read).await
}

async fn guard(State(service): Shared, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let json = text(header::CONTENT_TYPE).is_some_and(|kind| kind.to_ascii_lowercase().starts_with("application/json"));
    let error = if service.config.api_key.as_ref().is_some_and(|key| !has_key(headers, key)) {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
    } else if request.method() == Method::POST && headers.contains_key(header::ORIGIN) && !json {
        // A browser lets any page post a form or plain text, without asking for CORS.
        let message = "a request from a browser needs `Content-Type: application/json`";
        ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message)
    } else if text(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        let message = "compressed bodies are not read; turn off the client's request compression";
        ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type", message)
    } else if text(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()) > Some(limits::BODY_BYTES) {
        return Err(too_large(request.into_body()));
    } else {
        return Ok(next.run(request).await);
    };
    discard(request.into_body());
    Err(error)
}

async fn not_found(State(models): Shared, uri: Uri, body: Body) -> ApiError {
    discard(body);
    let path = uri.path();
    let endpoint = ENDPOINTS.iter().find(|endpoint| path.trim_end_matches('/').ends_with(*endpoint));
    // What a wrong base URL leaves before the endpoint. Other prefixes are other APIs, such as `/v1/threads/ID`.
    let is_misplaced = |base: &str| {
        !base.starts_with("/v1/")
            || base.contains("/v1/v1")
            || base.ends_with('/')
            || ENDPOINTS.iter().any(|it| base.contains(it))
    };
    let remedy = match endpoint {
        _ if path.starts_with("/v1/responses/") && endpoint.is_none() => api::responses::STATELESS.into(),
        Some(endpoint) if path == format!("/v1{endpoint}/") => format!("call /v1{endpoint}, with no / at its end"),
        Some(endpoint) if is_misplaced(&path[..path.rfind(endpoint).unwrap_or(0)]) => {
            let rule = "OpenAI clients need a base URL that ends in /v1, and Anthropic clients one that does not";
            format!("call /v1{endpoint}: {rule}")
        }
        _ if path.starts_with("/api/") => ollama::ROUTES.into(),
        _ => format!("this server has no such route, and below /v1 it has {}", ENDPOINTS.join(", ")),
    };
    let remedy = if let Some(Served::Encoding(encoding)) = models.only() { encoding.advice() } else { remedy };
    ApiError::new(StatusCode::NOT_FOUND, "not_found", format_args!("nothing is at {}; {remedy}", brief(path)))
}

async fn write_errors(State(service): Shared, request: Request, next: Next) -> Response {
    let (dialect, method) = (Dialect::of(request.uri().path(), request.headers()), request.method().clone());
    let mut response = next.run(request).await;
    let status = response.status();
    service.metrics.responded(status.as_u16());
    match response.extensions_mut().remove::<ApiError>() {
        Some(error) => error.response(dialect),
        None if status == StatusCode::METHOD_NOT_ALLOWED => {
            ApiError::new(status, "method_not_allowed", format_args!("this path does not take {method}"))
                .response(dialect)
        }
        None => response,
    }
}
