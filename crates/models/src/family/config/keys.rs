//! Refusing what a config asks for and the family's equations lack.
//!
//! Tools leave all kinds of keys in a config, so one that is not understood is judged by the words in its name.

use serde_json::Value;

use super::{Config, LAYER_TYPES, MAX_LAYERS, WINDOW};
use crate::settings::Settings;
use crate::{Result, rope};

/// What every family reads, of the keys that the words below would match.
const UNDERSTOOD: [&str; 12] = [
    "num_attention_heads",
    "rms_norm_eps",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    rope::SHARE,
    "hidden_act",
    "hidden_activation",
    "is_causal",
    WINDOW,
    "use_sliding_window",
    "max_window_layers",
];

/// A key with one of these in its name is about the equations.
#[rustfmt::skip]
const EQUATION_WORDS: &[&str] = &[
    "attention", "attn", "qk", "qkv", "kv", "sink", "sinks", "window", "sliding", "causal", "bidirectional",
    "rope", "rotary", "nope", "alibi", "position_embedding",
    "norm", "layernorm", "normalization", "bias", "gate", "act", "activation", "swiglu", "residual", "per_layer",
    "logit", "logits", "softcap", "softcapping", "cap", "clip", "clamp",
    "scale", "scaling", "scalar", "multiplier", "mup", "moe",
];

/// The same for a mixture of experts.
const MIXTURE_WORDS: &[&str] =
    &["expert", "experts", "router", "routing", "routed", "topk", "scoring", "group", "dense"];

/// Other families' names for a mixture's sizes, which must agree with its own.
const COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];
const CHOSEN: [&str; 3] = ["num_experts_per_tok", "experts_per_token", "top_k_experts"];
const CHANNELS: [&str; 1] = ["expert_intermediate_size"];

/// With one of these too, it is about training, a choice of kernel, the outputs to keep, or a part that is not run.
#[rustfmt::skip]
const HARMLESS_WORDS: &[&str] = &[
    "dropout", "pdrop", "init", "initializer", "loss", "grad", "gradient", "lr", "train", "training", "checkpointing",
    "flash", "implementation", "impl", "fused", "fuse", "fusion", "fp32", "dtype", "cache",
    "output_attentions", "mechanism", "axis", "scan", "return", "keep", "token", "id", "version", "path",
    "vision", "visual", "image", "video", "audio", "mm", "mtp", "output_router_logits", "jitter",
    // Other libraries' names for a size that the config also has under transformers' name.
    "eps", "epsilon", "heads",
];

/// A key with one of these changes nothing at 1.
const FACTOR_WORDS: &[&str] =
    &["scale", "scaling", "multiplier", "factor", "group", "pct", "percent", "percentage", "fraction"];

/// Switches for what every family does.
const ALWAYS_ON: [&str; 5] = ["use_rope", "use_rms_norm", "rms_norm", "scale_attn_weights", "causal"];

/// Names for what every family does.
const USUAL_VALUES: [&str; 10] =
    ["rope", "rotary", "rmsnorm", "rms_norm", "swiglu", "silu", "softmax", "greedy", "default", "none"];

/// For a family that has none.
pub fn refuse_experts(settings: &Settings) -> Result<()> {
    for key in ["enable_moe_block", "num_experts", "num_local_experts", "n_routed_experts"] {
        if settings.value(key).is_some_and(|experts| experts != 0 && experts != false) {
            return Err(settings.unsupported(key, "this family's mixtures of experts are not supported"));
        }
    }
    Ok(())
}

