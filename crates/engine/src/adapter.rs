//! Adapters that sequences bring with them, and the memory that they take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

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
    lora: LoadedLora,
    /// Declared last, so that the bytes count until the device has freed them.
    charge: Charge,
}

/// The bytes that one engine's adapters have, which also tells it from other engines. They guard no other data.
pub(crate) type Account = Arc<AtomicU64>;

#[derive(Debug)]
struct Charge {
    bytes: u64,
    account: Account,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Adapter {
    pub fn bytes(&self) -> u64 {
        self.0.charge.bytes
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn lora(&self) -> &LoadedLora {
        &self.0.lora
    }

    pub(crate) fn belongs_to(&self, account: &Account) -> bool {
        Arc::ptr_eq(&self.0.charge.account, account)
    }
}

/// Those that one engine has loaded.
pub(crate) struct Adapters {
    /// Whether there has ever been one.
    pub are_in_use: bool,
    /// The most bytes that they may have together, if memory has a cap.
    limit: Option<u64>,
    pub account: Account,
}

impl Adapters {
    pub fn new(settings: &Settings) -> Self {
        Self { are_in_use: false, limit: settings.memory_cap.map(|_| settings.adapter_bytes), account: Arc::default() }
    }

    pub fn add(&mut self, bytes: u64, load: impl FnOnce() -> Result<LoadedLora, Error>) -> Result<Adapter, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let held = self.account.load(Ordering::Relaxed);
        if let Some(limit) = self.limit.filter(|&limit| held + bytes > limit) {
            return Err(Error::OutOfMemory(format!(
                "the adapter needs {}, and others have {} of the {} that is kept for adapters; \
                 remove one, or start again with a larger --adapter-memory",
                size(bytes),
                size(held),
                size(limit)
            )));
        }
        let (id, lora) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), load()?);
        self.account.fetch_add(bytes, Ordering::Relaxed);
        self.are_in_use = true;
        Ok(Adapter(Arc::new(Held { id, lora, charge: Charge { bytes, account: Arc::clone(&self.account) } })))
    }
}
