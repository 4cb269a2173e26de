//! `soliton serve`.

use std::env;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use soliton::internal;
use soliton_engine::{Ahead, Engine};
use soliton_models::{Baseline, Checkpoint};
use soliton_server::{Config, Ending, Loader, Server};

use crate::flags::{self, ModelFlags, Switch};
use crate::{output, platform, trace};

const KEY_VARIABLE: &str = "SOLITON_API_KEY";
/// Holds a [`Resume`].
const RESUME_VARIABLE: &str = "SOLITON_RESUME";
/// A process that served for this long was not part of a loop of failures.
const STEADY: Duration = Duration::from_secs(60);
const MOST_RESTARTS: u32 = 5;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require this key for everything but /health and the chat page [default: $SOLITON_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The model's name in replies; requests may give any [default: MODEL]
    #[arg(long)]
    name: Option<String>,
    /// The most sequences that run together
    #[arg(long, value_name = "N", value_parser = flags::batch, default_value_t = soliton_plan::MAX_DECODE_ROWS)]
    max_batch: usize,
    /// The most sequences that wait; further requests get status 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u32,
    /// Let pages from this origin call the server, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    cors: Vec<String>,
    /// Another name that the Host header may have, such as a proxy's, or * for all; may be repeated
    #[arg(long, value_name = "NAME", value_parser = host)]
    allow_host: Vec<String>,
    /// Enable POST /v1/weights, for checkpoints below this folder
    #[arg(long, value_name = "DIR")]
    weights_dir: Option<PathBuf>,
    /// Free the device after this long without a request, such as 10m
    #[arg(long, value_name = "TIME", value_parser = flags::duration, conflicts_with = "trace")]
    idle_unload: Option<Duration>,
    /// Enable POST /drills/lose-device, to rehearse the restart
    #[arg(long)]
    drills: bool,
    #[command(flatten)]
    model: ModelFlags,
}

fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim_end_matches('/');
    let bare = text.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains('/'));
    let valid = text == "*" || (bare && text.bytes().all(|byte| byte.is_ascii_graphic()));
    valid.then(|| text.to_ascii_lowercase()).ok_or("expected an origin, such as http://localhost:3000, or *")
}

fn host(text: &str) -> Result<String, &'static str> {
    let name = soliton_server::host_name(text).filter(|name| name == "*" || !(name.is_empty() || name.contains('*')));
    name.ok_or("expected a name such as llm.example.com, with no scheme or path, or *")
}

impl Args {
    fn config(&self) -> Result<Config> {
        let api_key = self.api_key.clone().or_else(|| env::var(KEY_VARIABLE).ok()).map(|key| key.trim().to_owned());
        ensure!(api_key.as_deref() != Some(""), "the API key is empty; give one, or drop --api-key and {KEY_VARIABLE}");
        ensure!(
            self.weights_dir.is_none() || self.model.adapter.is_none(),
            "--adapter would be merged into every checkpoint that is swapped in; merge it with `soliton convert`, \
             or drop --weights-dir"
        );
        let folder = |path: &PathBuf| {
            let folder = path.canonicalize().ok().filter(|folder| folder.is_dir());
            folder.with_context(|| format!("{}: no such folder; --weights-dir needs one that exists", path.display()))
        };
        Ok(Config {
            name: self.name.clone().unwrap_or_else(|| self.model.model.display().to_string()),
            api_key,
            cors: self.cors.clone(),
            allowed_hosts: self.allow_host.clone(),
            max_sequences: self.max_batch + self.max_queue as usize,
            thinking: self.model.think.map(|think| think == Switch::On),
            weights_folder: self.weights_dir.as_ref().map(folder).transpose()?,
            idle_unload: self.idle_unload,
            drills: self.drills,
        })
    }
}

/// What a process that lost its device hands to the next.
struct Resume {
    /// In a row, each soon after the last.
    restarts: u32,
    port: u16,
    weights: Option<PathBuf>,
}

impl Resume {
    fn inherited() -> Option<Self> {
        let (restarts, port, weights) = serde_json::from_str(&env::var(RESUME_VARIABLE).ok()?).ok()?;
        Some(Self { restarts, port, weights })
    }

    /// `model`, with any weights that were swapped in. A run's first checkpoint may have been pruned since.
    fn open(&self, loader: &Flags, model: &Path) -> Result<Checkpoint, String> {
        let Some(path) = &self.weights else { return loader.open(model) };
        let first = loader.open(model);
        let latest = loader.open(path)?;
        match first {
            Ok(mut first) => {
                first.add_end_tokens(&latest.end_tokens);
                (first.graph, first.weights) = (latest.graph, latest.weights);
                Ok(first)
            }
            Err(error) => {
                tracing::warn!("the template and the defaults are now those of {}: {error}", path.display());
                Ok(latest)
            }
        }
    }

    /// Returns only if it fails.
    fn restart(&self) -> anyhow::Error {
        let weights = self.weights.as_deref().map(Path::to_string_lossy);
        let error = platform::exec_again(RESUME_VARIABLE, &json!([self.restarts, self.port, weights]).to_string());
        anyhow::Error::new(error).context("cannot restart the process; start it again")
    }
}

struct Flags {
    model: Mutex<ModelFlags>,
    baseline: Mutex<Option<Baseline>>,
    max_batch: usize,
}

