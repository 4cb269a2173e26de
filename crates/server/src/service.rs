//! The server as a whole: its settings, what its requests share, and its life.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::HeaderValue;
use soliton_engine::{Batcher, Engine};
use soliton_graph::{Penalties, Sampling};
use soliton_models::{Checkpoint, EncoderCheckpoint, Summary};
use tokio::sync::{Semaphore, watch};

use crate::adapter::{Adapter, AdapterSource};
use crate::chat::Chatter;
use crate::encoding::Encoding;
use crate::error::ApiError;
use crate::host::{Host, Loader};
use crate::metrics::Metrics;
use crate::models::{Catalog, Models, Offer, Served, lock};
use crate::room::{Room, Tenant};
use crate::{limits, listen, reply, routes};

#[derive(Clone, Default)]
pub struct Config {
    /// Of a server's only model: its name, and its [`Offer::fingerprint`].
    pub name: String,
    pub fingerprint: String,
    /// Whether that model must stay loaded, whatever a request asks for.
    pub pinned: bool,
    pub api_key: Option<String>,
    /// Origins whose pages may call the server, or `*`.
    pub cors: Vec<String>,
    /// Further names that `Host` may have, as [`crate::host_name`] gives them, or `*`. With none, it is checked only on
    /// loopback.
    pub allowed_hosts: Vec<String>,
    /// The most sequences that run or wait, for each model.
    pub max_sequences: usize,
    /// Whether to think when a request does not say.
    pub thinking: Option<bool>,
    /// The canonical folder below which `/v1/weights` reads.
    pub weights_folder: Option<PathBuf>,
    /// The checkpoints that an earlier process swapped in, by their models' names.
    pub swapped: BTreeMap<String, PathBuf>,
    pub idle_unload: Option<Duration>,
    /// Adds `/drills/lose-device`.
    pub drills: bool,
}

/// Why [`Server::run`] returned.
#[derive(Debug)]
pub enum Ending {
    Drained,
    /// Only a new process can use the device again. `swapped` is for its [`Config`], and the `adapters`, if there
    /// have ever been any, for [`Server::add_adapters`].
    Lost {
        reason: String,
        swapped: BTreeMap<String, PathBuf>,
        adapters: Option<Vec<AdapterSource>>,
    },
}

/// What requests share, whatever the kind of model.
pub(crate) struct Front {
    pub config: Config,
    /// In Unix seconds.
    pub started: u64,
    pub metrics: Arc<Metrics>,
    pub room: Arc<Room>,
    /// See [`Config::swapped`].
    pub swapped: Mutex<BTreeMap<String, PathBuf>>,
    pub preparing: Arc<Semaphore>,
    /// A permit for each of [`limits::HELD_BYTES`].
    pub body_room: Arc<Semaphore>,
    pub draining: watch::Sender<bool>,
}

impl Front {
    fn new(config: Config, memory: Option<u64>) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        Arc::new(Self {
            room: Room::new(memory, config.idle_unload, metrics.clone()),
            swapped: config.swapped.clone().into(),
            config,
            started: reply::now(),
            metrics,
            preparing: Arc::new(Semaphore::new(limits::PREPARING)),
            body_room: Arc::new(Semaphore::new(limits::HELD_BYTES)),
            draining: watch::Sender::new(false),
        })
    }

    /// Names the weights that the model has now.
    pub fn fingerprint(&self, offer: &Offer) -> String {
        match &offer.base {
            Some(base) => format!("{}+{}", self.fingerprint(base), offer.fingerprint),
            None => lock(&self.swapped).get(&offer.name).map_or(offer.fingerprint.clone(), |path| self.shown(path)),
        }
    }

    /// As a client would give it.
    fn shown(&self, path: &Path) -> String {
        let below = self.config.weights_folder.as_ref().and_then(|root| path.strip_prefix(root).ok());
        below.filter(|below| below.file_name().is_some()).unwrap_or(path).display().to_string()
    }

    /// For a server's only model, which was opened from `path`.
    fn only_offer(&self, path: &str) -> Offer {
        let Config { name, fingerprint, .. } = self.config.clone();
        // The model has opened, so this fails only if its files have gone since.
        let summary = Summary::read(path.as_ref()).unwrap_or_default();
        Offer { name, fingerprint, path: path.into(), summary, modelfile: None, base: None }
    }
}

