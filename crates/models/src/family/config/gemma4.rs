//! What Gemma 4's config adds. Its usual keys describe the sliding layers, and others the full ones.

use serde_json::{Value, json};
use soliton_graph::Heads;

use super::{
    Attention, Config, ExpertKeys, KEY_HEADS, LayerKind, MAX_VOCAB, MAX_WIDTH, Schema, WINDOW, alternate_unless_listed,
    resized, size,
};
use crate::Result;
use crate::rope::{self, Rope};
use crate::settings::Settings;

pub const CAP: &str = "final_logit_softcapping";
pub const SHARED_LAYERS: &str = "num_kv_shared_layers";
pub const INPUT_WIDTH: &str = "hidden_size_per_layer_input";
pub const INPUT_VOCAB: &str = "vocab_size_per_layer_input";
pub const VALUES_FROM_KEYS: &str = "attention_k_eq_v";
pub const DOUBLE_WIDE: &str = "use_double_wide_mlp";
pub const HAS_EXPERTS: &str = "enable_moe_block";
const EXPERTS: ExpertKeys = ExpertKeys { chosen: "top_k_experts", ..ExpertKeys::QWEN };
/// The full layers' key heads and head size, as published.
pub const FULL_HEADS: [&str; 2] = ["num_global_key_value_heads", "global_head_dim"];
/// transformers saves those here, for each layer, by its number.
const PER_LAYER: &str = "per_layer_config";
const BIDIRECTIONAL: &str = "use_bidirectional_attention";

pub(in crate::family) const SCHEMA: Schema = Schema {
    defaults: || defaults(131_072, 512, 256),
    keys: &[
        "attention_bias",
        WINDOW,
        CAP,
        SHARED_LAYERS,
        INPUT_WIDTH,
        INPUT_VOCAB,
        VALUES_FROM_KEYS,
        PER_LAYER,
        BIDIRECTIONAL,
        HAS_EXPERTS,
    ],
    kinds: &[LayerKind::Full, LayerKind::Sliding],
    activation: &["gelu_pytorch_tanh", "gelu_new"],
    ffn: "intermediate_size",
    experts: Some(EXPERTS),
    rope: |settings, head_dim, context| rope_of(settings, LayerKind::Sliding, head_dim, context),
    options,
};

pub(in crate::family) const UNIFIED: Schema = Schema { defaults: || defaults(262_144, 1024, 0), ..SCHEMA };

fn defaults(context: usize, window: usize, input_width: usize) -> Value {
    json!({
        "max_position_embeddings": context,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "tie_word_embeddings": true,
        WINDOW: window,
        INPUT_WIDTH: input_width,
        INPUT_VOCAB: 262_144,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, rope::SHARE: 0.25},
        },
    })
}

#[derive(Clone)]
pub struct Options {
    /// How many layers have keys and values of their own. They come first.
    pub caching_layers: usize,
    /// Whether the others have FFNs of twice the width.
    double_wide: bool,
    /// Whether a full layer takes its values from its keys' projection.
    pub values_from_keys: bool,
    pub layer_inputs: Option<LayerInputs>,
    /// Of the logits.
    pub cap: Option<f32>,
}

/// The shape of each layer's own embedding.
#[derive(Clone, Copy)]
pub struct LayerInputs {
    pub vocab: usize,
    pub width: usize,
}

impl Options {
    /// The layer whose cache `layer` reads, if it has none: the last of its kind that has one.
    pub fn cache_source(&self, kinds: &[LayerKind], layer: usize) -> Option<usize> {
        let last = kinds[..self.caching_layers].iter().rposition(|&kind| kind == kinds[layer]);
        last.filter(|_| layer >= self.caching_layers)
    }

    pub fn channels(&self, usual: usize, layer: usize) -> usize {
        if self.double_wide && layer >= self.caching_layers { 2 * usual } else { usual }
    }
}

impl Config {
    pub fn gemma4(&self) -> &Options {
        self.gemma4.as_ref().expect("the family reads its options")
    }
}

/// The published checkpoints have keys and values for the layers that read another's.
pub fn unused_tensors(config: &Config) -> Vec<String> {
    let names =
        |layer| ["k_proj", "v_proj", "k_norm"].map(|part| format!("model.layers.{layer}.self_attn.{part}.weight"));
    (config.gemma4().caching_layers..config.layers.len()).flat_map(names).collect()
}

