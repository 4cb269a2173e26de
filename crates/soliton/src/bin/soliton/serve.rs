//! `soliton serve`.

mod adapters;
mod loader;
mod offers;
mod several;

use std::collections::{BTreeMap, HashSet};
use std::env;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use soliton::internal;
use soliton::sharing::Memory;
use soliton_engine::Engine;
use soliton_models::{AdapterSummary, EncoderCheckpoint};
use soliton_server::{AdapterSource, Config, Ending, Loader, Offer, Server, untagged};

use self::adapters::Adapters;
use self::loader::Flags;
use self::offers::{Local, Named};
use self::several::Several;
use crate::flags::{self, LoadFlags, Switch};
use crate::{output, platform, trace};

pub const HOST: &str = "127.0.0.1";
pub const PORT: u16 = 8000;
const KEY_VARIABLE: &str = "SOLITON_API_KEY";
/// Holds a [`Resume`].
const RESUME_VARIABLE: &str = "SOLITON_RESUME";
/// A process that served for this long was not part of a loop of failures.
const STEADY: Duration = Duration::from_secs(60);
const MOST_RESTARTS: u32 = 5;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id (org/name[@REVISION][:QUANT]), a folder, a GGUF file or a name in Ollama [default: all that are cached]
    model: Option<PathBuf>,
    /// Another model, to load when a request names it; may be repeated
    #[arg(long = "model", value_name = "[NAME=]MODEL", value_parser = Named::parse)]
    models: Vec<Named>,
    /// With no model given, let a request download the one that it names
    #[arg(long, conflicts_with_all = ["model", "models"])]
    allow_download: bool,
    /// On the CPU, the most memory that several models share, such as 24GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = flags::size, conflicts_with = "gpu_memory")]
    cpu_memory: Option<u64>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = HOST)]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = PORT)]
    port: u16,
    /// Require this key for everything but /health and the chat page [default: $SOLITON_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The name of MODEL [default: MODEL]
    #[arg(long, requires = "model")]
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
    /// Let clients swap in checkpoints, and add adapters, from below this folder
    #[arg(long, value_name = "DIR")]
    weights_dir: Option<PathBuf>,
    /// Unload a model after this long without a request, such as 10m
    #[arg(long, value_name = "TIME", value_parser = flags::duration, conflicts_with = "trace")]
    idle_unload: Option<Duration>,
    /// Enable POST /drills/lose-device, to rehearse the restart
    #[arg(long)]
    drills: bool,
    /// A PEFT LoRA adapter for requests that name it; may be repeated. With no NAME, it is merged while loading
    #[arg(long, value_name = "[NAME=]DIR", value_parser = Named::parse, help_heading = "Model")]
    adapter: Vec<Named>,
    /// What each model keeps for named adapters [default: enough for those given]
    #[arg(long, value_name = "SIZE", value_parser = flags::size, help_heading = "Model")]
    adapter_memory: Option<u64>,
    #[command(flatten)]
    load: LoadFlags,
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

pub fn api_key(flag: Option<&str>) -> Result<Option<String>> {
    let key = flag.map(String::from).or_else(|| env::var(KEY_VARIABLE).ok()).map(|key| key.trim().to_owned());
    ensure!(key.as_deref() != Some(""), "the API key is empty; give one, or drop --api-key and {KEY_VARIABLE}");
    Ok(key)
}

impl Args {
    fn given(&self) -> Result<Vec<Named>> {
        let first = self.model.clone().map(|path| Named { name: self.name.clone(), path });
        let (given, mut names) = (Vec::from_iter(first.into_iter().chain(self.models.clone())), HashSet::new());
        match given.iter().map(Named::name).find(|name| !names.insert(untagged(name).to_owned())) {
            Some(name) => bail!("two models are named {name}; give each its own name, as --model NAME=MODEL"),
            None => Ok(given),
        }
    }

    fn merged(&self) -> Result<Option<PathBuf>> {
        match &self.adapter[..] {
            [Named { name: None, path }] => Ok(Some(path.clone())),
            all if all.iter().all(|adapter| adapter.name.is_some()) => Ok(None),
            _ => bail!("an --adapter with no name is merged, so it must be the only one; give each as NAME=DIR"),
        }
    }

    /// A server of one model that starts with none keeps no memory for them, so that it loses nothing.
    fn adapters(&self, is_alone: bool, base_of: impl Fn(&AdapterSummary) -> Option<String>) -> Result<Adapters> {
        let named = if self.merged()?.is_some() { &[] } else { &self.adapter[..] };
        let may_grow = self.weights_dir.is_some() && !(is_alone && named.is_empty());
        Adapters::new(named, base_of, self.adapter_memory, if may_grow { adapters::SPARE_BYTES } else { 0 })
    }

