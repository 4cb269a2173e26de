//! LoRA adapters: PEFT's folders, and merging one into a checkpoint's weights.

mod base;
mod baseline;
mod merge;
mod modules;
mod options;
mod read;
mod rounding;
mod uniform;
mod unmerged;
mod vocabulary;
mod write;

use std::collections::BTreeMap;

use soliton_graph::{TokenId, WeightId};

pub use self::base::AdapterSummary;
pub use self::baseline::Baseline;
pub use self::merge::Precision;
pub use self::rounding::Rounding;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before a module's name, and after it for each factor.
const PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// PEFT wraps a module once for each parameter that it adapts, and has this after the name of the first of two.
const INNER: &str = ".base_layer";
/// The first release of PEFT that lays out experts' factors as we do. Earlier ones exchange the two.
const EXPERTS_SINCE: [u32; 3] = [0, 19, 1];
/// After a module's name for the rows of `trainable_token_indices`. Despite the name, they replace the base's.
const TOKEN_ROWS: &str = ".token_adapter.trainable_tokens_delta";

const OTHER_BASE: &str = "give the model that the adapter was trained on";
const MERGE_WITH_PEFT: &str = "merge the adapter with PEFT's merge_and_unload, and use that model";

/// An adapter in the layout of one checkpoint's graph.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adapter {
    pub factors: Vec<Factors>,
    /// For the embedding's table and the head, which may be one weight.
    pub token_rows: BTreeMap<WeightId, TokenRows>,
}

/// Rows that replace a matrix's own, before any factors are added.
pub type TokenRows = BTreeMap<TokenId, Vec<f32>>;

/// Adds `alpha / rank` times `b · a` to a matrix. Both are row-major. In a stack, each expert has its own
/// columns of `a` and its own rows of `b`.
#[derive(Clone, Debug, PartialEq)]
pub struct Factors {
    pub weight: WeightId,
    pub rank: usize,
    pub alpha: f32,
    /// `rank` by the matrix's columns, for each expert.
    pub a: Vec<f32>,
    /// The matrix's rows by `rank`.
    pub b: Vec<f32>,
}

impl Factors {
    fn add_to(&self, row: usize, values: &mut [f32]) {
        let experts = self.a.len() / (self.rank * values.len());
        let expert = row * experts / (self.b.len() / self.rank);
        for (&b, a) in self.b[row * self.rank..].iter().zip(self.a.chunks(values.len()).skip(expert).step_by(experts)) {
            let b = b * self.scale();
            values.iter_mut().zip(a).for_each(|(value, a)| *value += b * a);
        }
    }

    fn scale(&self) -> f32 {
        self.alpha / self.rank as f32
    }
}
