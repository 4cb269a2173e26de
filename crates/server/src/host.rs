//! A language model's life: who may use it, loading it, and new weights.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use soliton_engine::{Engine, Stats};
use soliton_graph::TokenId;
use soliton_models::{Checkpoint, Placement};
use tokio::sync::{RwLock, RwLockReadGuard, watch};

use crate::adapter::{Adapter, AdapterSource, OnDevice};
use crate::chat::Chatter;
use crate::error::{ApiError, Result};
use crate::models::lock;
use crate::places::{Places, Taken};
use crate::room::{Lease, Running, Tenant};
use crate::service::Front;

/// Loads models as the server was told to. Both methods block, and their errors are one line.
pub trait Loader: Send + Sync + 'static {
    /// `path` exists.
    fn open(&self, path: &Path) -> Result<Checkpoint, String>;

    /// Opens the device too, so that dropping the engine leaves nothing on it.
    fn start(&self, checkpoint: &Checkpoint) -> Result<Engine, String>;
}

pub struct Host {
    front: Arc<Front>,
    pub tenant: Arc<Tenant>,
    loader: Box<dyn Loader>,
    /// Held for the whole of a load or a swap.
    checkpoint: Arc<tokio::sync::Mutex<Checkpoint>>,
    /// Written for the whole of a swap, and taken after `checkpoint`. It is fair, so a waiting swap holds back new
    /// readers.
    weights: RwLock<()>,
    /// Replaced when a swap brings further end tokens.
    chatter: watch::Sender<Arc<Chatter>>,
    /// That of the last engine, or a bound on the first one's. It guards no other data, so its ordering is relaxed.
    context: AtomicUsize,
    places: Places,
    adapters: Arc<OnDevice>,
}

/// What a language model has on the device.
pub struct Loaded {
    engine: Engine,
    adapters: Arc<OnDevice>,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.adapters.clear();
    }
}

impl Running for Loaded {
    fn stats(&self) -> Stats {
        self.engine.latest_stats()
    }

    fn lost(&self) -> Option<soliton_engine::Error> {
        self.engine.lost()
    }

    fn device(&self) -> &str {
        self.engine.device()
    }
}

/// Room for some sequences. Once it has given the engine, it keeps that loaded.
pub struct Reservation {
    host: Arc<Host>,
    /// How long the model is then to stay.
    pub stay: Option<Duration>,
    lease: OnceLock<Arc<Lease>>,
    _places: Taken,
}

/// Runs work that would hold up an async thread. A panic fails its own request alone.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| ApiError::internal(format!("a fault in Soliton: {error}")))?
}

impl Host {
    pub fn new(
        front: Arc<Front>,
        tenant: Tenant,
        checkpoint: Checkpoint,
        chatter: Chatter,
        loader: Box<dyn Loader>,
        context: usize,
    ) -> Self {
        Self {
            places: Places::new(&front, "sequences"),
            front,
            tenant: Arc::new(tenant),
            loader,
            checkpoint: Arc::new(checkpoint.into()),
            weights: RwLock::new(()),
            chatter: watch::Sender::new(Arc::new(chatter)),
            context: context.into(),
            adapters: Arc::default(),
        }
    }

    /// For an engine that was started before the server.
    pub fn adopt(&self, engine: Engine) {
        self.front.room.adopt(&self.tenant, Arc::new(Loaded { engine, adapters: self.adapters.clone() }));
    }

    pub fn chatter(&self) -> Arc<Chatter> {
        self.chatter.borrow().clone()
    }

    pub fn context(&self) -> usize {
        self.context.load(Ordering::Relaxed)
    }

    pub fn reserve(self: &Arc<Self>, count: usize) -> Result<Reservation> {
        let capacity = self.front.config.max_sequences;
        if count > capacity {
            return Err(ApiError::field(
                "n",
                format_args!(
                    "{count} choices are more than the {capacity} sequences that may run or wait; ask for fewer"
                ),
            ));
        }
        Ok(Reservation { host: self.clone(), stay: None, lease: OnceLock::new(), _places: self.places.take(count)? })
    }

