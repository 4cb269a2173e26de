//! Opening and starting one language model, as the flags say.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use soliton::{ModelBuilder, internal, sharing};
use soliton_engine::{Ahead, Engine};
use soliton_models::{Baseline, Checkpoint};
use soliton_server::Loader;

use crate::flags::{LoadFlags, with};

/// Bytes of a memory that several models share.
#[derive(Clone, Copy)]
pub enum Share {
    Part(u64),
    /// All of `--cpu-memory`.
    All(u64),
}

pub struct Flags {
    pub flags: LoadFlags,
    pub share: Option<Share>,
    pub adapter_memory: u64,
    /// The adapter to merge.
    merged: Option<PathBuf>,
    baseline: Mutex<Option<Baseline>>,
    max_batch: usize,
}

impl Flags {
    pub fn new(flags: LoadFlags, merged: Option<PathBuf>, max_batch: usize) -> Self {
        Self { flags, share: None, adapter_memory: 0, merged, baseline: Mutex::default(), max_batch }
    }

    pub fn builder(&self, model: &Path) -> ModelBuilder {
        let builder = with(self.flags.builder(model), self.merged.as_ref(), ModelBuilder::adapter);
        let builder = builder.adapter_memory(self.adapter_memory);
        match self.share {
            // No other model can use a share's spare pages.
            Some(Share::Part(bytes)) if self.flags.prefix_cache.is_none() => {
                sharing::within(builder.prefix_cache(bytes), bytes)
            }
            Some(Share::Part(bytes) | Share::All(bytes)) => sharing::within(builder, bytes),
            None => builder,
        }
    }

    /// `model`, with any weights that were swapped in. A run's first checkpoint may have been pruned since.
    pub fn open_latest(&self, model: &Path, swapped: Option<&Path>) -> Result<Checkpoint, String> {
        let Some(path) = swapped else { return self.open(model) };
        let first = self.open(model);
        let latest = self.open(path)?;
        match first {
            Ok(mut first) => {
                first.add_end_tokens(&latest.end_tokens);
                (first.graph, first.weights) = (latest.graph, latest.weights);
                Ok(first)
            }
            Err(error) => {
                tracing::warn!("the template and the defaults are now those of {}: {error}", path.display());
                Ok(latest)
            }
        }
    }
}

impl Loader for Flags {
    fn open(&self, path: &Path) -> Result<Checkpoint, String> {
        let mut baseline = self.baseline.lock().unwrap_or_else(PoisonError::into_inner);
        internal::open_swappable(&mut self.builder(path), &mut baseline).map_err(|error| error.to_string())
    }

    fn start(&self, checkpoint: &Checkpoint) -> Result<Engine, String> {
        let builder = self.builder(checkpoint.name.as_ref()).max_batch(self.max_batch);
        let engine = internal::start(internal::building_ahead(builder, Ahead::Everything), checkpoint);
        // The engine knows only one flag that caps its memory.
        let engine = engine.map_err(|error| match self.share {
            Some(Share::All(_)) => error.to_string().replace("--gpu-memory", "--cpu-memory"),
            _ => error.to_string(),
        })?;
        engine.warm_up().map_err(|error| error.to_string())?;
        Ok(engine)
    }
}
