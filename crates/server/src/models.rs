//! The models that the server offers: which one a name means, and opening it when it is first asked for.
//!
//! A model that is *open* has its tokenizer and its mapped files, and nothing on the device. See [`crate::room`].

mod adapters;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use soliton_engine::Batcher;
use soliton_models::{Checkpoint, EncoderCheckpoint, Modelfile, Summary};

use crate::encoding::Encoding;
use crate::error::{ApiError, Result};
use crate::fields::brief;
use crate::host::{Loader, blocking};
use crate::limits;
use crate::room::Tenant;
use crate::service::{Front, Service};

/// A model that can be asked for.
#[derive(Clone, Debug)]
pub struct Offer {
    pub name: String,
    /// Tells its weights from any others that have had this name.
    pub fingerprint: String,
    pub path: PathBuf,
    pub summary: Summary,
    /// If it is one of several, and in Ollama's store.
    pub modelfile: Option<Modelfile>,
    /// If it is an adapter. The summary is then the base's.
    pub base: Option<Box<Offer>>,
}

/// Finds and opens models as the server was told to. Every method blocks, and errors are one line.
pub trait Catalog: Send + Sync + 'static {
    /// Those besides the ones that the server was given.
    fn list(&self) -> Vec<Offer>;

    /// One of those, by any of its names. The name is a client's, so it is never a path. Nothing is downloaded.
    fn find(&self, name: &str) -> Result<Option<Offer>, String>;

    /// Whether one that was found may still answer. Each request asks, so it is quick.
    fn is_current(&self, offer: &Offer) -> bool;

    /// Whether [`Self::download`] may be called for a name that was not found.
    fn may_download(&self, name: &str) -> bool;

    fn download(&self, name: &str) -> Result<Offer, String>;

    /// `swapped` is the checkpoint that has replaced its weights.
    fn open(&self, offer: &Offer, swapped: Option<&Path>) -> Result<Opened, String>;
}

pub type StartEncoder = Box<dyn Fn(&EncoderCheckpoint) -> Result<Batcher, String> + Send + Sync>;

/// A model that is ready to load. It then takes at most `bytes` of the device, and has at most that `context`.
pub enum Opened {
    Language { checkpoint: Box<Checkpoint>, loader: Box<dyn Loader>, context: usize, bytes: u64 },
    Encoder { checkpoint: Box<EncoderCheckpoint>, start: StartEncoder, bytes: u64 },
}

#[derive(Clone)]
pub(crate) enum Served {
    Generating(Arc<Service>),
    Encoding(Arc<Encoding>),
}

impl Served {
    pub fn offer(&self) -> &Offer {
        match self {
            Self::Generating(service) => &service.offer,
            Self::Encoding(encoding) => &encoding.offer,
        }
    }

    pub fn tenant(&self) -> &Arc<Tenant> {
        match self {
            Self::Generating(service) => &service.host.tenant,
            Self::Encoding(encoding) => &encoding.tenant,
        }
    }

    pub fn context(&self) -> usize {
        match self {
            Self::Generating(service) => service.host.context(),
            Self::Encoding(encoding) => encoding.checkpoint.context(),
        }
    }

    /// Whether anything but its entry has it.
    fn is_shared(&self) -> bool {
        match self {
            Self::Generating(service) => Arc::strong_count(service) > 1 || Arc::strong_count(&service.host) > 1,
            Self::Encoding(encoding) => Arc::strong_count(encoding) > 1,
        }
    }
}

struct Entry {
    offer: Offer,
    served: OnceLock<Served>,
    opening: Arc<tokio::sync::Mutex<()>>,
    asked: Mutex<Instant>,
}

impl Entry {
    fn new(offer: Offer) -> Arc<Self> {
        Arc::new(Self { offer, served: OnceLock::new(), opening: Arc::default(), asked: Instant::now().into() })
    }
}

pub(crate) struct Models {
    front: Arc<Front>,
    /// The first answers a request that names none.
    given: Vec<Arc<Entry>>,
    /// `None` if there is only one model.
    catalog: Option<Box<dyn Catalog>>,
    /// The catalog's, by each name that they were asked for by.
    found: Mutex<BTreeMap<String, Arc<Entry>>>,
    downloading: Arc<tokio::sync::Mutex<()>>,
    /// By their untagged names. `None` until the first comes.
    adapters: Mutex<Option<BTreeMap<String, Arc<Service>>>>,
}

impl Deref for Models {
    type Target = Front;

