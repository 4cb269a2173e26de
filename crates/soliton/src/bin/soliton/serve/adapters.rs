//! `--adapter NAME=DIR`: which model each belongs to, and the memory that is kept for them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use soliton_models::AdapterSummary;
use soliton_server::AdapterSource;

use super::offers::Named;

/// On the CPU a number takes twice what it may in the file. A GPU rounds each adapter up.
const GROWTH: u64 = 2;
const SLACK_BYTES: u64 = 4 << 20;
/// For adapters that are added while serving.
pub const SPARE_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub struct Adapters {
    pub sources: Vec<AdapterSource>,
    /// What those of each base take.
    needs: HashMap<String, u64>,
    /// `--adapter-memory`.
    given: Option<u64>,
    spare: u64,
}

impl Adapters {
    /// `base_of` names the model for an adapter.
    pub fn new(
        named: &[Named],
        base_of: impl Fn(&AdapterSummary) -> Option<String>,
        given: Option<u64>,
        spare: u64,
    ) -> Result<Self> {
        let (mut sources, mut needs) = (Vec::new(), HashMap::new());
        for adapter in named {
            let (name, summary) = (adapter.name(), AdapterSummary::read(&adapter.path)?);
            let wanted = summary.base.as_deref().unwrap_or("a language model");
            let base =
                base_of(&summary).with_context(|| format!("the adapter {name} needs {wanted}; give it as MODEL"))?;
            *needs.entry(base.clone()).or_default() += GROWTH * summary.bytes + SLACK_BYTES;
            sources.push(AdapterSource { name, base, folder: adapter.path.clone() });
        }
        Ok(Self { sources, needs, given, spare })
    }

    /// What the model of this name keeps for adapters.
    pub fn memory(&self, base: &str) -> u64 {
        self.given.unwrap_or(self.needs.get(base).unwrap_or(&0) + self.spare)
    }
}
