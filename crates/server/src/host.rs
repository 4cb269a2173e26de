//! The engine's life: who may use it, unloading it when idle, loading it again, new weights, and its loss.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use soliton_engine::Engine;
use soliton_graph::TokenId;
use soliton_models::{Checkpoint, Placement};
use tokio::sync::{RwLock, RwLockReadGuard, watch};

use crate::chat::Chatter;
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;

/// Loads models as the server was told to. Both methods block, and their errors are one line.
pub trait Loader: Send + Sync + 'static {
    /// `path` exists.
    fn open(&self, path: &Path) -> Result<Checkpoint, String>;

    /// Opens the device too, so that dropping the engine leaves nothing on it.
    fn start(&self, checkpoint: &Checkpoint) -> Result<Engine, String>;
}

pub struct Host {
    loader: Box<dyn Loader>,
    /// Held for the whole of a load, an unload or a swap.
    source: Arc<tokio::sync::Mutex<Source>>,
    /// Written for the whole of a swap, and taken after `source`. It is fair, so a waiting swap holds back new readers.
    weights: RwLock<()>,
    /// Held only for moments.
    engine: Mutex<Option<Engine>>,
    /// Replaced when a swap brings further end tokens.
    chatter: watch::Sender<Arc<Chatter>>,
    /// That of the last engine. It guards no other data, so its ordering is relaxed.
    context: AtomicUsize,
    capacity: usize,
    taken: watch::Sender<usize>,
    lost: watch::Sender<Option<String>>,
    metrics: Arc<Metrics>,
}

struct Source {
    checkpoint: Checkpoint,
    swapped: Option<PathBuf>,
}

/// Room for some sequences, which keeps the engine loaded. Room for none just restarts the idle timer when dropped.
pub struct Reservation {
    host: Arc<Host>,
    count: usize,
}

/// Runs work that would hold up an async thread. A panic fails its own request alone.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| ApiError::internal(format!("a fault in Soliton: {error}")))?
}

impl Host {
    pub fn new(
        checkpoint: Checkpoint,
        chatter: Chatter,
        engine: Engine,
        loader: Box<dyn Loader>,
        capacity: usize,
        metrics: Arc<Metrics>,
    ) -> Self {
        let source = Arc::new(Source { checkpoint, swapped: None }.into());
        let (context, engine) = (engine.fit().context.into(), Some(engine).into());
        let (taken, lost) = (watch::Sender::new(0), watch::Sender::new(None));
        let chatter = watch::Sender::new(Arc::new(chatter));
        Self { loader, source, weights: RwLock::new(()), engine, chatter, context, capacity, taken, lost, metrics }
    }

    pub fn chatter(&self) -> Arc<Chatter> {
        self.chatter.borrow().clone()
    }

    pub fn context(&self) -> usize {
        self.context.load(Ordering::Relaxed)
    }

    pub fn is_loaded(&self) -> bool {
        self.slot().is_some()
    }