    fn deref(&self) -> &Front {
        &self.front
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Ollama's clients add its default tag.
pub fn untagged(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}

impl Models {
    pub fn one(front: Arc<Front>, served: Served) -> Self {
        let entry = Entry::new(served.offer().clone());
        entry.served.get_or_init(|| served);
        Self::new(front, vec![entry], None)
    }

    fn new(front: Arc<Front>, given: Vec<Arc<Entry>>, catalog: Option<Box<dyn Catalog>>) -> Self {
        let (found, downloading, adapters) = Default::default();
        Self { front, given, catalog, found, downloading, adapters }
    }

    /// Opens those that are given, so that a fault shows at once. Each request for such a model tries again.
    pub fn several(front: Arc<Front>, given: Vec<Offer>, catalog: Box<dyn Catalog>) -> Self {
        let this = Self::new(front, given.into_iter().map(Entry::new).collect(), Some(catalog));
        for error in this.given.iter().filter_map(|entry| this.open_entry(entry).err()) {
            tracing::warn!("{}", error.message);
        }
        this
    }

    pub fn only(&self) -> Option<&Served> {
        self.given.first().filter(|_| self.catalog.is_none())?.served.get()
    }

    /// The model of this name, if it is open. A server's only model takes any name until it has an adapter, whose
    /// requests must never go to the base, even once it is removed. It blocks.
    pub fn ready(&self, name: &str) -> Option<Served> {
        let served = match &*lock(&self.adapters) {
            Some(adapters) => adapters.get(untagged(name)).cloned().map(Served::Generating),
            None => self.only().cloned(),
        };
        served.or_else(|| self.entry(name)?.served.get().cloned())
    }

    pub async fn open(self: &Arc<Self>, name: String) -> Result<Served> {
        let (models, asked) = (self.clone(), name.clone());
        if let Some(served) = blocking(move || Ok(models.ready(&asked))).await? {
            return Ok(served);
        }
        let (models, asked) = (self.clone(), name.clone());
        let entry = match blocking(move || models.find(&asked, true)).await? {
            Some(entry) => entry,
            None => {
                let (models, turn) = (self.clone(), self.downloading.clone().lock_owned().await);
                blocking(move || models.download(&name).inspect(|_| drop(turn))).await?
            }
        };
        let (models, turn) = (self.clone(), entry.opening.clone().lock_owned().await);
        blocking(move || models.open_entry(&entry).inspect(|_| drop(turn))).await
    }

    /// Every model and adapter, with any that is open. It blocks.
    pub fn list(&self) -> Vec<(Offer, Option<Served>)> {
        let found = Vec::from_iter(self.found().values().cloned());
        found.iter().for_each(|entry| _ = self.keep_if_current(entry));
        let mut models = self.opened();
        let adapters = lock(&self.adapters).clone().unwrap_or_default().into_values();
        models.extend(adapters.map(|service| (service.offer.clone(), Some(Served::Generating(service)))));
        for offer in self.catalog.iter().flat_map(|catalog| catalog.list()) {
            if !models.iter().any(|(other, _)| other.name == offer.name) {
                models.push((offer, None));
            }
        }
        models[self.given.len()..].sort_by(|a, b| a.0.name.cmp(&b.0.name));
        models
    }

    /// Those that were given, and the others that are open.
    pub fn opened(&self) -> Vec<(Offer, Option<Served>)> {
        let found = self.found();
        let found = found.iter().filter(|(name, entry)| **name == entry.offer.name && entry.served.get().is_some());
        let entries = self.given.iter().chain(found.map(|(_, entry)| entry));
        entries.map(|entry| (entry.offer.clone(), entry.served.get().cloned())).collect()
    }

    /// One of [`Self::list`], by any of its names. It blocks, and opens nothing.
    pub fn describe(&self, name: &str) -> Result<(Offer, Option<Served>)> {
        if let Some(served) = self.ready(name) {
            return Ok((served.offer().clone(), Some(served)));
        }
        let entry = self.find(name, false)?.ok_or_else(|| self.unknown(name, None))?;
        Ok((entry.offer.clone(), entry.served.get().cloned()))
    }

    /// Closes those that nobody has used for a while, which frees their files and lets a newer revision in.
    fn found(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Entry>>> {
        let is_in_use = |served: &Served| served.is_shared() || self.room.resident(served.tenant()).is_some();
        let mut found = lock(&self.found);
        found.retain(|_, entry| {
            lock(&entry.asked).elapsed() < limits::OPEN_TIME
                || entry.opening.try_lock().is_err()
                || entry.served.get().is_some_and(is_in_use)
        });
        found
    }

    fn entry(&self, name: &str) -> Option<Arc<Entry>> {
        let given = self.given.iter().find(|entry| name.is_empty() || untagged(&entry.offer.name) == untagged(name));
        let found = || self.found().get(name).cloned();
        let entry = given.cloned().or_else(|| found().filter(|entry| self.keep_if_current(entry)))?;
        *lock(&entry.asked) = Instant::now();
        Some(entry)
    }

    fn keep_if_current(&self, entry: &Arc<Entry>) -> bool {
        let is_current = self.catalog.as_ref().is_some_and(|catalog| catalog.is_current(&entry.offer));
        if !is_current {
            self.forget(&mut self.found(), entry);
        }
        is_current
    }

    /// Its requests finish, and its adapters keep it.
    fn forget(&self, found: &mut BTreeMap<String, Arc<Entry>>, entry: &Arc<Entry>) {
        found.retain(|_, other| !Arc::ptr_eq(other, entry));
        entry.served.get().inspect(|served| self.room.dismiss(served.tenant()));
    }

    /// `None` if it is to be downloaded. It blocks.
    fn find(&self, name: &str, downloads: bool) -> Result<Option<Arc<Entry>>> {
        if let Some(entry) = self.entry(name) {
            return Ok(Some(entry));
        }
        let Some(catalog) = &self.catalog else { return Err(self.unknown(name, None)) };
        match catalog.find(name).map_err(|problem| self.unknown(name, Some(problem)))? {
            Some(offer) => Ok(Some(self.remember(name, offer))),
            None if downloads && catalog.may_download(name) => Ok(None),
            None => Err(self.unknown(name, None)),
        }
    }

    fn download(&self, name: &str) -> Result<Arc<Entry>> {
        let catalog = self.catalog.as_ref().ok_or_else(|| self.unknown(name, None))?;
        Ok(self.remember(name, catalog.download(name).map_err(|problem| self.unknown(name, Some(problem)))?))
    }

    fn remember(&self, name: &str, offer: Offer) -> Arc<Entry> {
        let mut found = self.found();
        // A request for a new revision must not get the one that had the name before.
        let is_other = |old: &&Arc<Entry>| old.offer.path != offer.path || old.offer.modelfile != offer.modelfile;
        if let Some(old) = found.get(&offer.name).filter(is_other).cloned() {
            self.forget(&mut found, &old);
        }
        let entry = found.entry(offer.name.clone()).or_insert_with(|| Entry::new(offer)).clone();
        if found.len() < limits::NAMES {
            found.insert(name.into(), entry.clone());
        }
        entry
    }

    fn open_entry(&self, entry: &Entry) -> Result<Served> {
        if let Some(served) = entry.served.get() {
            return Ok(served.clone());
        }
        let (front, offer) = (self.front.clone(), entry.offer.clone());
        let catalog = self.catalog.as_ref().expect("a server of one model has opened it");
        let failed = |problem| ApiError::unavailable(format_args!("cannot load {}: {problem}", entry.offer.name));
        let swapped = lock(&front.swapped).get(&offer.name).cloned();
        let served = match catalog.open(&offer, swapped.as_deref()).map_err(failed)? {
            Opened::Language { checkpoint, loader, context, bytes } => {
                Served::Generating(Service::new(front, offer, *checkpoint, loader, context, bytes).map_err(failed)?)
            }
            Opened::Encoder { checkpoint, start, bytes } => {
                Served::Encoding(Encoding::new(front, offer, *checkpoint, Some(start), bytes))
            }
        };
        *lock(&entry.asked) = Instant::now();
        Ok(entry.served.get_or_init(|| served).clone())
    }

    /// It blocks.
    fn unknown(&self, name: &str, problem: Option<String>) -> ApiError {
        let problem = problem.unwrap_or_else(|| match name {
            "" => "the request names no model".into(),
            name => format!("model {:?} not found", brief(name)),
        });
        let names = Vec::from_iter(self.list().into_iter().map(|(offer, _)| offer.name));
        let offered = if names.is_empty() { "none, so `soliton pull` one".into() } else { names.join(", ") };
        ApiError::new(StatusCode::NOT_FOUND, "model_not_found", format_args!("{problem}; this server has {offered}"))
    }

    /// For a route that needs another kind of model. To a server of one model, there is no such route.
    fn wrong_kind(&self, advice: String) -> ApiError {
        match self.only() {
            Some(_) => ApiError::new(StatusCode::NOT_FOUND, "not_found", format!("there is no such route: {advice}")),
            None => ApiError::field("model", advice),
        }
    }

    pub fn generating(&self, served: Served) -> Result<Arc<Service>> {
        match served {
            Served::Generating(service) => Ok(service),
            Served::Encoding(encoding) => Err(self.wrong_kind(encoding.advice())),
        }
    }

    pub fn encoding(&self, served: Served) -> Result<Arc<Encoding>> {
        match served {
            Served::Encoding(encoding) => Ok(encoding),
            Served::Generating(service) => Err(self.wrong_kind(format!(
                "{} writes text; serve an encoder too, with --model, after `soliton pull` if this is one",
                service.offer.name
            ))),
        }
    }
}
