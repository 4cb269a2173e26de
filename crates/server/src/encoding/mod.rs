//! Serving an encoder. A request's samples are one job of its batcher, and nothing is streamed.

mod embeddings;
mod inputs;
mod ollama;
mod rerank;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use soliton_engine::{Batcher, Stats};
use soliton_graph::encoder::Sample;
use soliton_models::{EncoderCheckpoint, Task};

use crate::body::{prepare, room};
use crate::error::Result;
use crate::fields::Fields;
use crate::host::blocking;
use crate::limits;
use crate::models::{Models, Offer, StartEncoder};
use crate::places::Places;
use crate::room::{Running, Tenant};
use crate::routes::Shared;
use crate::service::Front;

/// What a number of a result takes, as a float and then as JSON.
const NUMBER_BYTES: usize = 18;

/// What an encoder's requests share.
pub(crate) struct Encoding {
    front: Arc<Front>,
    pub offer: Offer,
    pub tenant: Arc<Tenant>,
    pub checkpoint: EncoderCheckpoint,
    /// `None` if it is never unloaded.
    start: Option<StartEncoder>,
    places: Places,
}

impl Running for Batcher {
    fn stats(&self) -> Stats {
        self.stats()
    }

    fn lost(&self) -> Option<soliton_engine::Error> {
        self.lost()
    }

    fn device(&self) -> &str {
        self.device()
    }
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
    /// How long the model is to stay loaded afterwards, if the request says.
    stay: Option<Duration>,
}

impl Encoding {
    pub fn new(
        front: Arc<Front>,
        offer: Offer,
        checkpoint: EncoderCheckpoint,
        start: Option<StartEncoder>,
        bytes: u64,
    ) -> Arc<Self> {
        let tenant = Arc::new(Tenant { name: offer.name.clone(), bytes, pinned: start.is_none() });
        Arc::new(Self { places: Places::new(&front, "requests"), front, offer, tenant, checkpoint, start })
    }

    /// Says what the model is for.
    pub fn advice(&self) -> String {
        match self.checkpoint.task {
            Task::Embed { .. } => format!("{} embeds texts, at /v1/embeddings", self.offer.name),
            Task::Rerank { .. } => format!("{} reranks documents, at /v1/rerank", self.offer.name),
        }
    }

    fn load(&self) -> Result<Arc<dyn Running>, String> {
        Ok(Arc::new(self.start.as_ref().expect("it was unloaded, so it is not pinned")(&self.checkpoint)?))
    }

    async fn answer(self: Arc<Self>, Call { samples, kept_bytes, write, stay }: Call) -> Result<Response> {
        let _place = self.places.take(1)?;
        let tokens: usize = samples.iter().map(|sample| sample.tokens.len()).sum();
        let results = samples.len() * self.checkpoint.dimensions() * NUMBER_BYTES;
        let held = room(&self, (kept_bytes + 8 * tokens + results).min(limits::HELD_BYTES))?;
        let vectors = if samples.is_empty() && stay == Some(Duration::ZERO) {
            self.room.dismiss(&self.tenant);
            Vec::new()
        } else {
            self.metrics.prompt_tokens.inc_by(tokens as u64);
            self.encode(samples, stay).await.inspect_err(|_| _ = self.metrics.failed.inc())?
        };
        let service = self.clone();
        blocking(move || {
            let _held = held;
            Ok(write(&service, vectors, tokens))
        })
        .await
    }

    async fn encode(self: &Arc<Self>, samples: Vec<Sample>, stay: Option<Duration>) -> Result<Vec<Vec<f32>>> {
        let service = self.clone();
        let lease = self.room.lease(&self.tenant, stay, move || service.load()).await?;
        let vectors = async { lease.get::<Batcher>().submit(samples)?.wait_async().await };
        vectors.await.map_err(|error| self.room.failed(error))
    }
}

pub fn routes() -> Router<Arc<Models>> {
    Router::new()
        .route("/v1/embeddings", encoding(embeddings::read))
        .route("/v1/rerank", encoding(rerank::read))
        // Where Cohere's client and vLLM's users also look.
        .route("/v2/rerank", encoding(rerank::read))
        .route("/rerank", encoding(rerank::read))
        .route("/api/embed", encoding(ollama::embed))
        .route("/api/embeddings", encoding(ollama::embeddings))
}

fn encoding(read: fn(&Encoding, &mut Fields) -> Result<Call>) -> MethodRouter<Arc<Models>> {
    post(move |State(models): Shared, body: Body| async move {
        let read = move |models: &Models, served, fields: &mut Fields| {
            let service = models.encoding(served)?;
            read(&service, fields).map(|call| (service, call))
        };
        let (service, call) = prepare(&models, body, limits::PLAIN_VALUES, read).await?;
        service.answer(call).await
    })
}
