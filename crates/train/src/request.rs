//! What a command asks for. `None` leaves a choice to the defaults.

use std::path::PathBuf;

use soliton_graph::Recipe;

use crate::data::Column;
use crate::{Fault, ProcessGroup, Schedule};

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Files and folders, which are read as one data set.
    pub data: Vec<PathBuf>,
    pub eval_data: Vec<PathBuf>,
    pub columns: Vec<Column>,
    /// The system message of records that have none.
    pub system: Option<String>,
    /// The folder of an adapter to start from.
    pub adapter: Option<PathBuf>,
    pub out: PathBuf,
    pub choices: Choices,
    pub memory: Memory,
    pub limits: Limits,
    /// Writes no checkpoint and no model.
    pub no_save: bool,
    /// Whether to export the checkpoint with the lowest held-out loss, or the last. `None` keeps an earlier choice.
    pub export_best: Option<bool>,
    /// The prompt of the samples, in place of one from the data.
    pub sample: Option<String>,
    pub fault: Option<Fault>,
    pub group: ProcessGroup,
}

/// What becomes the run's [`Settings`](crate::Settings).
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub steps: Option<u64>,
    pub epochs: Option<f64>,
    pub batch: Option<usize>,
    pub accumulate: Option<usize>,
    pub seq: Option<usize>,
    pub lr: Option<f64>,
    pub schedule: Option<Schedule>,
    pub warmup: Option<u64>,
    pub weight_decay: Option<f64>,
    pub clip: Option<f64>,
    pub seed: Option<u64>,
    pub lora: Option<usize>,
    pub lora_alpha: Option<f64>,
    pub lora_targets: Vec<String>,
    pub no_pack: bool,
    pub no_shuffle: bool,
    pub eval_split: Option<f64>,
    pub eval_every: Option<u64>,
    pub quant: Option<Recipe>,
    pub think: Option<bool>,
    pub beta: Option<f64>,
    pub undesirable_weight: Option<f64>,
}

/// How a step is fitted into the device's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// Whether the device has memory of its own, and is fast enough for large steps.
    pub gpu: bool,
    /// In bytes.
    pub gpu_memory: Option<u64>,
    pub micro_rows: Option<usize>,
    pub loss_rows: Option<usize>,
    pub recompute: Option<bool>,
}

/// When to save, and when to restart. None of them changes a bit of the result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub save_every: Option<u64>,
    pub restart_every: Option<u64>,
    /// Kernel compiles in one process.
    pub compile_budget: Option<u64>,
    /// Resident bytes of the process.
    pub memory_budget: Option<u64>,
}