/// Ignoring any of these would give wrong tokens.
pub fn refuse_other_equations(settings: &Settings, config: &Config) -> Result<()> {
    let schema = &config.family.schema;
    if schema.experts.is_none() {
        refuse_experts(settings)?;
    }
    for key in ["hidden_act", "hidden_activation"] {
        if settings.text(key)?.is_some_and(|name| !schema.activation.contains(&name.as_str())) {
            return Err(settings.unsupported(key, format!("the only supported activation is {}", schema.activation[0])));
        }
    }
    if !settings.flag("is_causal", true)? {
        return Err(settings.unsupported("is_causal", "only causal attention is supported"));
    }
    if !schema.keys.contains(&WINDOW) {
        refuse_window(settings, config)?;
    }

    let is_about_equations =
        |key: &str| has_word(key, EQUATION_WORDS) && !has_word(key, HARMLESS_WORDS) && !UNDERSTOOD.contains(&key);
    refuse_unknown(settings, config, is_about_equations)?;
    refuse_other_routing(settings, config)?;
    let section = rope::section(settings)?;
    let mut sections = vec![section.clone()];
    for kind in schema.kinds {
        sections.push(section.section(kind.name())?);
    }
    let is_unknown = |key: &str| !rope::KEYS.contains(&key) && schema.kinds.iter().all(|kind| kind.name() != key);
    sections.iter().try_for_each(|section| refuse_unknown(section, config, is_unknown))
}

fn refuse_other_routing(settings: &Settings, config: &Config) -> Result<()> {
    let Some(experts) = &config.experts else { return Ok(()) };
    let routing = experts.routing;
    let sizes = [(&COUNTS[..], routing.experts), (&CHOSEN, routing.chosen), (&CHANNELS, experts.channels)];
    for (keys, size) in sizes {
        if let Some(key) = keys.iter().find(|key| settings.value(key).is_some_and(|value| *value != size)) {
            return Err(settings.invalid(key, format!("{size}, to agree with the rest of the config")));
        }
    }
    let is_size = |key: &str| key == config.family.schema.ffn || sizes.iter().any(|(keys, _)| keys.contains(&key));
    refuse_unknown(settings, config, |key| {
        has_word(key, MIXTURE_WORDS) && !has_word(key, HARMLESS_WORDS) && !is_size(key)
    })
}

fn refuse_unknown(settings: &Settings, config: &Config, is_suspect: impl Fn(&str) -> bool) -> Result<()> {
    let family = config.family;
    for (key, value) in settings.entries() {
        let is_read = family.schema.keys.contains(&key.as_str())
            || family.schema.experts.is_some_and(|experts| experts.channels == key);
        if is_suspect(key) && !is_read && !changes_nothing(key, value) {
            let reason =
                format!("this setting is not supported for {}, and may change the model's results", family.name);
            return Err(settings.unsupported(key, format!("{reason}; remove it if it does not")));
        }
    }
    Ok(())
}

/// Qwen's configs state a window that is off, or that starts after the last layer. In a mixture it starts at the first.
fn refuse_window(settings: &Settings, config: &Config) -> Result<()> {
    const SWITCH: &str = "use_sliding_window";
    const REASON: &str = "sliding-window attention is not supported for this family";
    if config.experts.is_some() && settings.flag(SWITCH, false)? {
        return Err(settings.unsupported(SWITCH, REASON));
    }
    if settings.value(LAYER_TYPES).is_some() {
        return Ok(());
    }
    let first_windowed = settings.count("max_window_layers", 0..=MAX_LAYERS)?.unwrap_or(28);
    if settings.flag(SWITCH, false)? && first_windowed < config.layers.len() {
        return Err(settings.unsupported(SWITCH, REASON));
    }
    let window = settings.value(WINDOW).and_then(Value::as_f64).filter(|_| !settings.has(SWITCH));
    if window.is_some_and(|window| (1.0..config.context as f64).contains(&window)) {
        return Err(settings.unsupported(WINDOW, format!("{REASON}; remove it if the model has none")));
    }
    Ok(())
}

fn has_word(key: &str, words: &[&str]) -> bool {
    let key = format!("_{}_", key.to_lowercase());
    words.iter().any(|word| key.contains(&format!("_{word}_")))
}

fn changes_nothing(key: &str, value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => *on == ALWAYS_ON.contains(&key),
        Value::Number(number) => number.as_f64() == Some(if has_word(key, FACTOR_WORDS) { 1.0 } else { 0.0 }),
        Value::String(name) => name.is_empty() || USUAL_VALUES.contains(&name.to_lowercase().as_str()),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}
