//! The server as a whole: its settings, what its requests share, and its life.

use std::io;
use std::net::TcpListener;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderValue;
use soliton_engine::{Batcher, Engine};
use soliton_graph::{Penalties, Sampling};
use soliton_models::{Checkpoint, EncoderCheckpoint};
use tokio::sync::{Semaphore, watch};

use crate::chat::Chatter;
use crate::encoding::Encoding;
use crate::error::ApiError;
use crate::host::{Host, Loader};
use crate::metrics::Metrics;
use crate::{limits, listen, reply, routes};

#[derive(Clone, Default)]
pub struct Config {
    /// The model's name in replies.
    pub name: String,
    pub api_key: Option<String>,
    /// Origins whose pages may call the server, or `*`.
    pub cors: Vec<String>,
    /// Further names that `Host` may have, as [`crate::host_name`] gives them, or `*`. With none, it is checked only on
    /// loopback.
    pub allowed_hosts: Vec<String>,
    /// The most sequences that run or wait.
    pub max_sequences: usize,
    /// Whether to think when a request does not say.
    pub thinking: Option<bool>,
    /// The canonical folder below which `/v1/weights` reads.
    pub weights_folder: Option<PathBuf>,
    pub idle_unload: Option<Duration>,
    /// Adds `/drills/lose-device`.
    pub drills: bool,
}

/// Why [`Server::run`] returned.
#[derive(Debug)]
pub enum Ending {
    Drained,
    /// Only a new process can use the device again. `weights` is the last checkpoint that was swapped in.
    Lost {
        reason: String,
        weights: Option<PathBuf>,
    },
}

/// What requests share, whatever the kind of model.
pub(crate) struct Front {
    pub config: Config,
    /// In Unix seconds.
    pub started: u64,
    pub metrics: Arc<Metrics>,
    pub preparing: Arc<Semaphore>,
    /// A permit for each of [`limits::HELD_BYTES`].
    pub body_room: Arc<Semaphore>,
    pub draining: watch::Sender<bool>,
}

impl Front {
    fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            config,
            started: reply::now(),
            metrics: Arc::new(Metrics::new()),
            preparing: Arc::new(Semaphore::new(limits::PREPARING)),
            body_room: Arc::new(Semaphore::new(limits::HELD_BYTES)),
            draining: watch::Sender::new(false),
        })
    }
}

/// What a language model's requests share. Only the `host` changes in a swap.
pub(crate) struct Service {
    front: Arc<Front>,
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// The model's own, which `--context` or the memory may have cut.
    pub max_context: usize,
    pub vocab: usize,
    pub host: Arc<Host>,
}

impl Deref for Service {
    type Target = Front;

    fn deref(&self) -> &Front {
        &self.front
    }
}

impl Service {
    pub fn chatter(&self) -> Arc<Chatter> {
        self.host.chatter()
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

#[derive(Clone)]
pub(crate) enum Served {
    Generating(Arc<Service>),
    Encoding(Arc<Encoding>),
}

pub struct Server {
    front: Arc<Front>,
    served: Served,
    origins: Vec<HeaderValue>,
}

fn origins(config: &Config) -> io::Result<Vec<HeaderValue>> {
    config.cors.iter().map(|origin| origin.parse().map_err(io::Error::other)).collect()
}

impl Server {
    /// `engine` has the weights of `checkpoint`.
    pub fn new(checkpoint: Checkpoint, engine: Engine, loader: impl Loader, config: Config) -> io::Result<Self> {
        let (origins, front) = (origins(&config)?, Front::new(config));
        let chatter = Chatter::new(&checkpoint).map_err(io::Error::other)?;
        if let Some(reason) = chatter.without_template() {
            tracing::warn!("only /v1/completions will generate: {reason}");
        }
        let (capacity, metrics) = (front.config.max_sequences, front.metrics.clone());
        let service = Service {
            front: front.clone(),
            sampling: checkpoint.sampling,
            penalties: checkpoint.penalties,
            max_context: checkpoint.max_context,
            vocab: engine.vocab(),
            host: Arc::new(Host::new(checkpoint, chatter, engine, Box::new(loader), capacity, metrics)),
        };
        Ok(Self { front, served: Served::Generating(Arc::new(service)), origins })
    }

    /// `batcher` has the weights of `checkpoint`. It is never unloaded, and its weights are never swapped.
    pub fn for_encoder(checkpoint: EncoderCheckpoint, batcher: Batcher, config: Config) -> io::Result<Self> {
        let (origins, front) = (origins(&config)?, Front::new(config));
        let served = Served::Encoding(Arc::new(Encoding::new(front.clone(), checkpoint, batcher)));
        Ok(Self { front, served, origins })
    }

    /// Serves until `stop` and then finishes the open requests, or until the device is lost.
    pub async fn run(self, listener: TcpListener, stop: impl Future) -> io::Result<Ending> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let Self { front, served, origins } = self;
        let unloader = match (&served, front.config.idle_unload) {
            (Served::Generating(service), Some(idle)) => {
                Some(tokio::spawn(service.host.clone().unload_when_idle(idle)))
            }
            _ => None,
        };
        let lost = async {
            match &served {
                Served::Generating(service) => service.host.lost().await,
                Served::Encoding(encoding) => encoding.lost().await,
            }
        };
        let stop = async {
            tokio::select! {
                _ = stop => None,
                reason = lost => Some(reason),
            }
        };
        let on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let router = routes::router(&front, served.clone(), origins, on_loopback);
        let (lost, drained) = listen::accept(listener, router, stop, front.draining.clone()).await;
        unloader.inspect(|task| task.abort());
        let Some(reason) = lost else {
            drained.await;
            return Ok(Ending::Drained);
        };
        // A client that does not take its error in time just loses its connection.
        let _ = tokio::time::timeout(limits::FAREWELL_TIME, drained).await;
        let weights = match &served {
            Served::Generating(service) => service.host.swapped().await,
            Served::Encoding(_) => None,
        };
        // Freeing the engine would wait for a device that may never answer.
        std::mem::forget(served.clone());
        Ok(Ending::Lost { reason, weights })
    }
}
