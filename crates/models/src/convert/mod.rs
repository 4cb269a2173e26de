//! Writing a checkpoint as a GGUF file or a safetensors folder.

mod destination;
mod folder;
mod metadata;
pub mod pairing;
mod sink;
mod to_gguf;
mod to_safetensors;
mod vocabulary;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::Path;

use soliton_graph::{Format, Pairing, Recipe, WeightRole};

use self::destination::Destination;
use self::sink::Watcher;
use crate::family::Config;
use crate::{ChatTemplate, Checkpoint, Error, Result, Tokenizer};

/// A conversion whose destination has been checked, so that a wrong one is known before a model is downloaded.
pub struct Conversion {
    destination: Destination,
    recipe: Option<Recipe>,
}

impl Conversion {
    /// `out` is a GGUF file if it ends in `.gguf`, and otherwise a folder. It must not exist, or be an empty folder.
    pub fn new(out: &Path, recipe: Option<Recipe>) -> Result<Self> {
        let destination = Destination::new(out)?;
        if let Some(recipe) = recipe.filter(|_| !destination.is_gguf()) {
            let problem = format!("a safetensors folder cannot hold {} blocks", recipe.name());
            return Err(Error::unsupported(out, format!("{problem}; write a .gguf file, or leave out --quant")));
        }
        Ok(Self { destination, recipe })
    }

    /// Returns the bytes of the file that holds the weights. `progress` gets the bytes of them written so far, and in
    /// all; it may break off. Unless this succeeds, nothing is left behind.
    pub fn run(self, mut checkpoint: Checkpoint, progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>) -> Result<u64> {
        if checkpoint.random_weights {
            tracing::warn!("{} is a bare config, so the weights are random: good only for benchmarks", checkpoint.name);
        }
        checkpoint.include_any_mtp();
        // This comes first, since a quantised block may straddle two heads.
        let wanted = if self.destination.is_gguf() { Pairing::Tiled } else { Pairing::Grouped };
        checkpoint.weights = pairing::paired(&checkpoint, wanted);
        if let Some(recipe) = self.recipe {
            checkpoint.quantise(recipe)?;
        }
        let watcher = Watcher { shown: self.destination.path(), progress };
        self.destination.fill(|draft| {
            let written = if self.destination.is_gguf() {
                to_gguf::write(&checkpoint, self.recipe, draft, watcher)
            } else {
                folder::write(&checkpoint, draft, watcher)
            };
            checkpoint.weights.check_files()?;
            written
        })
    }
}

impl Checkpoint {
    /// Makes `folder` as transformers loads it, with the same bytes for the same weights. It is not atomic.
    pub fn export(&self, folder: &Path) -> Result<()> {
        let mut grouped = self.clone();
        grouped.weights = pairing::paired(self, Pairing::Grouped);
        let progress = &mut |_, _| ControlFlow::Continue(());
        let written = folder::write(&grouped, folder, Watcher { shown: folder, progress });
        self.weights.check_files()?;
        written.map(drop)
    }
}

fn config(checkpoint: &Checkpoint) -> Result<Config> {
    Ok(Config { with_mtp: checkpoint.graph.has_mtp(), ..Config::from_settings(checkpoint.settings()?)? })
}

/// The parts that a model can lack. One that is there but unusable is an error, since it would be lost.
fn text_parts(checkpoint: &Checkpoint) -> Result<(Option<&Tokenizer>, Option<&ChatTemplate>)> {
    fn optional<T>(part: Result<T>) -> Result<Option<T>> {
        match part {
            Err(Error::NotFound(_)) => Ok(None),
            part => part.map(Some),
        }
    }
    let tokenizer = optional(checkpoint.tokenizer())?;
    if tokenizer.is_none() && !checkpoint.random_weights {
        tracing::warn!("{} has no tokenizer, so neither will its copy", checkpoint.name);
    }
    Ok((tokenizer, optional(checkpoint.chat_template())?))
}

/// The format of the matrices, if they all have the same one. MXFP4 does not count, since bf16 holds it exactly.
fn matrix_format(checkpoint: &Checkpoint) -> Result<Option<Format>> {
    let mut formats = BTreeSet::new();
    for spec in checkpoint.graph.weights().iter().filter(|spec| spec.role == WeightRole::Matrix) {
        formats.insert(checkpoint.weights.format(spec)?);
    }
    formats.remove(&Format::Mxfp4);
    Ok(formats.pop_first().filter(|_| formats.is_empty()))
}

/// Whether there are experts, and all of them are MXFP4.
fn has_mxfp4_experts(checkpoint: &Checkpoint) -> Result<bool> {
    let mut formats = BTreeSet::new();
    for (weight, _) in checkpoint.graph.expert_stacks() {
        formats.insert(checkpoint.weights.format(checkpoint.graph.weight(weight))?);
    }
    Ok(formats == [Format::Mxfp4].into())
}