impl Flags {
    fn model(&self) -> MutexGuard<'_, ModelFlags> {
        self.model.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Loader for Flags {
    fn open(&self, path: &Path) -> Result<Checkpoint, String> {
        let mut flags = self.model();
        flags.model = path.into();
        let mut baseline = self.baseline.lock().unwrap_or_else(PoisonError::into_inner);
        internal::open_swappable(&mut flags.builder(), &mut baseline).map_err(|error| error.to_string())
    }

    fn start(&self, checkpoint: &Checkpoint) -> Result<Engine, String> {
        let builder = internal::building_ahead(self.model().builder().max_batch(self.max_batch), Ahead::Everything);
        let engine = internal::start(builder, checkpoint).map_err(|error| error.to_string())?;
        engine.warm_up().map_err(|error| error.to_string())?;
        Ok(engine)
    }
}

/// A server, its context, and its engine if that is to be traced.
type Loaded = (Server, usize, Option<Engine>);

fn load_language_model(args: Args, resume: &Resume, config: Config) -> Result<Loaded> {
    let (path, is_traced) = (args.model.model.clone(), args.model.trace.is_some());
    let loader = Flags { model: args.model.into(), baseline: Mutex::default(), max_batch: args.max_batch };
    let checkpoint = resume.open(&loader, &path).map_err(anyhow::Error::msg)?;
    checkpoint.tokenizer()?;
    let engine = loader.start(&checkpoint).map_err(anyhow::Error::msg)?;
    let (context, traced) = (engine.fit().context, is_traced.then(|| engine.clone()));
    Ok((Server::new(checkpoint, engine, loader, config)?, context, traced))
}

fn load_encoder(args: &Args, config: Config) -> Result<Loaded> {
    let foreign = [
        (args.weights_dir.is_some(), "--weights-dir"),
        (args.idle_unload.is_some(), "--idle-unload"),
        (args.drills, "--drills"),
        (args.model.trace.is_some(), "--trace"),
        (args.model.think.is_some(), "--think"),
    ];
    if let Some((_, flag)) = foreign.iter().find(|(is_set, _)| *is_set) {
        bail!("{flag} is not supported for an encoder; leave it out");
    }
    let (checkpoint, batcher) = internal::start_encoder(args.model.builder())?;
    let context = checkpoint.context();
    Ok((Server::for_encoder(checkpoint, batcher, config)?, context, None))
}

pub fn main(args: Args, json: bool) -> Result<()> {
    let mut config = args.config()?;
    let resume = Resume::inherited().unwrap_or(Resume { restarts: 0, port: args.port, weights: None });
    // The port comes first, so that one in use does not waste a load. Clients wait in its backlog meanwhile.
    let host = args.host.trim_matches(['[', ']']);
    let listener = TcpListener::bind((host, resume.port))
        .with_context(|| format!("cannot listen on {host} port {}; choose another --host or --port", resume.port))?;
    let address = listener.local_addr()?;
    if address.ip().is_loopback() || !config.allowed_hosts.is_empty() {
        config.allowed_hosts.extend(soliton_server::host_name(host));
    }
    if resume.restarts > 0 {
        // Here the old process's context is gone, and a signal still ends the process at once.
        std::thread::sleep(Duration::from_millis(250) * (1 << resume.restarts.min(MOST_RESTARTS)));
    }

    let trace_path = args.model.trace.clone();
    // Weights are swapped only into a language model, whose first checkpoint may be gone by now.
    let (server, context, traced) = if resume.weights.is_none() && internal::is_encoder(&mut args.model.builder())? {
        load_encoder(&args, config.clone())?
    } else {
        load_language_model(args, &resume, config.clone())?
    };

    // Two threads carry any load that the engine can make, and leave the cores to it.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let started = Instant::now();
    let run = || {
        runtime.block_on(async {
            let stop = drain_signal()?;
            announce(&config, address, context, json && resume.restarts == 0)?;
            Ok(server.run(listener, stop).await?)
        })
    };
    let ending = match &traced {
        Some(engine) => trace::record(engine, trace_path.as_deref(), run),
        None => run(),
    };
    let Ending::Lost { reason, weights } = ending? else { return Ok(()) };
    let restarts = if started.elapsed() < STEADY { resume.restarts + 1 } else { 1 };
    if restarts > MOST_RESTARTS {
        bail!("{reason}; the device was lost {restarts} times in a row, so check it with `soliton doctor --self-test`");
    }
    tracing::warn!("restarting, since the device was lost: {reason}");
    Err(Resume { restarts, port: address.port(), weights: weights.or(resume.weights) }.restart())
}

/// Ends at the first SIGTERM or Ctrl-C. The second ends the process.
fn drain_signal() -> Result<impl Future<Output = ()>> {
    let mut signals = platform::Terminations::catch()?;
    Ok(async move {
        signals.next().await;
        tracing::info!("finishing the open requests; a second signal drops them");
        tokio::spawn(async move {
            signals.next().await;
            tracing::error!("stopped by a second signal, with requests open");
            std::process::exit(1);
        });
    })
}

fn announce(config: &Config, address: SocketAddr, context: usize, json: bool) -> Result<()> {
    if !address.ip().is_loopback() && config.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
    }
    let url = format!("http://{address}");
    tracing::info!("serving {} at {url} with a context of {context} tokens", config.name);
    if json {
        output::json(&json!({ "url": url, "name": config.name, "context": context }))?;
    }
    Ok(())
}