    pub fn reserve(self: &Arc<Self>, count: usize) -> Result<Reservation> {
        let capacity = self.capacity;
        if count > capacity {
            return Err(ApiError::field(
                "n",
                format_args!(
                    "{count} choices are more than the {capacity} sequences that may run or wait; ask for fewer"
                ),
            ));
        }
        let taken = self.taken.send_if_modified(|taken| {
            let fits = *taken + count <= capacity;
            *taken += if fits { count } else { 0 };
            fits
        });
        taken.then(|| Reservation { host: self.clone(), count }).ok_or_else(|| {
            let message = format!("the queue is full, at {capacity} sequences; try again soon, or raise --max-queue");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Brings the metrics up to date, without waiting for the engine or loading it.
    pub fn measure(&self) {
        let slot = self.slot();
        self.metrics.observe(slot.as_ref().map(Engine::latest_stats).as_ref(), *self.taken.borrow());
    }

    /// Turns an engine's error into a request's, and notes a lost device.
    pub fn failed(&self, error: soliton_engine::Error) -> ApiError {
        if let soliton_engine::Error::Lost(reason) = &error {
            self.lost.send_replace(Some(reason.clone()));
        }
        error.into()
    }

    /// Notices a loss that reached no request, because its client had left.
    pub fn check(&self) -> Result<()> {
        let lost = self.slot().as_ref().and_then(Engine::lost);
        lost.map_or(Ok(()), |error| Err(self.failed(error)))
    }

    /// Waits until the device is lost, and says why.
    pub async fn lost(&self) -> String {
        let mut lost = self.lost.subscribe();
        let reason = lost.wait_for(Option::is_some).await.expect("the sender is in self");
        reason.clone().unwrap_or_default()
    }

    /// Waits for any swap, and puts off the next until this is dropped. Get the engine first.
    pub async fn keep_weights(&self) -> RwLockReadGuard<'_, ()> {
        self.weights.read().await
    }

    pub async fn swapped(&self) -> Option<PathBuf> {
        self.source.lock().await.swapped.clone()
    }

    /// Serves the checkpoint at `path` once the running requests have finished. It ends even if its caller leaves.
    pub async fn swap(self: &Arc<Self>, path: PathBuf) -> Result<()> {
        let reservation = self.reserve(0)?;
        let mut source = self.source.clone().lock_owned().await;
        blocking(move || {
            let host = &reservation.host;
            let refuse = |problem: String| ApiError::field("path", format!("{problem}; the old weights still serve"));
            let new = host.loader.open(&path).map_err(refuse)?;
            check_alike(&source.checkpoint, &new).map_err(refuse)?;
            // A base model that was tuned on chats has gained one. It comes first, for the requests that queue meanwhile.
            if !new.end_tokens.iter().all(|token| source.checkpoint.end_tokens.contains(token)) {
                source.checkpoint.add_end_tokens(&new.end_tokens);
                let chatter = Chatter::new(&source.checkpoint).map_err(ApiError::internal)?;
                host.chatter.send_replace(Arc::new(chatter));
            }
            let (old, _alone) = (source.checkpoint.weights.clone(), host.weights.blocking_write());
            host.load(&source)?.swap_weights(&new.graph, new.weights.clone(), old).map_err(|error| match error {
                soliton_engine::Error::Model(problem) | soliton_engine::Error::Input(problem) => refuse(problem),
                other => host.failed(other),
            })?;
            tracing::info!("serving the weights of {}", path.display());
            host.metrics.swaps.inc();
            (source.checkpoint.graph, source.checkpoint.weights) = (new.graph, new.weights);
            source.swapped = Some(path);
            Ok(())
        })
        .await
    }

    /// It sets no timer while the engine is busy or unloaded.
    pub async fn unload_when_idle(self: Arc<Self>, idle: Duration) {
        let mut taken = self.taken.subscribe();
        loop {
            let unused = *taken.borrow_and_update() == 0 && self.is_loaded();
            tokio::select! {
                _ = taken.changed() => {}
                source = self.source_after(idle), if unused => {
                    // A request makes its reservation before it looks in the slot, so none can have missed this check.
                    let mut slot = self.slot();
                    if let Some(engine) = slot.take_if(|_| !taken.has_changed().unwrap_or(true)) {
                        self.metrics.observe(Some(&engine.latest_stats()), 0);
                        self.metrics.observe(None, 0);
                        tokio::task::spawn_blocking(move || {
                            drop((engine, source));
                            tracing::info!("idle: unloaded the model until the next request");
                        });
                    }
                }
            }
        }
    }

    async fn source_after(&self, time: Duration) -> tokio::sync::OwnedMutexGuard<Source> {
        tokio::time::sleep(time).await;
        self.source.clone().lock_owned().await
    }

    fn slot(&self) -> MutexGuard<'_, Option<Engine>> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn load(&self, source: &Source) -> Result<Engine> {
        if let Some(engine) = self.slot().clone() {
            return Ok(engine);
        }
        let engine = self.loader.start(&source.checkpoint).map_err(|problem| {
            tracing::error!("cannot load the model again: {problem}");
            ApiError::unavailable(format_args!("cannot load the model again: {problem}"))
        })?;
        tracing::info!("loaded the model again");
        self.context.store(engine.fit().context, Ordering::Relaxed);
        Ok(self.slot().insert(engine).clone())
    }
}

impl Reservation {
    /// Loads it if it was unloaded. Drop it before the reservation.
    pub async fn engine(&self) -> Result<Engine> {
        let loaded = self.host.slot().clone();
        if let Some(engine) = loaded {
            return Ok(engine);
        }
        // If the caller leaves, the load goes on, and the end of this reservation starts the idle timer.
        let (reservation, source) = (self.host.reserve(0)?, self.host.source.clone().lock_owned().await);
        blocking(move || reservation.host.load(&source)).await
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.host.taken.send_modify(|taken| *taken -= self.count);
    }
}

fn check_alike(old: &Checkpoint, new: &Checkpoint) -> Result<(), String> {
    const PROBE: &str = "It's the 1024th  test:\n\tnaïve 東京 → fn main() {}";
    if new.graph.without_mtp() != old.graph.without_mtp() {
        return Err("its shape or settings differ from the served model's".into());
    }
    let tokenizers = [old, new].map(|checkpoint| checkpoint.tokenizer().map_err(|error| error.to_string()));
    let [ours, theirs] = tokenizers;
    let (ours, theirs) = (ours?, theirs?);
    let mut tokens = (0..old.graph.vocab()).map(TokenId::from_index);
    let alike = tokens.all(|token| ours.token_bytes(token) == theirs.token_bytes(token))
        && ours.encode(PROBE, Placement::Start).ok() == theirs.encode(PROBE, Placement::Start).ok();
    if alike { Ok(()) } else { Err("its tokenizer differs from the served model's".into()) }
}
