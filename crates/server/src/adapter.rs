//! An adapter that requests name as a model. Its factors stay in host memory, so it outlasts its base's engine.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use soliton_engine::{Engine, Error};
use soliton_graph::Lora;
use soliton_models::Checkpoint;

use crate::chat::Chatter;
use crate::models::lock;

/// What is needed to add an adapter, or to add it again after a restart.
#[derive(Clone, Debug)]
pub struct AdapterSource {
    pub name: String,
    /// The name of its model.
    pub base: String,
    pub folder: PathBuf,
}

pub struct Adapter {
    id: u64,
    lora: Lora,
    /// If it has end tokens that its base has not.
    pub chatter: Option<Arc<Chatter>>,
    on_device: Arc<OnDevice>,
}

/// The adapters that one model's engine has. Each is loaded by the first request that needs it.
#[derive(Default)]
pub struct OnDevice {
    /// By [`Adapter::id`]. It is held only for moments.
    handles: Mutex<HashMap<u64, soliton_engine::Adapter>>,
    loading: Mutex<()>,
}

impl OnDevice {
    /// For an engine that is being unloaded.
    pub fn clear(&self) {
        lock(&self.handles).clear();
    }
}

impl Adapter {
    /// It blocks.
    pub fn read(
        source: &AdapterSource,
        mut base: Checkpoint,
        on_device: Arc<OnDevice>,
    ) -> soliton_models::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (lora, end_tokens) = base.read_unmerged(&source.folder)?;
        let has_more = end_tokens != base.end_tokens;
        base.end_tokens = end_tokens;
        let chatter = has_more.then(|| Chatter::new(&base)).transpose()?.map(Arc::new);
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), lora, chatter, on_device })
    }

    /// If it is loaded. The caller has a lease on the base.
    pub fn handle(&self) -> Option<soliton_engine::Adapter> {
        lock(&self.on_device.handles).get(&self.id).cloned()
    }

    /// It blocks.
    pub fn load(&self, engine: &Engine) -> Result<soliton_engine::Adapter, Error> {
        let _alone = lock(&self.on_device.loading);
        if let Some(handle) = self.handle() {
            return Ok(handle);
        }
        let handle = engine.load_adapter(self.lora.clone())?;
        engine.warm_up()?;
        lock(&self.on_device.handles).insert(self.id, handle.clone());
        Ok(handle)
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let _freed_after_the_lock = lock(&self.on_device.handles).remove(&self.id);
    }
}
