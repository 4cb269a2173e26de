//! Pulling a GGUF model, once its headers have shown that it can run.

use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use super::cache::{Repository, State};
use super::client::{Client, Listing, Remote};
use super::download;
use super::id::ModelId;
use super::quant::{self, Quant};
use crate::gguf::{self, Header};
use crate::{Error, Progress, Result};

// A request asks for as much as all those before it, within these bounds.
const LEAST_RANGE: u64 = 1 << 16;
const MOST_RANGE: u64 = 1 << 23;

/// Returns the path of the first part.
pub fn pull(
    client: &Client<'_>,
    repository: &Repository,
    listing: &Listing,
    id: &ModelId,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<PathBuf> {
    let quants = Quant::all(listing.files());
    let quant = quant::choose(&quants, id)?;
    let (files, commit) = (quant.files(), &listing.commit);
    let folder = repository.snapshot(commit);
    if let Some(file) = files.iter().find(|file| !listing.has(file)) {
        return Err(Error::NotFound(format!("{id} lacks the part {file}; choose another quantisation")));
    }
    if id.quant().is_none() {
        tracing::info!("taking {id}:{}; to choose another quantisation, put it after the colon", quant.tag);
    }
    if !files.iter().all(|file| folder.join(file).is_file()) {
        let header = |file: &String| {
            let remote = client.describe(commit, file)?;
            let length = remote.size.unwrap_or(u64::MAX);
            let source = Ranges { client, remote, offset: 0, buffer: Cursor::default() };
            Header::read(Path::new(&format!("{id}/{file}")), source, length)
        };
        gguf::check(&files.iter().map(header).collect::<Result<Vec<_>>>()?)?;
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
    if id.quant().is_none() {
        repository.remember_default(commit, &quant.first)?;
    }
    // GGUF models are found in every revision, but a safetensors model only in the one in use.
    if matches!(repository.state(), State::Partial) {
        repository.publish(commit)?;
    }
    Ok(folder.join(&quant.first))
}

/// A file on the hub, fetched only as far as it is read.
struct Ranges<'a> {
    client: &'a Client<'a>,
    remote: Remote,
    /// Of the first byte that is not fetched.
    offset: u64,
    buffer: Cursor<Vec<u8>>,
}

impl Ranges<'_> {
    fn fetch(&mut self) -> Result<()> {
        let end = self.offset + self.offset.clamp(LEAST_RANGE, MOST_RANGE);
        let end = self.remote.size.map_or(end, |size| size.min(end));
        if self.offset >= end {
            self.buffer = Cursor::default();
            return Ok(());
        }
        let mut bytes = Vec::new();
        for failures in 1.. {
            let (start, body) = self.client.read(&self.remote, self.offset, Some(end))?;
            bytes.clear();
            let Err(error) = body.take(end - start).read_to_end(&mut bytes) else {
                bytes.drain(..bytes.len().min((self.offset - start) as usize));
                break;
            };
            let problem = format!("a header was cut off ({error})");
            if !self.client.transport.pause(failures, &problem) {
                return Err(self.client.failed(format!("{problem}; run the command again")));
            }
        }
        self.offset += bytes.len() as u64;
        self.buffer = Cursor::new(bytes);
        Ok(())
    }
}

impl Read for Ranges<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.buffer.position() == self.buffer.get_ref().len() as u64 {
            self.fetch().map_err(io::Error::other)?;
        }
        self.buffer.read(out)
    }
}
