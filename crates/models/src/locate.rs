//! What a `MODEL` that is no folder or file means: a model of Ollama's or a hub id, unless it is plainly a path.

use std::path::{Path, PathBuf};

use crate::{Error, Modelfile, Progress, Result, files, ollama};

/// Any of these shows that `soliton train` wrote the folder.
const SIGNS_OF_A_RUN: [&str; 3] = ["run.json", "soliton.lock", "checkpoints"];

/// The model's folder or file, after any download.
pub fn locate(model: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    if model.exists() { Ok(model.into()) } else { fetch(model, progress) }
}

/// `None` unless [`locate`] finds `model` in Ollama's store.
pub fn modelfile_of(model: &Path) -> Result<Option<Modelfile>> {
    if files::present(model) { Ok(None) } else { in_ollama(model).map(|stored| stored.modelfile()).transpose() }
}

/// `user/name` can be an id on the hub too. What is in the hub's cache comes first.
fn in_ollama(model: &Path) -> Option<ollama::Stored> {
    let name = model.to_str()?;
    let stored = ollama::find(name)?;
    #[cfg(feature = "hub")]
    if let Ok(Some(_)) = crate::hub::Hub::from_env().and_then(|hub| hub.find(name)) {
        return None;
    }
    Some(stored)
}

/// The model's folder or GGUF file in a cache. Nothing is downloaded if its first part is a folder here,
/// since whoever has that name on the hub is a stranger.
pub fn fetch(model: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    if files::present(model) {
        return Err(Error::not_found(model, "is a link to something that does not exist; mend or remove the link"));
    }
    if let Some(stored) = in_ollama(model) {
        return stored.weights();
    }
    let Some(folder) = model.parent().filter(|folder| folder.is_dir()) else { return from_hub(model, progress) };
    let shown = folder.display();
    if SIGNS_OF_A_RUN.iter().any(|name| files::present(&folder.join(name))) {
        let remedy = "wait for it, or if it has stopped, give the same `soliton train` command again";
        let problem = format!("does not exist; if the training run in {shown} is to write it, the run is unfinished");
        return Err(Error::not_found(model, format!("{problem}: {remedy}")));
    }
    let problem = format!("does not exist in the folder {shown}; check the name");
    from_cache(model, &problem)
}

/// Whether [`fetch`] would ask the hub for what the cache lacks.
#[cfg(feature = "hub")]
pub fn may_download(model: &Path) -> bool {
    !files::present(model) && !model.parent().is_some_and(Path::is_dir) && in_ollama(model).is_none()
}

#[cfg(feature = "hub")]
fn from_hub(model: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    crate::hub::Hub::from_env()?.resolve(&model.to_string_lossy(), progress)
}

#[cfg(not(feature = "hub"))]
fn from_hub(model: &Path, _: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
    Err(Error::not_found(model, "no such folder or file; hub ids need a build with the `hub` feature"))
}

fn from_cache(model: &Path, problem: &str) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    if let Some(id) = model.to_str().filter(|id| crate::hub::is_id(id)) {
        let absent = format!("{problem}, or if you mean the model on the hub, run `soliton pull {id}` first");
        return crate::hub::Hub::from_env()?.find(id)?.ok_or_else(|| Error::not_found(model, absent));
    }
    Err(Error::not_found(model, problem))
}