/// What a language model's requests share. Only the `host` changes in a swap.
#[derive(Clone)]
pub(crate) struct Service {
    front: Arc<Front>,
    pub offer: Offer,
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// The model's own, which `--context` or the memory may have cut.
    pub max_context: usize,
    pub vocab: usize,
    /// It is also its adapters'.
    pub host: Arc<Host>,
    pub adapter: Option<Arc<Adapter>>,
}

impl Deref for Service {
    type Target = Front;

    fn deref(&self) -> &Front {
        &self.front
    }
}

impl Service {
    /// Once loaded, it has at most that `context`, and takes at most those `bytes`.
    pub fn new(
        front: Arc<Front>,
        offer: Offer,
        checkpoint: Checkpoint,
        loader: Box<dyn Loader>,
        context: usize,
        bytes: u64,
    ) -> Result<Arc<Self>, String> {
        let chatter = Chatter::new(&checkpoint).map_err(|error| error.to_string())?;
        if let Some(reason) = chatter.without_template() {
            tracing::warn!("only /v1/completions will generate with {}: {reason}", offer.name);
        }
        let tenant = Tenant { name: offer.name.clone(), bytes, pinned: front.config.pinned };
        Ok(Arc::new(Self {
            front: front.clone(),
            offer,
            sampling: checkpoint.sampling,
            penalties: checkpoint.penalties,
            max_context: checkpoint.max_context,
            vocab: checkpoint.graph.vocab(),
            host: Arc::new(Host::new(front, tenant, checkpoint, chatter, loader, context)),
            adapter: None,
        }))
    }

    pub fn chatter(&self) -> Arc<Chatter> {
        self.adapter.as_ref().and_then(|adapter| adapter.chatter.clone()).unwrap_or_else(|| self.host.chatter())
    }

    /// This model with an adapter, which is read and not yet loaded.
    pub async fn adapted(&self, source: AdapterSource) -> Result<Arc<Self>, ApiError> {
        self.refuse_adapter()?;
        let (name, path, base) = (source.name.clone(), source.folder.clone(), Some(Box::new(self.offer.clone())));
        let offer = Offer { name, fingerprint: self.shown(&path), path, base, ..self.offer.clone() };
        let adapter = Some(Arc::new(self.host.read_adapter(source).await?));
        Ok(Arc::new(Self { offer, adapter, ..self.clone() }))
    }

    /// For what only a base can do.
    pub fn refuse_adapter(&self) -> Result<(), ApiError> {
        let Some(base) = &self.offer.base else { return Ok(()) };
        Err(ApiError::field("model", format_args!("{} is an adapter; name its base, {}", self.offer.name, base.name)))
    }

    /// Loads the base too.
    pub async fn load_adapter(&self) -> Result<(), ApiError> {
        let (reservation, Some(adapter)) = (self.host.reserve(0)?, &self.adapter) else { return Ok(()) };
        reservation.engine().await?;
        reservation.adapter(adapter).await.map(drop).map_err(|error| match error {
            soliton_engine::Error::Lost(_) | soliton_engine::Error::Device(_) => self.host.failed(error),
            unfit => ApiError::invalid(unfit),
        })
    }

    pub fn too_long(&self, tokens: usize, estimated: bool) -> ApiError {
        let remedy = match tokens < self.max_context {
            true => "shorten it, or start the server with a larger --context, if memory allows",
            false => "shorten it",
        };
        ApiError::context(
            format_args!("{}{tokens}", if estimated { "about " } else { "" }),
            self.host.context(),
            remedy,
        )
    }
}

