//! A checkpoint's layer for multi-token prediction. It is opened only when it is asked for, so a model whose layer is
//! damaged still runs without it.

use std::path::Path;
use std::sync::Arc;

use soliton_graph::{Format, SourceError, SourceFile, Tensor, TensorSource, WeightSpec};

use crate::family::Config;
use crate::layout;
use crate::{Checkpoint, Error, Result};

/// The names of the layer's slots, and of its safetensors, start so.
pub const SCOPE: &str = "mtp.";
/// The key of `config.json` that counts such layers.
pub const LAYERS: &str = "mtp_num_hidden_layers";

type Open = dyn Fn(&Config) -> Result<Arc<dyn TensorSource>> + Send + Sync;

#[derive(Clone)]
pub struct Mtp {
    config: Config,
    /// Gives a source of the layer's slots.
    open: Arc<Open>,
}

impl Mtp {
    /// If the family has such a layer.
    pub fn new(
        config: &Config,
        open: impl Fn(&Config) -> Result<Arc<dyn TensorSource>> + Send + Sync + 'static,
    ) -> Option<Self> {
        config.add_mtp.map(|_| Self { config: Config { with_mtp: true, ..config.clone() }, open: Arc::new(open) })
    }
}

/// The layer's share of [`layout::tensors`].
pub fn tensors(config: &Config) -> Vec<WeightSpec> {
    let all = layout::tensors(&Config { with_mtp: true, ..config.clone() });
    all.into_iter().filter(|spec| spec.name.starts_with(SCOPE)).collect()
}

pub fn absent(model: &Path) -> Error {
    Error::not_found(model, "has no MTP layer")
}

impl Checkpoint {
    /// Adds the MTP layer to the graph and the weights. It comes after any adapter, and before any quantisation. If
    /// there is none, the error is [`Error::NotFound`].
    pub fn include_mtp(&mut self) -> Result<()> {
        if self.graph.has_mtp() {
            return Ok(());
        }
        let Mtp { config, open } = self.mtp.as_ref().ok_or_else(|| absent(self.name.as_ref()))?;
        let layer = open(config)?;
        config.add_mtp.expect("the family has such a layer")(&mut self.graph, config);
        self.weights = Arc::new(Joined { model: self.weights.clone(), layer });
        Ok(())
    }

    /// What any layer would add to every step, even one with no guess, as a share of the model's weights: it has to keep
    /// its cache current.
    pub fn mtp_upkeep(&self) -> f64 {
        let Some(Mtp { config, .. }) = &self.mtp else { return 0.0 };
        let heads = config.full.heads;
        let added = config.width * (2 * config.width + (heads.query + 2 * heads.kv) * heads.dim);
        added as f64 / self.graph.weights().iter().map(|spec| spec.rows * spec.columns).sum::<usize>() as f64
    }

    /// As [`Self::include_mtp`], if there is a layer. One that cannot be used gets a warning.
    pub fn include_any_mtp(&mut self) {
        match self.include_mtp() {
            Ok(()) | Err(Error::NotFound(_)) => {}
            Err(error) => tracing::warn!("going on without the MTP layer: {error}"),
        }
    }
}

struct Joined {
    model: Arc<dyn TensorSource>,
    layer: Arc<dyn TensorSource>,
}

impl Joined {
    fn holder(&self, spec: &WeightSpec) -> &dyn TensorSource {
        if spec.name.starts_with(SCOPE) { &*self.layer } else { &*self.model }
    }
}

impl TensorSource for Joined {
    fn format(&self, spec: &WeightSpec) -> std::result::Result<Format, SourceError> {
        self.holder(spec).format(spec)
    }

    fn tensor(&self, spec: &WeightSpec) -> std::result::Result<Tensor, SourceError> {
        self.holder(spec).tensor(spec)
    }

    fn files(&self) -> Vec<Arc<dyn SourceFile>> {
        [self.model.files(), self.layer.files()].concat()
    }
}
