//! The layout of the Hugging Face cache.
//!
//! ```text
//! models--org--name/blobs/ETAG             a file's bytes, or a link to the shared store; ETAG*.incomplete as they arrive
//!                   snapshots/COMMIT/FILE  a link to a blob
//!                   .no_exist/COMMIT/FILE  says that the commit has no such file
//!                   refs/REVISION          the commit in use for a branch or a tag
//!                   soliton-default        the GGUF file that was chosen when none was asked for
//!                   soliton-pinned/COMMIT/ the same for an id with a revision; and FILE, if only such an id asked for it
//! .locks/models--org--name/ETAG.lock       held by whoever writes the blob
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::id::{ModelId, is_commit, is_name};
use super::stored::Stored;
use super::{encoder, quant, shared};
use crate::files::{CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Error, Result, weights};

const PREFIX: &str = "models--";
const DEFAULT: &str = "soliton-default";
const PINNED: &str = "soliton-pinned";

/// A model in the cache.
#[derive(Clone, Debug)]
pub struct Cached {
    /// `org/name:QUANT` for a GGUF model.
    pub id: String,
    /// On disk, over all revisions.
    pub bytes: u64,
    pub path: PathBuf,
    /// Whether its config, tokenizer and weights are all there.
    pub complete: bool,
}

/// How much of the revision in use is there. Other clients download only what they need.
pub enum State {
    Complete(PathBuf),
    /// It can run, but the hub may have settings for it that are not here.
    Usable(PathBuf),
    /// Another revision can run: one that was asked for by its commit, tag or branch.
    Pinned(PathBuf),
    Partial,
}

pub struct Repository {
    cache: PathBuf,
    folder: PathBuf,
    locks: PathBuf,
    /// If an id named one, no other stands in for it.
    revision: Option<String>,
}

impl Repository {
    pub fn new(cache: &Path, id: &ModelId) -> Self {
        let name = format!("{PREFIX}{id}").replace('/', "--");
        Self { revision: id.revision().map(String::from), ..Self::named(cache, &name) }
    }