    fn config(&self) -> Result<Config> {
        let api_key = api_key(self.api_key.as_deref())?;
        ensure!(
            self.weights_dir.is_none() || self.merged()?.is_none(),
            "--adapter would be merged into every checkpoint that is swapped in; merge it with `soliton convert`, \
             or drop --weights-dir"
        );
        let folder = |path: &PathBuf| {
            let folder = path.canonicalize().ok().filter(|folder| folder.is_dir());
            folder.with_context(|| format!("{}: no such folder; --weights-dir needs one that exists", path.display()))
        };
        Ok(Config {
            api_key,
            cors: self.cors.clone(),
            allowed_hosts: self.allow_host.clone(),
            max_sequences: self.max_batch + self.max_queue as usize,
            thinking: self.load.think.map(|think| think == Switch::On),
            weights_folder: self.weights_dir.as_ref().map(folder).transpose()?,
            idle_unload: self.idle_unload,
            drills: self.drills,
            pinned: self.load.trace.is_some(),
            ..Config::default()
        })
    }
}

/// What a process that lost its device hands to the next.
struct Resume {
    /// In a row, each soon after the last.
    restarts: u32,
    port: u16,
    swapped: BTreeMap<String, PathBuf>,
    /// They replace the command line's.
    adapters: Option<Vec<AdapterSource>>,
}

impl Resume {
    fn inherited() -> Option<Self> {
        let (restarts, port, swapped, adapters): (_, _, _, Option<Vec<_>>) =
            serde_json::from_str(&env::var(RESUME_VARIABLE).ok()?).ok()?;
        let source = |(name, base, folder)| AdapterSource { name, base, folder };
        Some(Self { restarts, port, swapped, adapters: adapters.map(|all| all.into_iter().map(source).collect()) })
    }

    /// Returns only if it fails.
    fn restart(&self) -> anyhow::Error {
        let swapped = Value::from_iter(self.swapped.iter().map(|(name, path)| (name, path.to_string_lossy())));
        let source = |source: &AdapterSource| json!([source.name, source.base, source.folder.to_string_lossy()]);
        let adapters = self.adapters.as_ref().map(|all| Value::from_iter(all.iter().map(source)));
        let error =
            platform::exec_again(RESUME_VARIABLE, &json!([self.restarts, self.port, swapped, adapters]).to_string());
        anyhow::Error::new(error).context("cannot restart the process; start it again")
    }
}

struct Ready {
    server: Server,
    /// That of a server's only model.
    context: Option<usize>,
    /// Its engine, if that is to be traced.
    traced: Option<Engine>,
    /// Those of the command line, which are yet to be added.
    adapters: Vec<AdapterSource>,
}

fn load_one(args: &Args, model: &Named, mut config: Config) -> Result<Ready> {
    ensure!(args.cpu_memory.is_none(), "--cpu-memory is what several models share; for one, lower --context");
    config.name = model.name();
    let swapped = config.swapped.get(&config.name).cloned();
    let path = model.locate(swapped.is_some())?;
    config.fingerprint = offers::fingerprint(&model.path, &path);
    let adapters = args.adapters(true, |_| Some(config.name.clone()))?;
    let mut loader = Flags::new(args.load.clone(), args.merged()?, args.max_batch);
    loader.adapter_memory = adapters.memory(&config.name);
    // Weights are swapped only into a language model.
    if swapped.is_none() && EncoderCheckpoint::is_one(&path, &mut |_| ())? {
        return load_encoder(args, loader.builder(&path), config);
    }
    let mut checkpoint = loader.open_latest(&path, swapped.as_deref()).map_err(anyhow::Error::msg)?;
    checkpoint.follow(soliton_models::modelfile_of(&model.path)?.unwrap_or_default());
    checkpoint.tokenizer()?;
    let engine = loader.start(&checkpoint).map_err(anyhow::Error::msg)?;
    let (context, traced) = (Some(engine.fit().context), args.load.trace.is_some().then(|| engine.clone()));
    Ok(Ready { server: Server::new(checkpoint, engine, loader, config)?, context, traced, adapters: adapters.sources })
}

fn load_encoder(args: &Args, builder: soliton::ModelBuilder, config: Config) -> Result<Ready> {
    let foreign = [
        (args.weights_dir.is_some(), "--weights-dir"),
        (args.idle_unload.is_some(), "--idle-unload"),
        (!args.adapter.is_empty(), "--adapter"),
        (args.adapter_memory.is_some(), "--adapter-memory"),
        (args.drills, "--drills"),
        (args.load.trace.is_some(), "--trace"),
        (args.load.think.is_some(), "--think"),
    ];
    if let Some((_, flag)) = foreign.iter().find(|(is_set, _)| *is_set) {
        bail!("{flag} is not supported for an encoder; leave it out");
    }
    let (checkpoint, batcher) = internal::start_encoder(builder)?;
    let context = Some(checkpoint.context());
    Ok(Ready { server: Server::for_encoder(checkpoint, batcher, config), context, traced: None, adapters: Vec::new() })
}

