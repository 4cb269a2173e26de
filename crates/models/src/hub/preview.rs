//! What the hub can tell of a model without sending its weights. Nothing is added to the cache.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::cache::{Repository, State};
use super::id::ModelId;
use super::quant::Quant;
use super::stored::Stored;
use super::{Found, Hub, gguf, means_gguf, safetensors};
use crate::gguf::{Header, Model};
use crate::preview::Source;
use crate::{Checkpoint, Error, Preview, Progress, Result, weights};

pub enum Headers {
    Gguf(Vec<Header>),
    Safetensors {
        /// It has the small files, and lies in `_cache`.
        folder: PathBuf,
        shards: Arc<weights::Headers>,
        _cache: TempDir,
    },
}

impl Headers {
    pub fn checkpoint(&self, name: &str) -> Result<Checkpoint> {
        match self {
            Self::Gguf(headers) => {
                let path = headers[0].metadata.path();
                Checkpoint::from_gguf_model(path, Model::of(path, Vec::new(), headers)?)
            }
            Self::Safetensors { folder, shards, .. } => {
                Checkpoint::from_folder(folder, Some(shards.clone())).map_err(|error| error.naming(folder, name))
            }
        }
    }
}

impl Hub {
    /// The model that [`Self::resolve`] would give.
    pub fn preview(&self, id: &str, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Preview> {
        let source = match self.look_up(id)? {
            Found::Exact(path) => Source::Here(path),
            Found::Substitute(path) => match self.headers(id, None, progress) {
                Ok(headers) => Source::Remote(headers),
                Err(error) => Source::Here(super::fall_back(path, id, &error)),
            },
            Found::Nothing => Source::Remote(self.headers(id, self.retry_pause, progress)?),
        };
        Ok(Preview { name: id.into(), source })
    }

    /// The ids of a repository's models, the safetensors checkpoint first. An id with a quantisation is the only one.
    pub fn variants(&self, text: &str) -> Result<Vec<String>> {
        let id = ModelId::parse(text)?;
        if id.quant().is_some() {
            return Ok(vec![text.into()]);
        }
        let ids = |has_safetensors: bool, quants: &[Quant]| {
            let tagged = quants.iter().map(|quant| format!("{text}:{}", quant.tag));
            Vec::from_iter(has_safetensors.then(|| text.to_owned()).into_iter().chain(tagged))
        };
        let repository = Repository::new(&self.cache, &id);
        let cached = ids(!matches!(repository.state(), State::Partial), &Stored::scan(&repository)?.quants);
        let pause = self.retry_pause.filter(|_| cached.is_empty());
        match self.downloadable(text).and_then(|id| Ok(self.connect(&id, pause)?.1)) {
            Ok(listing) => Ok(ids(!means_gguf(&id, &listing), &Quant::all(listing.files()))),
            Err(error) if cached.is_empty() => Err(error),
            Err(error) => {
                tracing::warn!("looking only at what is cached: {error}");
                Ok(cached)
            }
        }
    }

    fn headers(
        &self,
        id: &str,
        first_pause: Option<Duration>,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Headers> {
        let id = self.downloadable(id)?;
        let (client, listing) = self.connect(&id, first_pause)?;
        if means_gguf(&id, &listing) {
            return gguf::headers(&client, &listing, &id, &gguf::choose(&listing, &id)?).map(Headers::Gguf);
        }
        let cache = TempDir::new().map_err(|error| Error::io(&env::temp_dir(), error))?;
        let repository = Repository::new(cache.path(), &id);
        let folder = repository.snapshot(&listing.commit);
        let names = safetensors::fetch_small_files(&client, &repository, &listing, &id, progress)
            .map_err(|error| error.naming(&folder, &id.to_string()))?;
        let shard =
            |name| Ok((PathBuf::from(format!("{id}/{name}")), safetensors::header(&client, &listing.commit, name)?));
        let shards = names.iter().map(String::as_str).map(shard).collect::<Result<_>>()?;
        Ok(Headers::Safetensors { folder, shards, _cache: cache })
    }
}
