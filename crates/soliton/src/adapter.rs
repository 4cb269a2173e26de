//! Adapters that some of a model's sequences have, and others do not.

use std::path::Path;

use crate::{Error, Model, Result};

/// A LoRA adapter on a [`Model`]'s device, for [`Sequence::set_adapter`](crate::Sequence::set_adapter). Its memory is
/// freed with the last clone, and the last sequence that has it.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) inner: soliton_engine::Adapter,
    pub(crate) end_tokens: Vec<soliton_graph::TokenId>,
}

impl Model {
    /// Loads a PEFT adapter's folder beside the weights, which stay as they are. Sequences with different adapters, or
    /// with none, are decoded together. [`ModelBuilder::adapter`](crate::ModelBuilder::adapter) merges one instead.
    pub fn load_adapter(&self, folder: impl AsRef<Path>) -> Result<Adapter> {
        let (lora, end_tokens) = self.0.checkpoint.read_unmerged(folder.as_ref()).map_err(Error::checkpoint)?;
        Ok(Adapter { inner: self.0.engine.load_adapter(lora).map_err(Error::engine)?, end_tokens })
    }
}
