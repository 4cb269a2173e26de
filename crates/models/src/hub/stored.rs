//! The GGUF models of a repository that are in the cache. Each stands alone, so it is found in any revision,
//! unless the id names one.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::cache::{Cached, Repository, files_under, link_target};
use super::id::ModelId;
use super::quant::{self, Quant};
use crate::gguf::mtp;
use crate::vision::mmproj;
use crate::{Error, Result};

pub struct Stored<'a> {
    repository: &'a Repository,
    snapshots: Vec<PathBuf>,
    /// With those that lack a part.
    pub quants: Vec<Quant>,
    /// MTP layers and towers, which the models share. They count as the first one's, and go with the last.
    layers: Vec<String>,
}

impl<'a> Stored<'a> {
    pub fn scan(repository: &'a Repository) -> Result<Self> {
        let snapshots = repository.candidates()?;
        let mut names = Vec::new();
        for snapshot in &snapshots {
            for path in files_under(snapshot)? {
                let steps = path.strip_prefix(snapshot).unwrap_or(&path).iter().map(|step| step.to_string_lossy());
                names.push(steps.collect::<Vec<_>>().join("/"));
            }
        }
        let quants = Quant::all(names.iter().map(String::as_str));
        names.retain(|name| mtp::layer_name(name).is_some() || mmproj::is_one(name));
        Ok(Self { repository, snapshots, quants, layers: names })
    }

    /// The first part of the model that the hub would give for `id`, if that is known without asking.
    pub fn exact(&self, id: &ModelId) -> Option<PathBuf> {
        let tag = id.quant().map(String::from).or_else(|| self.repository.remembered_default())?;
        match self.quants.iter().filter(|quant| quant.is(&tag)).collect::<Vec<_>>()[..] {
            [quant] => self.whole_where(quant, |snapshot| !self.repository.is_foreign(snapshot, &quant.first)),
            _ => None,
        }
    }

    /// The same, as if the hub had only what is here.
    pub fn nearest(&self, id: &ModelId) -> Option<PathBuf> {
        let whole: Vec<_> = self.quants.iter().filter(|quant| self.whole(quant).is_some()).cloned().collect();
        self.whole(quant::choose(&whole, id).ok()?)
    }

    pub fn describe(&self, repository_id: &str, quant: &Quant) -> Cached {
        let (whole, blobs) = (self.whole(quant), blobs(&self.links(quant, quant.first == self.quants[0].first)));
        Cached {
            id: format!("{repository_id}:{}", quant.tag),
            bytes: blobs.iter().filter_map(|blob| blob.metadata().ok()).map(|blob| blob.len()).sum(),
            complete: whole.is_some(),
            path: whole.unwrap_or_else(|| self.repository.folder().into()),
        }
    }

    /// Deletes `quant` from every revision that the id can mean.
    pub fn remove(&self, quant: &Quant) -> Result<()> {
        self.unlink(&self.links(quant, self.quants.len() == 1))
    }

    /// Deletes files of snapshots. A blob stays if another file has the same bytes. What a blob is a link to is left to
    /// the caller.
    pub fn unlink(&self, links: &[PathBuf]) -> Result<()> {
        let mut others = Vec::new();
        for snapshot in &self.repository.snapshots()? {
            others.extend(files_under(snapshot)?.into_iter().filter(|path| !links.contains(path)));
        }
        let own = self.repository.folder().canonicalize().unwrap_or_default();
        let unused = &blobs(links) - &blobs(&others);
        for path in links.iter().chain(unused.iter().filter(|blob| blob.starts_with(&own))) {
            // Where there are no links, the blob is the file itself.
            if path.symlink_metadata().is_ok() {
                fs::remove_file(path).map_err(|error| Error::io(path, error))?;
            }
        }
        Ok(())
    }

    /// The first part of the copy that was pulled last, of those with every part.
    fn whole(&self, quant: &Quant) -> Option<PathBuf> {
        self.whole_where(quant, |_| true)
    }

    fn whole_where(&self, quant: &Quant, counts: impl Fn(&Path) -> bool) -> Option<PathBuf> {
        let files = quant.files();
        let whole = self.snapshots.iter().filter(|snapshot| files.iter().all(|file| snapshot.join(file).is_file()));
        let firsts = whole.filter(|snapshot| counts(snapshot)).map(|snapshot| snapshot.join(&quant.first));
        firsts.max_by_key(|first| first.symlink_metadata().and_then(|link| link.modified()).ok())
    }

    fn links(&self, quant: &Quant, with_layers: bool) -> Vec<PathBuf> {
        let files = [&quant.files()[..], if with_layers { &self.layers } else { &[] }].concat();
        self.snapshots.iter().flat_map(|snapshot| files.iter().map(|file| snapshot.join(file))).collect()
    }
}

/// The repository's own entries, without going on to the shared store.
fn blobs(links: &[PathBuf]) -> BTreeSet<PathBuf> {
    links.iter().filter_map(|link| link_target(link).or_else(|| link.canonicalize().ok())).collect()
}
