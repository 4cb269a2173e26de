//! The Hugging Face hub, through the cache that its other clients share.
//!
//! Every call blocks and starts no runtime, so it is safe inside one.

mod cache;
mod client;
mod download;
mod encoder;
mod gguf;
mod id;
mod partial;
mod preview;
mod quant;
mod ranges;
mod safetensors;
mod shared;
mod stored;
mod transport;

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub use self::cache::Cached;
use self::cache::{Repository, State};
use self::client::{Client, Listing};
use self::id::ModelId;
pub(crate) use self::preview::Headers;
use self::quant::Quant;
use self::stored::Stored;
use crate::{Error, Progress, Result, files};

#[derive(Clone)]
pub struct Hub {
    /// The folder that holds `models--org--name`.
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    /// Whether to use nothing but the cache.
    pub offline: bool,
    /// How long a connection may stay silent.
    pub timeout: Duration,
    /// The pause before a failed request's first retry. With `None` there are no retries.
    pub retry_pause: Option<Duration>,
}

/// What the cache has for an id.
enum Found {
    /// What the hub would give.
    Exact(PathBuf),
    /// Something that runs, though the hub may have more or other files.
    Substitute(PathBuf),
    Nothing,
}

pub fn is_id(text: &str) -> bool {
    ModelId::parse(text).is_ok()
}

fn fall_back(substitute: PathBuf, id: &str, error: &Error) -> PathBuf {
    tracing::warn!("using {}, which may not be what the hub has for {id}: {error}", substitute.display());
    substitute
}

fn means_gguf(id: &ModelId, listing: &Listing) -> bool {
    id.quant().is_some() || !(safetensors::is_listed(listing) || Quant::all(listing.files()).is_empty())
}

impl Hub {
    /// Follows the variables of Hugging Face's own client, which docs/models.md lists.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name).map(|value| value.to_string_lossy().into()))
    }

    /// [`Self::from_env`], with another source of variables.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let user = text("HOME").map(PathBuf::from).or_else(env::home_dir);
        let path = |name: &str| {
            text(name).map(|value| match (value.strip_prefix("~/"), &user) {
                (Some(rest), Some(user)) => user.join(rest),
                _ => value.into(),
            })
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let saved_token = || files::read_text(&path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(30), |value| value.parse::<u32>().ok());
        Ok(Self {
            cache: (path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub")))
                .ok_or_else(|| Error::Hub("there is no home folder to keep models in; set HF_HOME".into()))?,
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: text("HF_TOKEN")
                .or_else(|| Some(saved_token()?.trim().to_owned()))
                .filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
            retry_pause: Some(Duration::from_secs(1)),
            timeout: (seconds.filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into())))
                .ok_or_else(|| {
                    Error::Hub("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds above 0".into())
                })?,
        })
    }

    /// The model's folder or first GGUF file in the cache. The hub is asked only if something is missing there.
    pub fn resolve(&self, id: &str, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
        match self.look_up(id)? {
            Found::Exact(path) => Ok(path),
            // With something to fall back on, nobody should wait for a hub that is down.
            Found::Substitute(path) => {
                self.pull_with(id, None, progress).or_else(|error| Ok(fall_back(path, id, &error)))
            }
            Found::Nothing => self.pull(id, progress),
        }
    }

    /// As [`Self::resolve`], but the hub is never asked.
    pub fn find(&self, id: &str) -> Result<Option<PathBuf>> {
        Ok(match self.look_up(id)? {
            Found::Exact(path) => Some(path),
            Found::Substitute(path) => {
                tracing::warn!("using {}, which may not be what the hub has for {id}", path.display());
                Some(path)
            }
            Found::Nothing => None,
        })
    }

    fn look_up(&self, id: &str) -> Result<Found> {
        let id = ModelId::parse(id)?;
        let repository = Repository::new(&self.cache, &id);
        Ok(match (id.quant(), repository.state()) {
            (None, State::Complete(folder)) => Found::Exact(folder),
            (None, State::Usable(folder)) if self.offline => Found::Exact(folder),
            (None, State::Usable(folder) | State::Pinned(folder)) => Found::Substitute(folder),
            _ => {
                let stored = Stored::scan(&repository)?;
                let exact = stored.exact(&id).map(Found::Exact);
                exact.or_else(|| stored.nearest(&id).map(Found::Substitute)).unwrap_or(Found::Nothing)
            }
        })
    }

    /// Brings the cache up to the id's revision, or the newest, and returns its folder or first GGUF file. That
    /// revision replaces the one in use only once it is whole.
    pub fn pull(&self, id: &str, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
        self.pull_with(id, self.retry_pause, progress)
    }

    /// `first_pause` is [`Self::retry_pause`] for the first request alone.
    fn pull_with(
        &self,
        id: &str,
        first_pause: Option<Duration>,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf> {
        let id = self.downloadable(id)?;
        let (client, listing) = self.connect(&id, first_pause)?;
        let repository = Repository::new(&self.cache, &id);
        if means_gguf(&id, &listing) {
            return gguf::pull(&client, &repository, &listing, &id, progress);
        }
        for shard in safetensors::fetch_small_files(&client, &repository, &listing, &id, progress)? {
            download::fetch(&client, &repository, &listing.commit, &shard, progress)?;
        }
        repository.publish(&listing.commit)?;
        Ok(repository.snapshot(&listing.commit))
    }

    fn downloadable(&self, text: &str) -> Result<ModelId> {
        let id = ModelId::parse(text)?;
        if self.offline {
            return Err(Error::Hub(format!("{text} cannot be downloaded while HF_HUB_OFFLINE is set; unset it")));
        }
        Ok(id)
    }

    fn connect<'a>(&'a self, id: &'a ModelId, first_pause: Option<Duration>) -> Result<(Client<'a>, Listing)> {
        let mut client = Client::new(self, id);
        client.transport.first_pause = first_pause;
        let listing = client.listing()?;
        client.transport.first_pause = self.retry_pause;
        Ok((client, listing))
    }

    /// Every model in the cache, by id.
    pub fn list(&self) -> Result<Vec<Cached>> {
        cache::list(&self.cache)
    }

    /// Deletes the id's revision of a model, or every one, and returns the bytes freed. With no quantisation, `id` means
    /// all of the repository's models.
    pub fn remove(&self, id: &str) -> Result<u64> {
        let parsed = ModelId::parse(id).ok();
        let freed = parsed.map(|id| Repository::new(&self.cache, &id).remove(&id)).transpose()?.flatten();
        freed.ok_or_else(|| {
            Error::NotFound(format!("{id} is not in {}; `soliton list` shows what is", self.cache.display()))
        })
    }
}