/// With none `given`, those of this machine.
fn offer_several(args: &Args, given: &[Named], config: Config) -> Result<Ready> {
    if let Some(flag) = args.load.particular().or(args.merged()?.map(|_| "--adapter DIR")) {
        bail!("{flag} is for a server of one model; give one MODEL, or leave it out");
    }
    let mut memory = Memory::measure(&args.load.builder(Path::new("")))?;
    if let Some(cap) = args.cpu_memory {
        ensure!(!memory.is_gpu, "--cpu-memory is for the CPU; give --gpu-memory, or --device cpu");
        memory.bytes = memory.bytes.min(cap);
    }
    let offers: Vec<_> =
        given.iter().map(|model| model.offer(config.swapped.contains_key(&model.name()))).collect::<Result<_>>()?;
    let local = given.is_empty().then(Local::default);
    let adapters = args.adapters(false, |adapter| match &local {
        Some(local) => Some(local.find(adapter.base.as_deref()?).ok()??.name),
        None => {
            let bases = || offers.iter().filter(|offer| offer.summary.task.is_none());
            let is_its =
                |offer: &&Offer| [&offer.name, &offer.fingerprint].iter().any(|name| adapter.was_trained_on(name));
            Some(bases().find(is_its).or(bases().next())?.name.clone())
        }
    })?;
    tracing::info!(
        "models share {} of the {}'s memory",
        output::size(memory.bytes),
        if memory.is_gpu { "GPU" } else { "host" }
    );
    let catalog = Several {
        flags: args.load.clone(),
        max_batch: args.max_batch,
        memory,
        is_capped: args.cpu_memory.is_some(),
        local,
        adapters: adapters.clone(),
        downloads: args.allow_download,
    };
    Ok(Ready {
        server: Server::for_several(offers, catalog, memory.bytes, config),
        context: None,
        traced: None,
        adapters: adapters.sources,
    })
}

pub fn main(mut args: Args, json: bool) -> Result<()> {
    let (mut config, given) = (args.config()?, args.given()?);
    let resume = Resume::inherited().unwrap_or(Resume {
        restarts: 0,
        port: args.port,
        swapped: BTreeMap::new(),
        adapters: None,
    });
    config.swapped = resume.swapped;
    // One whose folder has gone since is dropped below, with a warning.
    args.adapter.retain(|adapter| resume.adapters.is_none() || adapter.path.exists());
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

    let is_open = config.api_key.is_none();
    let Ready { server, context, traced, adapters } = match &given[..] {
        [model] => load_one(&args, model, config)?,
        given => offer_several(&args, given, config)?,
    };

    // Two threads carry any load that the engine can make, and leave the cores to it.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    if let Some(adapters) = resume.adapters {
        runtime.block_on(server.add_adapters(adapters)).iter().for_each(|problem| tracing::warn!("dropping {problem}"));
    } else if !adapters.is_empty()
        && let Some(problem) = runtime.block_on(server.add_adapters(adapters)).into_iter().next()
    {
        bail!(problem);
    }
    let started = Instant::now();
    let run = || {
        runtime.block_on(async {
            let stop = drain_signal()?;
            announce(&server.names(), is_open, address, context, json && resume.restarts == 0)?;
            Ok(server.run(listener, stop).await?)
        })
    };
    let ending = match &traced {
        Some(engine) => trace::record(engine, args.load.trace.as_deref(), run),
        None => run(),
    };
    let Ending::Lost { reason, swapped, adapters } = ending? else { return Ok(()) };
    let restarts = if started.elapsed() < STEADY { resume.restarts + 1 } else { 1 };
    if restarts > MOST_RESTARTS {
        bail!("{reason}; the device was lost {restarts} times in a row, so check it with `soliton doctor --self-test`");
    }
    tracing::warn!("restarting, since the device was lost: {reason}");
    Err(Resume { restarts, port: address.port(), swapped, adapters }.restart())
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

fn announce(names: &[String], is_open: bool, address: SocketAddr, context: Option<usize>, json: bool) -> Result<()> {
    if !address.ip().is_loopback() && is_open {
        tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
    }
    let (url, list) = (format!("http://{address}"), names.join(", "));
    match context {
        Some(context) => tracing::info!("serving {list} at {url} with a context of {context} tokens"),
        None if names.is_empty() => tracing::info!("serving at {url} with no model yet; get one with `soliton pull`"),
        None => tracing::info!("serving at {url} on demand: {list}"),
    }
    if json {
        output::json(&json!({ "url": url, "name": names.first(), "context": context, "models": names }))?;
    }
    Ok(())
}
