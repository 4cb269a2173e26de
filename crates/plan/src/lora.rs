//! Adapters that rows bring with them. A plan has the steps for any adapter, and its factors are data.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use soliton_graph::{MAX_LORA_RANK, WeightId};

use crate::{BufferId, Element, Rms, Target};

/// The f32 words that a [`Shrink`] leaves for each row and part: room for the largest rank, and for a back end's notes.
pub const SHRUNK_WORDS: usize = MAX_LORA_RANK + 32;

/// `a · x`, for each weight of the linear step that follows, with each row's own adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct Shrink {
    pub input: BufferId,
    pub rms: Option<Rms>,
    pub weights: Vec<WeightId>,
    /// [`SHRUNK_WORDS`] for each weight, in the back end's own layout.
    pub out: BufferId,
}

impl Target {
    /// The target of a run in which some row may have an adapter. Added to bf16 projections, a small term would be lost.
    pub fn adapted_if(self, adapted: bool) -> Self {
        if adapted { Self { adapted, projections: Element::F32, ..self } } else { self }
    }
}

/// An adapter in one back end's form. Its memory is freed with the last clone.
#[derive(Clone)]
pub struct LoadedLora(Arc<dyn Any + Send + Sync>);

impl LoadedLora {
    pub fn new(factors: impl Any + Send + Sync) -> Self {
        Self(Arc::new(factors))
    }

    pub fn get<T: Any>(&self) -> &T {
        self.0.downcast_ref().expect("an adapter runs on the back end that loaded it")
    }
}

impl fmt::Debug for LoadedLora {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LoadedLora")
    }
}