fn options(settings: &Settings, config: &mut Config) -> Result<()> {
    if settings.text(BIDIRECTIONAL)?.is_some_and(|tokens| tokens != "vision") {
        return Err(settings.unsupported(BIDIRECTIONAL, "only causal attention is supported"));
    }
    alternate_unless_listed(settings, config, LayerKind::Sliding, 6);
    let layers = config.layers.len();
    // As in transformers, whatever the list says.
    config.layers[layers - 1] = LayerKind::Full;

    let options = Options {
        caching_layers: layers - settings.count(SHARED_LAYERS, 0..=layers - 1)?.unwrap_or(0),
        double_wide: settings.flag(DOUBLE_WIDE, false)?,
        values_from_keys: settings.flag(VALUES_FROM_KEYS, false)?,
        layer_inputs: layer_inputs(settings, config.vocab)?,
        cap: settings.number(CAP, 1e-3..=1e6)?.map(|cap| cap as f32),
    };
    if (options.caching_layers..layers).any(|layer| options.cache_source(&config.layers, layer).is_none()) {
        return Err(settings.invalid(SHARED_LAYERS, "such that a layer of each kind has keys and values of its own"));
    }

    let window = Some(size(settings, WINDOW, u32::MAX as usize)?);
    let sliding = Attention { window, scale: Some(1.0), ..config.full.clone() };
    let heads = full_heads(settings, config, options.values_from_keys)?;
    let rope = rope_of(settings, LayerKind::Full, heads.dim, config.context)?;
    config.full = Attention { heads, rope, window: None, scale: Some(1.0) };
    config.sliding = Some(sliding);
    config.gemma4 = Some(options);
    if settings.flag(HAS_EXPERTS, false)? {
        config.experts = Some(EXPERTS.read(settings, true)?);
    }
    Ok(())
}

fn layer_inputs(settings: &Settings, tokens: usize) -> Result<Option<LayerInputs>> {
    let Some(width @ 1..) = settings.count(INPUT_WIDTH, 0..=MAX_WIDTH)? else { return Ok(None) };
    let vocab = settings.count(INPUT_VOCAB, tokens..=MAX_VOCAB)?.ok_or_else(|| settings.missing(INPUT_VOCAB))?;
    Ok(Some(LayerInputs { vocab, width }))
}

/// `config` still has the heads of the usual keys.
fn full_heads(settings: &Settings, config: &Config, values_from_keys: bool) -> Result<Heads> {
    let usual = config.full.heads;
    if settings.value(PER_LAYER).is_none() {
        let heads = resized(settings, usual, FULL_HEADS)?;
        return Ok(if values_from_keys { heads } else { Heads { kv: usual.kv, ..heads } });
    }
    let section = settings.section(PER_LAYER)?;
    let mut heads = vec![usual; config.layers.len()];
    for (number, _) in section.entries() {
        let own = section.section(number)?;
        if let Some((key, _)) = own.entries().find(|(key, _)| ![KEY_HEADS, "head_dim"].contains(&key.as_str())) {
            return Err(own.unsupported(key, "only a layer's key heads and head size may be its own"));
        }
        let layer = number.parse().ok().and_then(|layer: usize| heads.get_mut(layer));
        let layer = layer.ok_or_else(|| settings.invalid(PER_LAYER, "an object whose keys are layers' numbers"))?;
        *layer = resized(&own, usual, [KEY_HEADS, "head_dim"])?;
    }
    let full = heads[heads.len() - 1];
    let expected = config.layers.iter().map(|&kind| if kind == LayerKind::Full { full } else { usual });
    if !expected.eq(heads) {
        return Err(settings.unsupported(PER_LAYER, "the layers of one kind must have the same heads"));
    }
    Ok(full)
}

fn rope_of(settings: &Settings, kind: LayerKind, head_dim: usize, context: usize) -> Result<Rope> {
    if settings.value("rope_scaling").is_some() {
        return Err(settings.unsupported("rope_scaling", "this family takes RoPE's settings from \"rope_parameters\""));
    }
    rope::of_layer_kind(&settings.section("rope_parameters")?.section(kind.name())?, head_dim, context)
}
