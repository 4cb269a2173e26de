//! A model's sizes and options, checked so that building its graph cannot fail.

pub mod bert;
mod experts;
pub mod gemma4;
pub mod gpt_oss;
pub mod granite;
mod keys;
pub mod mistral;
mod quantisation;
pub mod qwen3_5;
pub mod qwen3_moe;
mod wrapped;

use serde_json::{Value, json};
use soliton_graph::{Graph, Heads, MAX_HEAD_DIM, Recurrence};

pub use self::experts::{ExpertKeys, Experts};
pub use self::quantisation::quantised_format;
pub use self::wrapped::text_model;
use super::Family;
use crate::rope::{self, MAX_CONTEXT, Rope};
use crate::settings::Settings;
use crate::{Error, Result};

// Each limit is well above what the largest published dense model needs.
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_WIDTH: usize = 1 << 16;
const MAX_FFN: usize = 1 << 19;
const MAX_VOCAB: usize = 1 << 21;
const MAX_MATRIX: u64 = u32::MAX as u64;
const MAX_PARAMETERS: u64 = 1 << 40;

pub const LAYER_TYPES: &str = "layer_types";
const WINDOW: &str = "sliding_window";
const KEY_HEADS: &str = "num_key_value_heads";

/// How a family's `config.json` is read.
pub struct Schema {
    /// transformers' values for what a config leaves out, where they are not Llama's.
    defaults: fn() -> Value,
    /// What the family understands, beyond the keys that all do.
    keys: &'static [&'static str],
    kinds: &'static [LayerKind],
    /// The names that a config may give the FFN's activation.
    activation: &'static [&'static str],
    /// The key for [`Config::ffn`].
    ffn: &'static str,
    /// If the family can have experts. `options` reads them.
    pub experts: Option<ExpertKeys>,
    /// Takes the head size and the context.
    rope: fn(&Settings, usize, usize) -> Result<Rope>,
    /// Adds the family's own options.
    options: fn(&Settings, &mut Config) -> Result<()>,
}

pub(super) const LLAMA: Schema = Schema {
    defaults: || json!({}),
    keys: &["attention_bias", "mlp_bias"],
    kinds: &[LayerKind::Full],
    activation: &["silu", "swish"],
    ffn: "intermediate_size",
    experts: None,
    rope: rope::whole_heads,
    options: |_, _| Ok(()),
};

pub(super) const QWEN2: Schema = Schema {
    defaults: || json!({"max_position_embeddings": 32_768, "use_sliding_window": false}),
    // Its biases are as the first three say. transformers reads neither of the others.
    keys: &["attention_bias", "mlp_bias", "qkv_bias", "use_mrope", "dual_chunk_attention_config"],
    ..LLAMA
};

pub(super) const QWEN3: Schema = Schema {
    defaults: || json!({"max_position_embeddings": 32_768, "use_sliding_window": false, "head_dim": 128}),
    keys: &["attention_bias", "mlp_bias", "use_qk_norm", "qk_norm"],
    ..LLAMA
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerKind {
    /// Attention over the whole context.
    Full,
    Sliding,
    Recurrent,
}

impl LayerKind {
    /// Its entry in `layer_types`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
            Self::Recurrent => "linear_attention",
        }
    }
}

/// What the attention layers of one kind have in common.
#[derive(Clone)]
pub struct Attention {
    pub heads: Heads,
    pub rope: Rope,
    pub window: Option<usize>,
    /// Of the scores, if it is not the usual one.
    pub scale: Option<f32>,
}

#[derive(Clone)]
pub struct Config {
    pub family: &'static Family,
    pub vocab: usize,
    pub width: usize,
    /// The channels of the FFN that every token takes, if there is one.
    pub ffn: usize,
    pub experts: Option<Experts>,
    pub layers: Vec<LayerKind>,
    pub eps: f32,
    /// The positions that the model was made for. See [`Self::max_context`].
    pub context: usize,
    /// Whether the head is the embedding table.
    pub tied: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    // These three describe each kind of layer.
    pub full: Attention,
    pub sliding: Option<Attention>,
    pub recurrence: Option<Recurrence>,
    // Each of these is one family's.
    pub gemma4: Option<gemma4::Options>,
    pub granite: Option<granite::Multipliers>,
    pub query_scaling: Option<mistral::QueryScaling>,
    /// Adds an MTP layer to the model's graph, if the family has one.
    pub add_mtp: Option<fn(&mut Graph, &Config)>,
    /// Whether [`Self::graph`] has that layer.
    pub with_mtp: bool,
}

