//! Serving an encoder. A request's samples are one job of its batcher, and nothing is streamed.

mod embeddings;
mod inputs;
mod rerank;

use std::ops::Deref;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use serde_json::json;
use soliton_engine::Batcher;
use soliton_graph::encoder::Sample;
use soliton_models::{EncoderCheckpoint, Task};
use tokio::sync::{Semaphore, watch};

use crate::api::status;
use crate::body::{discard, prepare, room};
use crate::error::{ApiError, Result, json_response};
use crate::fields::{Fields, brief};
use crate::host::blocking;
use crate::limits;
use crate::service::Front;

/// What a number of a result takes, as a float and then as JSON.
const NUMBER_BYTES: usize = 18;

type Shared = State<Arc<Encoding>>;

/// What an encoder's requests share.
pub(crate) struct Encoding {
    front: Arc<Front>,
    checkpoint: EncoderCheckpoint,
    batcher: Batcher,
    /// A permit for each request that may run or wait.
    places: Semaphore,
    lost: watch::Sender<Option<String>>,
}

impl Deref for Encoding {
    type Target = Front;

    fn deref(&self) -> &Front {
        &self.front
    }
}

/// Writes the reply from the graph's vectors, and the count of their tokens.
type Write = Box<dyn FnOnce(&Encoding, Vec<Vec<f32>>, usize) -> Response + Send>;

/// A request that is ready to run.
struct Call {
    samples: Vec<Sample>,
    /// What `write` keeps of the request.
    kept_bytes: usize,
    write: Write,
}

impl Encoding {
    pub fn new(front: Arc<Front>, checkpoint: EncoderCheckpoint, batcher: Batcher) -> Self {
        let places = Semaphore::new(front.config.max_sequences);
        Self { front, checkpoint, batcher, places, lost: watch::Sender::new(None) }
    }

    /// Waits until the device is lost, and says why.
    pub async fn lost(&self) -> String {
        let mut lost = self.lost.subscribe();
        let reason = lost.wait_for(Option::is_some).await.map(|reason| reason.clone());
        reason.expect("the sender is in self").unwrap_or_default()
    }

    /// Turns the batcher's error into a request's, and notes a lost device.
    fn failed(&self, error: soliton_engine::Error) -> ApiError {
        if matches!(error, soliton_engine::Error::Lost(_)) {
            self.lost.send_replace(Some(error.to_string()));
        }
        error.into()
    }

    /// Says what the model is for.
    fn advice(&self) -> &'static str {
        match self.checkpoint.task {
            Task::Embed { .. } => "this server's model embeds texts, at /v1/embeddings",
            Task::Rerank { .. } => "this server's model reranks documents, at /v1/rerank",
        }
    }

    async fn answer(self: Arc<Self>, Call { samples, kept_bytes, write }: Call) -> Result<Response> {
        let _place = self.places.try_acquire().map_err(|_| {
            let capacity = self.config.max_sequences;
            let message = format!("the queue is full, at {capacity} requests; try again soon, or raise --max-queue");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        let tokens: usize = samples.iter().map(|sample| sample.tokens.len()).sum();
        let results = samples.len() * self.checkpoint.dimensions() * NUMBER_BYTES;
        let held = room(&self, (kept_bytes + 8 * tokens + results).min(limits::HELD_BYTES))?;
        self.metrics.prompt_tokens.inc_by(tokens as u64);
        let vectors = self.batcher.submit(samples)?.wait_async().await.map_err(|error| {
            self.metrics.failed.inc();
            self.failed(error)
        })?;
        let service = self.clone();
        blocking(move || {
            let _held = held;
            Ok(write(&service, vectors, tokens))
        })
        .await
    }
}

pub fn routes() -> Router<Arc<Encoding>> {
    let models = |State(service): Shared| async move { status::list(&service, service.checkpoint.context()) };
    let model = |State(service): Shared| async move {
        json_response(&status::describe(&service, service.checkpoint.context()))
    };
    Router::new()
        .route("/v1/embeddings", encoding(embeddings::read))
        .route("/v1/rerank", encoding(rerank::read))
        // Where Cohere's client and vLLM's users also look.
        .route("/v2/rerank", encoding(rerank::read))
        .route("/rerank", encoding(rerank::read))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics))
        .fallback(not_found)
}

fn encoding(read: fn(&Encoding, &mut Fields) -> Result<Call>) -> MethodRouter<Arc<Encoding>> {
    post(move |State(service): Shared, body: Body| async move {
        let call = prepare(&service, body, limits::PLAIN_VALUES, read).await?;
        service.answer(call).await
    })
}

pub async fn health(State(service): Shared) -> Result<Response> {
    // The loss may have reached no request, because its client had left.
    service.batcher.lost().map_or(Ok(()), |error| Err(service.failed(error)))?;
    Ok(json_response(&json!({ "status": "ok", "loaded": true })))
}

async fn metrics(State(service): Shared) -> Response {
    let taken = service.config.max_sequences - service.places.available_permits();
    service.metrics.observe(Some(&service.batcher.stats()), taken);
    status::write_metrics(&service)
}

async fn not_found(State(service): Shared, uri: Uri, body: Body) -> ApiError {
    discard(body);
    let message = format!("nothing is at {}; {}", brief(uri.path()), service.advice());
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}