    fn named(cache: &Path, name: &str) -> Self {
        Self { cache: cache.into(), folder: cache.join(name), locks: cache.join(".locks").join(name), revision: None }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn snapshots(&self) -> Result<Vec<PathBuf>> {
        Ok(children(&self.folder.join("snapshots"))?.into_iter().filter(|path| path.is_dir()).collect())
    }

    /// Those that the id can mean.
    pub fn candidates(&self) -> Result<Vec<PathBuf>> {
        let mut snapshots = self.snapshots()?;
        if self.revision.is_some() {
            let own = self.commit().map(|commit| self.snapshot(&commit));
            snapshots.retain(|snapshot| Some(snapshot) == own.as_ref());
        }
        Ok(snapshots)
    }

    /// The one in use for the id's revision.
    fn commit(&self) -> Option<String> {
        match &self.revision {
            Some(revision) if is_commit(revision) => Some(revision.clone()),
            _ => Some(fs::read_to_string(self.reference()).ok()?.trim().to_owned()).filter(|commit| is_name(commit)),
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    pub fn state(&self) -> State {
        let Some(commit) = self.commit().filter(|commit| can_run(&self.snapshot(commit))) else {
            let whole = self.candidates().unwrap_or_default().into_iter().filter(|folder| can_run(folder));
            let newest = whole.max_by_key(|folder| folder.metadata().and_then(|folder| folder.modified()).ok());
            return newest.map_or(State::Partial, State::Pinned);
        };
        let folder = self.snapshot(&commit);
        let is_settled = |file: &str| folder.join(file).is_file() || self.absence(&commit, file).exists();
        if encoder::lacks_files(&folder, is_settled) {
            State::Partial
        } else if is_settled(GENERATION_CONFIG) && is_settled(TOKENIZER_CONFIG) {
            State::Complete(folder)
        } else {
            State::Usable(folder)
        }
    }

    /// Waits for other writers of the blob `name`: see [`lock`].
    pub fn lock(&self, name: &str) -> Result<File> {
        create(&self.locks.join(format!("{name}.lock")), lock)
    }

    /// Makes a blob the snapshot's `file`, in one step.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        create(&self.snapshot(commit).join(file), |path| {
            let blob = format!("{}blobs/{etag}", "../".repeat(1 + file.split('/').count()));
            let draft = self.draft();
            match crate::platform::symlink(blob, &draft) {
                Ok(()) => fs::rename(draft, path),
                // Where there are no links, the snapshot holds the file itself.
                Err(_) => fs::rename(self.blob(etag), path),
            }
        })
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<()> {
        create(&self.absence(commit, file), |path| fs::write(path, ""))
    }

    /// Makes `commit` the revision in use, in one step.
    pub fn publish(&self, commit: &str) -> Result<()> {
        if self.revision.as_deref() == Some(commit) {
            return Ok(());
        }
        create(&self.reference(), |path| {
            let draft = self.draft();
            fs::write(&draft, commit)?;
            fs::rename(draft, path)
        })
    }

    /// Comes before a GGUF file is fetched. Those are found in any snapshot, so one that only a named revision asked
    /// for must be told from one of `main`.
    pub fn note_origin(&self, commit: &str, file: &str) -> Result<()> {
        let mark = self.pins(commit).join(file);
        match self.revision {
            Some(_) if self.snapshot(commit).join(file).is_file() => Ok(()),
            Some(_) => create(&mark, |path| fs::write(path, "")),
            None => unless_missing(fs::remove_file(&mark)).map_err(|error| unwritable(&mark, error)),
        }
    }

    /// Whether that GGUF file came from a named revision, and the id names none.
    pub fn is_foreign(&self, snapshot: &Path, file: &str) -> bool {
        self.revision.is_none() && snapshot.file_name().is_some_and(|commit| self.pins(commit).join(file).exists())
    }

    pub fn remember_default(&self, commit: &str, file: &str) -> Result<()> {
        create(&self.default_note(commit), |path| fs::write(path, file))
    }

    pub fn remembered_default(&self) -> Option<String> {
        fs::read_to_string(self.default_note(&self.commit().unwrap_or_default())).ok()
    }

    /// The bytes of the files that were downloaded, in whole or in part.
    fn downloaded_bytes(&self) -> Result<u64> {
        let own = bytes_under(&self.folder.join("blobs"))? + bytes_under(&self.folder.join("snapshots"))?;
        Ok(own + self.shared_bytes()?)
    }

    /// Its files in the shared store.
    fn shared_files(&self) -> Result<BTreeSet<PathBuf>> {
        let blobs = children(&self.folder.join("blobs"))?;
        Ok(blobs.iter().filter_map(|blob| shared::target(&self.cache, blob)).collect())
    }

    fn shared_bytes(&self) -> Result<u64> {
        Ok(self.shared_files()?.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum())
    }

    /// Deletes the GGUF model that `id` names, or with no quantisation everything, from its revision or from all.
    /// Returns the bytes freed, or `None` if there is no such model.
    pub fn remove(&self, id: &ModelId) -> Result<Option<u64>> {
        let stored = Stored::scan(self)?;
        let bytes_before = bytes_under(&self.folder)?;
        let shared_before = self.shared_files()?;
        match id.quant().map(|_| quant::choose(&stored.quants, id)) {
            Some(Ok(quant)) => stored.remove(quant)?,
            None if self.revision.is_some() => match self.commit().filter(|commit| self.snapshot(commit).is_dir()) {
                Some(commit) => self.remove_revision(&commit, &stored)?,
                None => return Ok(None),
            },
            None if self.folder.is_dir() => {}
            _ => return Ok(None),
        }
        // A file that is left may be a link to somewhere that we do not know, and so have no bytes to count.
        let is_empty =
            || Result::Ok(self.downloaded_bytes()? == 0 && files_under(&self.folder.join("snapshots"))?.is_empty());
        if (id.quant().is_none() && self.revision.is_none()) || is_empty()? {
            fs::remove_dir_all(&self.folder).map_err(|error| Error::io(&self.folder, error))?;
        }
        let unlinked = &shared_before - &self.shared_files()?;
        let swept: u64 = unlinked.iter().map(|file| shared::sweep(&self.cache, file)).sum();
        Ok(Some(bytes_before.saturating_sub(bytes_under(&self.folder)?) + swept))
    }

    fn remove_revision(&self, commit: &str, stored: &Stored<'_>) -> Result<()> {
        stored.unlink(&files_under(&self.snapshot(commit))?)?;
        for folder in [self.snapshot(commit), self.pins(commit)] {
            unless_missing(fs::remove_dir_all(&folder)).map_err(|error| Error::io(&folder, error))?;
        }
        // Hugging Face's client takes a reference to nothing for a damaged cache.
        for reference in files_under(&self.folder.join("refs"))? {
            if fs::read_to_string(&reference).is_ok_and(|named| named.trim() == commit) {
                fs::remove_file(&reference).map_err(|error| Error::io(&reference, error))?;
            }
        }
        Ok(())
    }

    /// A name that no other process uses, for what is then renamed into place.
    fn draft(&self) -> PathBuf {
        self.folder.join(format!("{}.incomplete", unique_word()))
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(self.revision.as_deref().unwrap_or("main"))
    }

    fn pins(&self, commit: impl AsRef<Path>) -> PathBuf {
        self.folder.join(PINNED).join(commit)
    }

    fn default_note(&self, commit: &str) -> PathBuf {
        if self.revision.is_some() { self.pins(commit).join(DEFAULT) } else { self.folder.join(DEFAULT) }
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

pub fn list(cache: &Path) -> Result<Vec<Cached>> {
    let mut models = Vec::new();
    for path in children(cache)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if let Some(id) = name.strip_prefix(PREFIX).filter(|_| path.is_dir()) {
            let (id, repository) = (id.replace("--", "/"), Repository::named(cache, &name));
            let stored = Stored::scan(&repository)?;
            let quants: Vec<_> = stored.quants.iter().map(|quant| stored.describe(&id, quant)).collect();
            let in_quants = quants.iter().map(|quant| quant.bytes).sum();
            if quants.is_empty() || repository.downloaded_bytes()? > in_quants {
                let complete = !matches!(repository.state(), State::Partial);
                let bytes = bytes_under(&path)? + repository.shared_bytes()?;
                models.push(Cached { id, bytes: bytes.saturating_sub(in_quants), path, complete });
            }
            models.extend(quants);
        }
    }
    models.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(models)
}

fn can_run(snapshot: &Path) -> bool {
    let has = |file: &str| snapshot.join(file).is_file();
    has(CONFIG) && has(TOKENIZER) && weights::file_names(snapshot).is_ok_and(|files| files.iter().all(|file| has(file)))
}

/// The lock ends with the file, or with the process. It only saves work, so where the file system has no locks, the
/// caller goes on without.
pub fn lock(path: &Path) -> io::Result<File> {
    let file = File::options().create(true).append(true).open(path)?;
    if let Err(error) = file.lock() {
        tracing::debug!("{} cannot be locked: {error}", path.display());
    }
    Ok(file)
}

/// Unlike a process id, it differs between the machines and containers that share a cache.
pub fn unique_word() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// The file that a link names, which may be a link itself. Its folder is canonical.
pub fn link_target(link: &Path) -> Option<PathBuf> {
    let target = link.parent()?.join(fs::read_link(link).ok()?);
    Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?))
}

/// Makes the folders above `path`, then calls `write`.
pub fn create<T>(path: &Path, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| write(path)).map_err(|error| unwritable(path, error))
}

pub fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::Io(format!("{}: {error}; make room there, or set HF_HOME to a folder that can be written", path.display()))
}

/// Links count for nothing, so each blob counts once.
fn bytes_under(folder: &Path) -> Result<u64> {
    let entries = files_under(folder)?.into_iter().filter_map(|path| path.symlink_metadata().ok());
    Ok(entries.filter(fs::Metadata::is_file).map(|entry| entry.len()).sum())
}

/// The files and links at any depth.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in children(folder)? {
        if path.symlink_metadata().is_ok_and(|entry| entry.is_dir()) {
            files.extend(files_under(&path)?);
        } else {
            files.push(path);
        }
    }
    Ok(files)
}

pub fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    unless_missing(paths).map_err(|error| Error::io(folder, error))
}

fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}