impl Config {
    /// Reads the `config.json` of a [`text_model`].
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        quantised_format(settings)?;
        let family = Family::of(settings)?;
        let settings = &with_defaults(settings, (family.schema.defaults)());
        let width = size(settings, "hidden_size", MAX_WIDTH)?;
        let layers = layer_kinds(settings, family.schema.kinds)?;
        let heads = heads(settings, width)?;
        let context = settings.count("max_position_embeddings", 1..=MAX_CONTEXT)?.unwrap_or(2048);
        let rope = (family.schema.rope)(settings, heads.dim, context)?;
        let mut config = Self {
            family,
            vocab: size(settings, "vocab_size", MAX_VOCAB)?,
            width,
            ffn: size(settings, family.schema.ffn, MAX_FFN)?,
            experts: None,
            layers,
            eps: settings.number("rms_norm_eps", 1e-30..=1.0)?.unwrap_or(1e-6) as f32,
            context: rope.context,
            tied: settings.flag("tie_word_embeddings", false)?,
            attention_bias: settings.flag("attention_bias", false)?,
            mlp_bias: settings.flag("mlp_bias", false)?,
            full: Attention { heads, rope, window: None, scale: None },
            sliding: None,
            recurrence: None,
            gemma4: None,
            granite: None,
            query_scaling: None,
            add_mtp: None,
            with_mtp: false,
        };
        (family.schema.options)(settings, &mut config)?;
        keys::refuse_other_equations(settings, &config)?;
        config.refuse_absurd_totals(settings)?;
        Ok(config)
    }

    pub fn graph(&self) -> Graph {
        let mut graph = Graph::new();
        (self.family.equations)(&mut graph, self);
        if let Some(add_mtp) = self.add_mtp.filter(|_| self.with_mtp) {
            add_mtp(&mut graph, self);
        }
        graph
    }

    /// The positions for which the graph has the model's equations.
    pub fn max_context(&self) -> usize {
        self.query_scaling.map_or(self.context, |scaling| scaling.start.min(self.context))
    }

    pub fn attention(&self, kind: LayerKind) -> &Attention {
        self.sliding.as_ref().filter(|_| kind == LayerKind::Sliding).unwrap_or(&self.full)
    }

    /// How many each layer has, or 1.
    pub fn expert_count(&self) -> usize {
        self.experts.map_or(1, |experts| experts.routing.experts)
    }

    fn refuse_absurd_totals(&self, settings: &Settings) -> Result<()> {
        let graph = self.graph();
        let mut total = 0;
        for weight in graph.weights() {
            let numbers = weight.rows as u64 * weight.columns as u64;
            if numbers > MAX_MATRIX {
                let problem = format!("{} would hold {numbers} numbers, over the limit of {MAX_MATRIX}", weight.name);
                return Err(Error::file(settings.path(), format!("{problem}; check the sizes")));
            }
            total += numbers;
        }
        if total > MAX_PARAMETERS {
            let problem = format!("describes {total} parameters, over the limit of {MAX_PARAMETERS}; check the sizes");
            return Err(Error::file(settings.path(), problem));
        }
        Ok(())
    }
}

fn with_defaults(settings: &Settings, defaults: Value) -> Settings {
    let mut filled = settings.clone();
    for (key, default) in defaults.as_object().expect("defaults are an object") {
        // As null, these two mean no window, and a key head for each query head.
        let is_stated = settings.value(key).is_some() || [WINDOW, KEY_HEADS].contains(&&**key) && settings.has(key);
        if !is_stated {
            filled.set(key, default.clone());
        }
    }
    filled
}

fn size(settings: &Settings, key: &str, max: usize) -> Result<usize> {
    settings.count(key, 1..=max)?.ok_or_else(|| settings.missing(key))
}

fn heads(settings: &Settings, width: usize) -> Result<Heads> {
    let query = size(settings, "num_attention_heads", MAX_HEADS)?;
    resized(settings, Heads { query, kv: query, dim: width / query }, [KEY_HEADS, "head_dim"])
}

/// `heads`, with the count of key heads and the head size that are under these keys, if any are.
fn resized(settings: &Settings, heads: Heads, [kv_key, dim_key]: [&str; 2]) -> Result<Heads> {
    let kv = settings.count(kv_key, 1..=MAX_HEADS)?.unwrap_or(heads.kv);
    if !heads.query.is_multiple_of(kv) {
        return Err(settings.invalid(kv_key, format!("a divisor of num_attention_heads ({})", heads.query)));
    }
    let dim = settings.count(dim_key, 1..=MAX_WIDTH)?.unwrap_or(heads.dim);
    if !(2..=MAX_HEAD_DIM).contains(&dim) || !dim.is_multiple_of(2) {
        let size = format!("the head size (\"{dim_key}\", or the width over the heads) is {dim}");
        return Err(Error::unsupported(settings.path(), format!("{size}, but must be even, from 2 to {MAX_HEAD_DIM}")));
    }
    Ok(Heads { kv, dim, ..heads })
}

/// Those that the config lists, or else full attention throughout.
fn layer_kinds(settings: &Settings, known: &[LayerKind]) -> Result<Vec<LayerKind>> {
    let layers = size(settings, "num_hidden_layers", MAX_LAYERS)?;
    let kind = |name: &String| {
        let kind = known.iter().copied().find(|kind| kind.name() == name);
        kind.ok_or_else(|| {
            settings.unsupported(LAYER_TYPES, format!("{} layers are not supported", name.escape_debug()))
        })
    };
    let names: Option<Vec<String>> = settings.get(LAYER_TYPES, "a list of names")?;
    let listed = names.map(|names| names.iter().map(kind).collect::<Result<Vec<_>>>()).transpose()?;
    match listed.filter(|_| known.len() > 1) {
        None => Ok(vec![LayerKind::Full; layers]),
        Some(kinds) if kinds.len() == layers => Ok(kinds),
        Some(_) => Err(settings.invalid(LAYER_TYPES, format!("a list with an entry for each of {layers} layers"))),
    }
}

/// If the config lists no kinds, makes each layer `other`, but for the last of every `interval`.
fn alternate_unless_listed(settings: &Settings, config: &mut Config, other: LayerKind, interval: usize) {
    if settings.value(LAYER_TYPES).is_none() {
        for (kind, number) in config.layers.iter_mut().zip(1_usize..) {
            *kind = if number.is_multiple_of(interval) { LayerKind::Full } else { other };
        }
    }
}
