//! Adapters that sequences bring with them, and the memory that they take.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use soliton_plan::LoadedLora;

use crate::error::size;
use crate::{Error, Settings};

/// A LoRA adapter on one engine's device. Its memory is freed with the last clone, and the last sequence that has it.
#[derive(Clone, Debug)]
pub struct Adapter(Arc<Held>);

#[derive(Debug)]
struct Held {
    /// No other adapter of the process has had it, so it can stand for this one in the prefix cache.
    id: u64,
    bytes: u64,
    lora: LoadedLora,
    /// Tells its engine from others.
    owner: Arc<()>,
}

impl Adapter {
    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn lora(&self) -> &LoadedLora {
        &self.0.lora
    }

    pub(crate) fn belongs_to(&self, owner: &Arc<()>) -> bool {
        Arc::ptr_eq(&self.0.owner, owner)
    }
}

/// Those that one engine has loaded.
pub(crate) struct Adapters {
    loaded: Vec<Weak<Held>>,
    /// The most bytes that they may have together, if memory has a cap.
    limit: Option<u64>,
    pub owner: Arc<()>,
}

impl Adapters {
    pub fn new(settings: &Settings) -> Self {
        Self { loaded: Vec::new(), limit: settings.memory_cap.map(|_| settings.adapter_bytes), owner: Arc::default() }
    }

    /// Whether there has ever been one.
    pub fn are_in_use(&self) -> bool {
        !self.loaded.is_empty()
    }

    pub fn add(&mut self, bytes: u64, load: impl FnOnce() -> Result<LoadedLora, Error>) -> Result<Adapter, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let held: u64 = self.loaded.iter().filter_map(Weak::upgrade).map(|held| held.bytes).sum();
        if let Some(limit) = self.limit.filter(|&limit| held + bytes > limit) {
            return Err(Error::OutOfMemory(format!(
                "the adapter needs {}, and others have {} of the {} that is kept for adapters; \
                 remove one, or start again with a larger --adapter-memory",
                size(bytes),
                size(held),
                size(limit)
            )));
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let adapter = Arc::new(Held { id, bytes, lora: load()?, owner: Arc::clone(&self.owner) });
        self.loaded.retain(|held| held.strong_count() > 0);
        self.loaded.push(Arc::downgrade(&adapter));
        Ok(Adapter(adapter))
    }
}