pub struct Server {
    models: Arc<Models>,
}

impl Server {
    /// A server of one model. `engine` has the weights of `checkpoint`.
    pub fn new(checkpoint: Checkpoint, engine: Engine, loader: impl Loader, config: Config) -> io::Result<Self> {
        let (front, fit) = (Front::new(config, None), *engine.fit());
        let (offer, bytes) = (front.only_offer(&checkpoint.name), fit.footprint.weights + fit.scratch);
        let service = Service::new(front.clone(), offer, checkpoint, Box::new(loader), fit.context, bytes);
        let service = service.map_err(io::Error::other)?;
        service.host.adopt(engine);
        Ok(Self { models: Arc::new(Models::one(front, Served::Generating(service))) })
    }

    /// A server of one encoder, which is never unloaded. `batcher` has the weights of `checkpoint`.
    pub fn for_encoder(checkpoint: EncoderCheckpoint, batcher: Batcher, config: Config) -> Self {
        let front = Front::new(config, None);
        let offer = front.only_offer(&checkpoint.name);
        let bytes = offer.summary.bytes;
        let encoding = Encoding::new(front.clone(), offer, checkpoint, None, bytes);
        front.room.adopt(&encoding.tenant, Arc::new(batcher));
        Self { models: Arc::new(Models::one(front, Served::Encoding(encoding))) }
    }

    /// A server of the `given` models and the catalog's, which load on demand into `memory` bytes.
    pub fn for_several(given: Vec<Offer>, catalog: impl Catalog, memory: u64, config: Config) -> Self {
        Self { models: Arc::new(Models::several(Front::new(config, Some(memory)), given, Box::new(catalog))) }
    }

    /// From now on an unknown name is refused. They are loaded at once if the server has one model. Returns what was
    /// wrong with each that was not added.
    pub async fn add_adapters(&self, sources: Vec<AdapterSource>) -> Vec<String> {
        let mut problems = Vec::new();
        self.models.expect_adapters();
        for source in sources {
            let name = source.name.clone();
            let add = async {
                let service = self.models.read_adapter(source).await?;
                if self.models.only().is_some() {
                    service.load_adapter().await?;
                }
                self.models.add_adapter(service, false)
            };
            problems.extend(add.await.err().map(|error| format!("the adapter {name}: {}", error.message)));
        }
        problems
    }

    /// Those that a request can give as its `model`.
    pub fn names(&self) -> Vec<String> {
        self.models.list().into_iter().map(|(offer, _)| offer.name).collect()
    }

    /// Serves until `stop` and then finishes the open requests, or until the device is lost.
    pub async fn run(self, listener: TcpListener, stop: impl Future) -> io::Result<Ending> {
        listener.set_nonblocking(true)?;
        let (listener, models) = (tokio::net::TcpListener::from_std(listener)?, self.models);
        let origins = models.config.cors.iter().map(|origin| origin.parse().map_err(io::Error::other));
        let origins = origins.collect::<io::Result<Vec<HeaderValue>>>()?;
        let unloader = tokio::spawn(models.room.clone().unload_when_idle());
        let stop = async {
            tokio::select! {
                _ = stop => None,
                reason = models.room.lost() => Some(reason),
            }
        };
        let on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let router = routes::router(&models, origins, on_loopback);
        let (lost, drained) = listen::accept(listener, router, stop, models.draining.clone()).await;
        unloader.abort();
        let Some(reason) = lost else {
            drained.await;
            return Ok(Ending::Drained);
        };
        // A client that does not take its error in time just loses its connection.
        let _ = tokio::time::timeout(limits::FAREWELL_TIME, drained).await;
        let swapped = lock(&models.swapped).clone();
        // Freeing an engine would wait for a device that may never answer.
        std::mem::forget(models.clone());
        Ok(Ending::Lost { reason, swapped, adapters: models.adapter_sources() })
    }
}
