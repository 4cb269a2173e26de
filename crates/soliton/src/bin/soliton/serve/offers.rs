//! The models that a server can offer: those of its command line, or those of the hub's cache and Ollama's store.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use soliton::internal;
#[cfg(feature = "hub")]
use soliton_models::hub::{self, Hub};
use soliton_models::{Summary, ollama};
use soliton_server::{Offer, untagged};

use crate::log::DownloadBar;

/// `[NAME=]PATH`.
#[derive(Clone)]
pub struct Named {
    pub name: Option<String>,
    pub path: PathBuf,
}

impl Named {
    /// A path that exists is taken whole, since runs have names like `lr=1e-4`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.split_once('=').filter(|_| !Path::new(text).exists()) {
            Some(("", _) | (_, "")) => Err("expected something on both sides of the ="),
            Some((name, path)) => Ok(Self { name: Some(name.into()), path: path.into() }),
            None => Ok(Self { name: None, path: text.into() }),
        }
    }

    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.path.display().to_string())
    }

    /// Downloads the model if need be. The first checkpoint may be gone by a restart, if another `was_swapped` in.
    pub fn locate(&self, was_swapped: bool) -> Result<PathBuf> {
        let mut bar = DownloadBar::default();
        let path = soliton_models::locate(&self.path, &mut |progress| bar.show(internal::progress(&progress)));
        Ok(path.or_else(|error| if was_swapped { Ok(self.path.clone()) } else { Err(error) })?)
    }

    /// One that cannot be read says why when it is opened.
    pub fn offer(&self, was_swapped: bool) -> Result<Offer> {
        let path = self.locate(was_swapped)?;
        let (fingerprint, summary) = (fingerprint(&self.path, &path), Summary::read(&path).unwrap_or_default());
        let modelfile = soliton_models::modelfile_of(&self.path)?;
        Ok(Offer { name: self.name(), fingerprint, path, summary, modelfile, base: None })
    }
}

/// What was asked for, with the commit or the digest that it led to.
pub fn fingerprint(asked: &Path, path: &Path) -> String {
    let name = asked.to_string_lossy();
    if asked == path {
        return name.into();
    }
    let steps = Vec::from_iter(path.iter().map(|step| step.to_string_lossy()));
    let repository = steps.windows(2).rposition(|pair| pair[0].starts_with("models--") && pair[1] == "snapshots");
    match repository.and_then(|at| steps[at + 2..].split_first()) {
        Some((commit, file)) => {
            let (repository, colon) =
                (name.split(['@', ':']).next().unwrap_or_default(), ":".repeat(file.len().min(1)));
            format!("{repository}@{commit}{colon}{}", file.join("/"))
        }
        None => format!("{name}@{}", steps.last().cloned().unwrap_or_default()),
    }
}

/// False once `ollama create`, `pull` or `rm` has changed what the name means.
pub fn is_current(Offer { name, path, modelfile, .. }: &Offer) -> bool {
    let is_same = |now: ollama::Stored| now.weights().is_ok_and(|it| it == *path) && now.modelfile().ok() == *modelfile;
    modelfile.is_none() || ollama::find(name).is_some_and(is_same)
}

/// The models on this machine. Its caches are read again for each question, so a `pull` needs no restart.
#[derive(Default)]
pub struct Local {
    /// A snapshot or a blob never changes, and a GGUF file's header takes a while to read.
    summaries: Mutex<HashMap<PathBuf, Summary>>,
}

impl Local {
    fn offer(&self, name: &str, path: PathBuf) -> soliton_models::Result<Offer> {
        let summaries = || self.summaries.lock().unwrap_or_else(PoisonError::into_inner);
        let known = summaries().get(&path).cloned();
        let summary = known.map_or_else(|| Summary::read(&path), Ok)?;
        summaries().insert(path.clone(), summary.clone());
        let fingerprint = fingerprint(name.as_ref(), &path);
        Ok(Offer { name: name.into(), fingerprint, path, summary, modelfile: None, base: None })
    }

    fn stored(&self, model: ollama::Stored) -> soliton_models::Result<Offer> {
        Ok(Offer { modelfile: Some(model.modelfile()?), ..self.offer(&model.name, model.weights()?)? })
    }

    /// Leaves out what Soliton cannot run, since other programs share these caches.
    pub fn list(&self) -> Vec<Offer> {
        let stored = ollama::list().into_iter().map(|model| self.stored(model));
        cached().into_iter().map(|(name, path)| self.offer(&name, path)).chain(stored).flatten().collect()
    }

    pub fn find(&self, name: &str) -> soliton_models::Result<Option<Offer>> {
        if let Some(path) = in_cache(untagged(name))? {
            // Each name of one model must lead to one copy of it.
            let listed = cached().into_iter().find(|(_, other)| *other == path).map(|(id, _)| id);
            return self.offer(listed.as_deref().unwrap_or(untagged(name)), path).map(Some);
        }
        ollama::find(name).map(|model| self.stored(model)).transpose()
    }

    pub fn download(&self, id: &str) -> Result<Offer> {
        #[cfg(feature = "hub")]
        {
            let mut bar = DownloadBar::default();
            Hub::from_env()?.resolve(untagged(id), &mut |progress| bar.show(internal::progress(&progress)))?;
        }
        self.find(id)?.ok_or_else(|| anyhow::anyhow!("{id} is not in the cache; get it with `soliton pull`"))
    }
}

#[cfg(feature = "hub")]
pub use hub::is_id;

#[cfg(feature = "hub")]
fn cached() -> Vec<(String, PathBuf)> {
    let models = Hub::from_env().and_then(|hub| hub.list());
    let models = models.inspect_err(|error| tracing::warn!("cannot list the cache: {error}")).unwrap_or_default();
    let located = |model: hub::Cached| Some((model.id.clone(), in_cache(&model.id).ok()??));
    models.into_iter().filter(|model| model.complete).filter_map(located).collect()
}

/// Quietly, since this is asked again and again, and a fingerprint says which revision it is.
#[cfg(feature = "hub")]
fn in_cache(name: &str) -> soliton_models::Result<Option<PathBuf>> {
    use tracing::subscriber::{NoSubscriber, with_default};
    if is_id(name) { with_default(NoSubscriber::new(), || Hub::from_env()?.find(name)) } else { Ok(None) }
}

#[cfg(not(feature = "hub"))]
pub fn is_id(_: &str) -> bool {
    false
}

#[cfg(not(feature = "hub"))]
fn cached() -> Vec<(String, PathBuf)> {
    Vec::new()
}

#[cfg(not(feature = "hub"))]
fn in_cache(_: &str) -> soliton_models::Result<Option<PathBuf>> {
    Ok(None)
}