    /// Turns an engine's error into a request's, and notes a lost device.
    pub fn failed(&self, error: soliton_engine::Error) -> ApiError {
        self.front.room.failed(error)
    }

    /// Waits for any swap, and puts off the next until this is dropped. Get the engine first.
    pub async fn keep_weights(&self) -> RwLockReadGuard<'_, ()> {
        self.weights.read().await
    }

    /// Serves the checkpoint at `path` once the running requests have finished. Once begun, it ends even if its caller
    /// leaves.
    pub async fn swap(self: &Arc<Self>, path: PathBuf) -> Result<()> {
        let reservation = self.reserve(0)?;
        reservation.engine().await?;
        let mut served = self.checkpoint.clone().lock_owned().await;
        blocking(move || {
            let (host, engine) = (&reservation.host, &reservation.loaded().engine);
            let refuse = |problem: String| ApiError::field("path", format!("{problem}; the old weights still serve"));
            let new = host.loader.open(&path).map_err(refuse)?;
            check_alike(&served, &new).map_err(refuse)?;
            // A base model that was tuned on chats has gained one. It comes first, for the requests that queue meanwhile.
            if !new.end_tokens.iter().all(|token| served.end_tokens.contains(token)) {
                served.add_end_tokens(&new.end_tokens);
                let chatter = Chatter::new(&served).map_err(ApiError::internal)?;
                host.chatter.send_replace(Arc::new(chatter));
            }
            let (old, _alone) = (served.weights.clone(), host.weights.blocking_write());
            engine.swap_weights(&new.graph, new.weights.clone(), old).map_err(|error| match error {
                soliton_engine::Error::Model(problem) | soliton_engine::Error::Input(problem) => refuse(problem),
                other => host.failed(other),
            })?;
            tracing::info!("serving the weights of {}", path.display());
            host.front.metrics.swaps.inc();
            (served.graph, served.weights) = (new.graph, new.weights);
            lock(&host.front.swapped).insert(host.tenant.name.clone(), path);
            Ok(())
        })
        .await
    }

    pub async fn read_adapter(&self, source: AdapterSource) -> Result<Adapter> {
        let (base, on_device) = (self.checkpoint.lock().await.clone(), self.adapters.clone());
        blocking(move || Adapter::read(&source, base, on_device).map_err(ApiError::invalid)).await
    }

    fn load(&self) -> Result<Arc<dyn Running>, String> {
        let engine = self.loader.start(&self.checkpoint.blocking_lock())?;
        self.context.store(engine.fit().context, Ordering::Relaxed);
        Ok(Arc::new(Loaded { engine, adapters: self.adapters.clone() }))
    }
}

impl Reservation {
    /// Waits for its turn, and loads the model if need be. Drop the engine before the reservation.
    pub async fn engine(&self) -> Result<Engine> {
        if self.lease.get().is_none() {
            let host = self.host.clone();
            let lease = self.host.front.room.lease(&self.host.tenant, self.stay, move || host.load()).await?;
            self.lease.get_or_init(|| Arc::new(lease));
        }
        Ok(self.loaded().engine.clone())
    }

    /// Loads it if this engine has not got it. Drop it before the reservation.
    pub async fn adapter(&self, adapter: &Arc<Adapter>) -> Result<soliton_engine::Adapter, soliton_engine::Error> {
        if let Some(handle) = adapter.handle() {
            return Ok(handle);
        }
        // If the caller leaves, the load goes on under its lease.
        let (adapter, lease) = (adapter.clone(), self.lease().clone());
        let loaded = blocking(move || Ok(adapter.load(&lease.get::<Loaded>().engine))).await;
        loaded.map_err(|error| soliton_engine::Error::Model(error.message))?
    }

    fn lease(&self) -> &Arc<Lease> {
        self.lease.get().expect("the engine was asked for first")
    }

    fn loaded(&self) -> &Loaded {
        self.lease().get()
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
