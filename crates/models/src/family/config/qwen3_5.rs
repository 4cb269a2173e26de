//! What Qwen3.5's config adds: recurrent layers, and a partial RoPE.

use serde_json::json;
use soliton_graph::{MAX_RECURRENT_DIM, MAX_TAPS, Pairing, Recurrence};

use super::qwen3_moe::RENORMALISE;
use super::{Config, ExpertKeys, LLAMA, LayerKind, MAX_HEADS, MAX_LAYERS, Schema, alternate_unless_listed};
use crate::Result;
use crate::rope::{self, Rope};
use crate::settings::Settings;

pub(in crate::family) const SCHEMA: Schema = Schema {
    defaults: || json!({"max_position_embeddings": 32_768, "use_sliding_window": false, "head_dim": 256}),
    keys: &["attention_bias", "mlp_bias", "attn_output_gate", "output_gate_type", "full_attention_interval"],
    kinds: &[LayerKind::Full, LayerKind::Recurrent],
    rope: partial_rope,
    options,
    ..LLAMA
};

pub const SHARED_CHANNELS: &str = "shared_expert_intermediate_size";

pub(in crate::family) const MOE: Schema = Schema {
    ffn: SHARED_CHANNELS,
    experts: Some(ExpertKeys::QWEN),
    keys: &["attention_bias", "attn_output_gate", "output_gate_type", "full_attention_interval", RENORMALISE],
    options: |settings, config| {
        if !settings.flag(RENORMALISE, true)? {
            return Err(settings.unsupported(RENORMALISE, "this family always renormalises its experts' weights"));
        }
        config.experts = Some(ExpertKeys::QWEN.read(settings, true)?);
        options(settings, config)
    },
    ..SCHEMA
};

fn options(settings: &Settings, config: &mut Config) -> Result<()> {
    if !settings.flag("attn_output_gate", true)? {
        return Err(settings.unsupported("attn_output_gate", "this family's attention always has a gate"));
    }
    if settings.text("output_gate_type")?.is_some_and(|name| !SCHEMA.activation.contains(&name.as_str())) {
        return Err(settings.unsupported("output_gate_type", "the only supported gate of a recurrent layer is silu"));
    }
    let size = |key, max, default| settings.count(key, 1..=max).map(|size| size.unwrap_or(default));
    let shape = Recurrence {
        key_heads: size("linear_num_key_heads", MAX_HEADS, 16)?,
        value_heads: size("linear_num_value_heads", MAX_HEADS, 32)?,
        key_dim: size("linear_key_head_dim", MAX_RECURRENT_DIM, 128)?,
        value_dim: size("linear_value_head_dim", MAX_RECURRENT_DIM, 128)?,
        taps: size("linear_conv_kernel_dim", MAX_TAPS, 4)?,
        pairing: Pairing::Grouped,
    };
    if !shape.value_heads.is_multiple_of(shape.key_heads) {
        let wanted = format!("a multiple of the {} key heads", shape.key_heads);
        return Err(settings.invalid("linear_num_value_heads", wanted));
    }
    config.recurrence = Some(shape);
    alternate_unless_listed(settings, config, LayerKind::Recurrent, size("full_attention_interval", MAX_LAYERS, 4)?);
    if config.layers.contains(&LayerKind::Recurrent) && config.width.is_multiple_of(8) {
        config.add_mtp = Some(crate::family::qwen3_5::add_mtp);
    }
    Ok(())
}

/// Text has one position for all of `mrope_section`, so that changes nothing.
fn partial_rope(settings: &Settings, head_dim: usize, context: usize) -> Result<Rope> {
    let section = rope::section(settings)?;
    let holder = if section.value(rope::SHARE).is_some() { &section } else { settings };
    let columns = (head_dim as f64 * holder.number(rope::SHARE, 0.0..=1.0)?.unwrap_or(0.25)) as usize;
    if columns == 0 || !columns.is_multiple_of(2) {
        return Err(holder.invalid(rope::SHARE, format!("such that whole pairs of a head's {head_dim} columns turn")));
    }
    rope::read(settings, columns, context)
}
