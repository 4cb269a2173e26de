//! How each of several models is opened, and what share of the memory it gets.

use std::path::Path;

use anyhow::{Result, ensure};
use soliton::sharing::{self, Memory};
use soliton_models::EncoderCheckpoint;
use soliton_server::{Catalog, Offer, Opened};

use super::adapters::Adapters;
use super::loader::{Flags, Share};
use super::offers::{self, Local};
use crate::flags::LoadFlags;
use crate::output::size;

/// Unless `--context` is given, each model's cache has this many positions, which its sequences share.
const POSITIONS: usize = 32 << 10;

pub struct Several {
    pub flags: LoadFlags,
    pub adapters: Adapters,
    pub max_batch: usize,
    pub memory: Memory,
    /// Whether `--cpu-memory` set the memory.
    pub is_capped: bool,
    /// `None` if only the command line's models are offered.
    pub local: Option<Local>,
    pub downloads: bool,
}

impl Several {
    fn encoder(&self, path: &Path) -> Result<Opened> {
        let (checkpoint, flags) = (EncoderCheckpoint::open(path, &mut |_| ())?, self.flags.clone());
        let bytes = self.memory.needed_by_encoder(&flags.builder(path), &checkpoint)?;
        let (needed, room) = (size(bytes), size(self.memory.bytes));
        ensure!(bytes <= self.memory.bytes, "it needs {needed}, and the server has {room}; give the server more");
        let start = move |checkpoint: &EncoderCheckpoint| {
            let builder = flags.builder(checkpoint.name.as_ref());
            sharing::start_encoder(&builder, checkpoint).map_err(|error| error.to_string())
        };
        Ok(Opened::Encoder { checkpoint: Box::new(checkpoint), start: Box::new(start), bytes })
    }

    /// One that does not fit with its cache gets all the memory, and loads as it would in a server of its own.
    fn language_model(&self, Offer { name, path, modelfile, .. }: &Offer, swapped: Option<&Path>) -> Result<Opened> {
        let mut loader = Flags::new(self.flags.clone(), None, self.max_batch);
        loader.adapter_memory = self.adapters.memory(name);
        let mut checkpoint = loader.open_latest(path, swapped).map_err(anyhow::Error::msg)?;
        checkpoint.follow(modelfile.clone().unwrap_or_default());
        let positions = self.flags.context.unwrap_or(POSITIONS);
        let context = positions.min(checkpoint.max_context);
        loader.flags.context = self.flags.context.map(|_| context);
        let needed = self.memory.needed_by(&loader.builder(path), &checkpoint, positions)?;
        if needed <= self.memory.bytes {
            loader.flags.context = Some(context);
            loader.share = Some(Share::Part(needed));
        } else if self.is_capped {
            loader.share = Some(Share::All(self.memory.bytes));
        }
        let bytes = needed.min(self.memory.bytes);
        Ok(Opened::Language { checkpoint: Box::new(checkpoint), loader: Box::new(loader), context, bytes })
    }
}

impl Catalog for Several {
    fn list(&self) -> Vec<Offer> {
        self.local.iter().flat_map(Local::list).collect()
    }

    fn find(&self, name: &str) -> Result<Option<Offer>, String> {
        self.local.as_ref().map_or(Ok(None), |local| local.find(name).map_err(|error| error.to_string()))
    }

    fn is_current(&self, offer: &Offer) -> bool {
        offers::is_current(offer)
    }

    fn may_download(&self, name: &str) -> bool {
        self.downloads && offers::is_id(name)
    }

    fn download(&self, name: &str) -> Result<Offer, String> {
        let local = self.local.as_ref().ok_or("only a server of the cache's models downloads")?;
        local.download(name).map_err(|error| error.to_string())
    }

    fn open(&self, offer: &Offer, swapped: Option<&Path>) -> Result<Opened, String> {
        let opened = match offer.summary.task {
            Some(_) => self.encoder(&offer.path),
            None => self.language_model(offer, swapped),
        };
        opened.map_err(|error| error.to_string())
    }
}
