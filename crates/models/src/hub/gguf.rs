//! Pulling a GGUF model, once its headers have shown that it can run.

use std::path::{Path, PathBuf};

use super::cache::{Repository, State};
use super::client::{Client, Listing};
use super::download;
use super::id::ModelId;
use super::quant::{self, Quant};
use super::ranges::Ranges;
use crate::gguf::{self, Header};
use crate::vision::mmproj;
use crate::{Error, Progress, Result};

/// Returns the path of the first part.
pub fn pull(
    client: &Client<'_>,
    repository: &Repository,
    listing: &Listing,
    id: &ModelId,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<PathBuf> {
    let quant = choose(listing, id)?;
    let (files, commit) = (quant.files(), &listing.commit);
    let folder = repository.snapshot(commit);
    if !files.iter().all(|file| folder.join(file).is_file()) {
        gguf::check(&headers(client, listing, id, &quant)?)?;
    }
    repository.note_origin(commit, &quant.first)?;
    files.iter().try_for_each(|file| download::fetch(client, repository, commit, file, progress))?;
    let layer = gguf::mtp::choose(&quant.first, listing.files().filter(|file| quant::is_safe(file)));
    if let Some(file) = layer
        && gguf::mtp::is_lacking(&folder.join(&quant.first))?
        && let Err(error) = download::fetch(client, repository, commit, file, progress)
    {
        tracing::warn!("{id} runs without its MTP layer until it is pulled again: {error}");
    }
    if let Some(file) = mmproj::choose(&quant.first, listing.files().filter(|file| quant::is_safe(file)))
        && mmproj::is_of_use(&folder.join(&quant.first))?
        && let Err(error) = download::fetch(client, repository, commit, file, progress)
    {
        tracing::warn!("{id} reads only text until it is pulled again: {error}");
    }
    if id.quant().is_none() {
        repository.remember_default(commit, &quant.first)?;
    }
    // GGUF models are found in every revision, but a safetensors model only in the one in use.
    if matches!(repository.state(), State::Partial) {
        repository.publish(commit)?;
    }
    Ok(folder.join(&quant.first))
}

/// The model that `id` means, if it has all its parts.
pub fn choose(listing: &Listing, id: &ModelId) -> Result<Quant> {
    let quant = quant::choose(&Quant::all(listing.files()), id)?.clone();
    if let Some(file) = quant.files().iter().find(|file| !listing.has(file)) {
        return Err(Error::NotFound(format!("{id} lacks the part {file}; choose another quantisation")));
    }
    if id.quant().is_none() {
        tracing::info!("taking {id}:{}; to choose another quantisation, put it after the colon", quant.tag);
    }
    Ok(quant)
}

/// One for each part.
pub fn headers(client: &Client<'_>, listing: &Listing, id: &ModelId, quant: &Quant) -> Result<Vec<Header>> {
    let header = |file: &String| {
        let source = Ranges::open(client, &listing.commit, file)?;
        let length = source.length();
        Header::read(Path::new(&format!("{id}/{file}")), source, length)
    };
    quant.files().iter().map(header).collect()
}
