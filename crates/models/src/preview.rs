//! Looking at a `MODEL` without downloading its weights.

use std::path::{Path, PathBuf};

use soliton_graph::{Graph, SourceError, WeightSpec};

use crate::encoder::outline::{Outline, is_encoder};
use crate::files::{self, CONFIG};
#[cfg(feature = "hub")]
use crate::hub::{Headers, Hub};
use crate::settings::Settings;
use crate::{Checkpoint, Progress, Result, Task, locate};

pub struct Preview {
    /// What was asked for: a hub id or a path.
    pub(crate) name: String,
    pub(crate) source: Source,
}

pub enum Source {
    Here(PathBuf),
    #[cfg(feature = "hub")]
    Remote(Headers),
}

impl Source {
    /// Where any `config.json` is.
    fn folder(&self) -> Option<&Path> {
        match self {
            Self::Here(path) => Some(path),
            #[cfg(feature = "hub")]
            Self::Remote(Headers::Safetensors { folder, .. }) => Some(folder),
            #[cfg(feature = "hub")]
            Self::Remote(Headers::Gguf(_)) => None,
        }
    }
}

/// What an encoder's small files say.
pub struct EncoderPreview {
    pub graph: Graph,
    pub task: Task,
    /// The most tokens that have a position.
    pub max_context: usize,
}

impl Preview {
    /// `model` means what it does to [`Checkpoint::open`].
    pub fn open(model: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Self> {
        #[cfg(feature = "hub")]
        if locate::may_download(model) {
            return Hub::from_env()?.preview(&model.to_string_lossy(), progress);
        }
        let path = if model.exists() { model.into() } else { locate::fetch(model, progress)? };
        Ok(Self { name: model.display().to_string(), source: Source::Here(path) })
    }

    /// Each model of a repository, if `model` is a hub id with no quantisation. Otherwise it is the only one.
    pub fn variants(model: &Path) -> Result<Vec<PathBuf>> {
        #[cfg(feature = "hub")]
        if locate::may_download(model) {
            return Ok(Hub::from_env()?.variants(&model.to_string_lossy())?.into_iter().map(PathBuf::from).collect());
        }
        Ok(vec![model.into()])
    }

    /// Its weights know their formats. Reading one is an error, unless the model is on this machine.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let mut checkpoint = match &self.source {
            Source::Here(path) => Checkpoint::from_path(path)?,
            #[cfg(feature = "hub")]
            Source::Remote(headers) => headers.checkpoint(&self.name)?,
        };
        checkpoint.name.clone_from(&self.name);
        Ok(checkpoint)
    }

    /// `None` for a language model.
    pub fn encoder(&self) -> Result<Option<EncoderPreview>> {
        let Some(folder) = self.source.folder() else { return Ok(None) };
        if !(files::present(&folder.join(CONFIG)) && is_encoder(folder, &Settings::read(&folder.join(CONFIG))?)) {
            return Ok(None);
        }
        let Outline { graph, task, max_context, .. } = Outline::read(folder)?;
        Ok(Some(EncoderPreview { graph, task, max_context }))
    }
}

pub fn not_fetched(spec: &WeightSpec) -> SourceError {
    SourceError(format!("only the header of {} was fetched; run `soliton pull` on the model first", spec.name))
}
