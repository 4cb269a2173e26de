//! Which path goes where, and what guards it.

use std::sync::Arc;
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
use crate::api::{self, Call};
use crate::body::{discard, prepare, too_large};
use crate::error::{ApiError, Dialect, Result};
use crate::fields::{Fields, brief};
use crate::limits::{CHAT_VALUES, PLAIN_VALUES};
use crate::reply::Reply;
use crate::respond::{self, Writer};
use crate::service::{Front, Served, Service};
use crate::{encoding, job, limits, page};

/// The ends of the paths that clients add to a base URL.
const ENDPOINTS: [&str; 6] =
    ["/chat/completions", "/completions", "/responses", "/messages", "/messages/count_tokens", "/models"];

pub type Shared = State<Arc<Service>>;
type Read<T> = fn(&Service, &mut Fields) -> Result<T>;

pub fn router(front: &Arc<Front>, served: Served, origins: Vec<HeaderValue>, on_loopback: bool) -> Router {
    let hosts: Arc<[String]> = front.config.allowed_hosts.as_slice().into();
    let routes = match served {
        Served::Generating(service) => routes(front, service),
        Served::Encoding(service) => behind_guard(front, encoding::routes(), get(encoding::health)).with_state(service),
    };
    let router = with_cors(routes, origins);
    if on_loopback || !hosts.is_empty() { router.layer(from_fn_with_state(hosts, check_host)) } else { router }
}

fn routes(front: &Arc<Front>, service: Arc<Service>) -> Router {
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
        .route("/v1/weights", post(api::weights::swap));
    if service.config.drills {
        guarded = guarded.route("/drills/lose-device", post(api::status::lose_device));
    }
    behind_guard(front, guarded.fallback(not_found), get(api::status::health)).with_state(service).merge(page::routes())
}

/// Only `health` is open to all.
fn behind_guard<S: Clone + Send + Sync + 'static>(
    front: &Arc<Front>,
    guarded: Router<S>,
    health: MethodRouter<S>,
) -> Router<S> {
    let guarded = guarded.layer(from_fn_with_state(front.clone(), guard));
    Router::new().route("/health", health).merge(guarded).layer(from_fn_with_state(front.clone(), write_errors))
}

fn with_cors(router: Router, origins: Vec<HeaderValue>) -> Router {
    if origins.is_empty() {
        return router;
    }
    let origins = if origins.iter().any(|origin| origin == "*") { AllowOrigin::any() } else { origins.into() };
    let cors = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
    router.layer(cors.allow_headers(AllowHeaders::mirror_request()))
}

fn generating<W: Writer>(read: Read<Call<W>>, values: usize) -> MethodRouter<Arc<Service>> {
    post(move |State(service): Shared, body: Body| async move {
        let arrived = Instant::now();
        let Call { tasks, stream, writer } = prepare(&service, body, values, read).await?;
        let reply = Reply::new(service.clone(), &tasks);
        let events = job::start(service, tasks, arrived)?;
        if stream { Ok(respond::stream(writer, reply, events)) } else { respond::whole(writer, reply, events).await }
    })
}

fn answering(read: Read<Response>, values: usize) -> MethodRouter<Arc<Service>> {
    post(move |State(service): Shared, body: Body| async move { prepare(&service, body, values, read).await })
}

async fn guard(State(service): State<Arc<Front>>, request: Request, next: Next) -> Result<Response> {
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

async fn not_found(uri: Uri, body: Body) -> ApiError {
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
        _ if path.ends_with("/embeddings") || path.ends_with("/rerank") => {
            "this server has no such route, since its model writes text; start another with an encoder, after `soliton pull` if this is one".into()
        }
        Some(endpoint) if path == format!("/v1{endpoint}/") => format!("call /v1{endpoint}, with no / at its end"),
        Some(endpoint) if is_misplaced(&path[..path.rfind(endpoint).unwrap_or(0)]) => {
            let rule = "OpenAI clients need a base URL that ends in /v1, and Anthropic clients one that does not";
            format!("call /v1{endpoint}: {rule}")
        }
        _ => format!("this server has no such route, and below /v1 it has {}", ENDPOINTS.join(", ")),
    };
    ApiError::new(StatusCode::NOT_FOUND, "not_found", format_args!("nothing is at {}; {remedy}", brief(path)))
}

async fn write_errors(State(service): State<Arc<Front>>, request: Request, next: Next) -> Response {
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
