//! The keys that GGUF's `qwen35` and `qwen35moe` add.

use serde_json::Value;
use soliton_graph::Pairing;

use super::{Architecture, HasTensor, refuse_bias, size};
use crate::family::config::qwen3_5::SHARED_CHANNELS;
use crate::family::{Config, LayerKind, qwen3_5};
use crate::gguf::config::key;
use crate::gguf::ollama;
use crate::gguf::writer::HeaderWriter;
use crate::settings::Settings;
use crate::{Result, rope};

pub const ARCHITECTURE: Architecture =
    Architecture { family: &qwen3_5::FAMILY, knows, read, adjust, rope_factors: None, write };

pub const MOE: Architecture = Architecture {
    family: &qwen3_5::MOE,
    knows: |key| key == SHARED_EXPERT || knows(key),
    read: |settings, own, has_tensor| {
        settings.take(SHARED_CHANNELS, own, SHARED_EXPERT);
        read(settings, own, has_tensor)
    },
    write: |header, settings, config| {
        header.set(format!("qwen35moe.{SHARED_EXPERT}"), config.ffn as u32);
        write(header, settings, config)
    },
    ..ARCHITECTURE
};

const SHARED_EXPERT: &str = "expert_shared_feed_forward_length";

/// As [`SIZES`](crate::gguf::config::SIZES).
const SIZES: [(&str, &str); 5] = [
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("full_attention_interval", "full_attention_interval"),
];

/// The width of all the value heads.
const VALUE_WIDTH: &str = "ssm.inner_size";
/// A flag for each block. It wins over the interval.
const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
/// Which pairs turn with an image's time, row and column. For text they are all the position.
const SECTIONS: &str = "rope.dimension_sections";
/// How many of the last blocks are for multi-token prediction, and no part of the model.
pub const PREDICTION_LAYERS: &str = "nextn_predict_layers";
/// Ollama's names for [`SECTIONS`], and for how they alternate.
const OTHER_SECTIONS: [&str; 3] = ["mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"];
/// Only Ollama writes it. If it is false, the value heads are still in transformers' order.
const TILED: &str = "ssm.v_head_reordered";
/// Ollama lists it for each block, with 0 for a recurrent one.
const KEY_HEADS: &str = "attention.head_count_kv";

fn adjust(config: &mut Config, own: &Settings) -> Result<()> {
    let shape = config.recurrence.as_mut().expect("the family reads its recurrence");
    shape.pairing = if own.flag(TILED, true)? { Pairing::Tiled } else { Pairing::Grouped };
    Ok(())
}

fn knows(key: &str) -> bool {
    SIZES.iter().any(|&(_, theirs)| theirs == key)
        || [VALUE_WIDTH, RECURRENT_LAYERS, SECTIONS, PREDICTION_LAYERS, TILED].contains(&key)
        || OTHER_SECTIONS.contains(&key)
}

fn read(settings: &mut Settings, own: &Settings, _: HasTensor<'_>) -> Result<()> {
    // In a list for each block, a recurrent one has no heads.
    for (ours, theirs) in [("num_attention_heads", "attention.head_count"), ("num_key_value_heads", KEY_HEADS)] {
        if let Some(heads) = own.value(theirs).and_then(ollama::common_size) {
            settings.set(ours, heads.clone());
        }
    }
    let size = |key| size(own, key);
    for (ours, theirs) in SIZES {
        if ours != "full_attention_interval" {
            size(theirs)?;
        }
        settings.take(ours, own, theirs);
    }
    let (width, heads) = (size(VALUE_WIDTH)?, size("ssm.time_step_rank")?);
    if !width.is_multiple_of(heads) {
        return Err(own.invalid(VALUE_WIDTH, format!("a multiple of the {heads} value heads")));
    }
    settings.set("linear_value_head_dim", (width / heads).into());

    let blocks = size("block_count")?;
    let layers = blocks - own.count(PREDICTION_LAYERS, 0..=blocks - 1)?.unwrap_or(0);
    settings.set("num_hidden_layers", layers.into());
    let flags = match own.value(KEY_HEADS).and_then(Value::as_array) {
        Some(heads) if !own.has(RECURRENT_LAYERS) && heads.iter().any(|count| *count == 0) => {
            settings.take("layer_types", own, KEY_HEADS);
            Some(heads.iter().map(|count| *count == 0).collect())
        }
        _ => {
            settings.take("layer_types", own, RECURRENT_LAYERS);
            own.get::<Vec<bool>>(RECURRENT_LAYERS, "a list of true and false")?
        }
    };
    if let Some(flags) = flags {
        let kinds = flags
            .into_iter()
            .take(layers)
            .map(|recurrent| if recurrent { LayerKind::Recurrent } else { LayerKind::Full });
        settings.set("layer_types", kinds.map(LayerKind::name).collect());
    }

    let number = |settings: &Settings, key| settings.value(key).and_then(Value::as_f64);
    let turned = number(own, "rope.dimension_count").zip(number(settings, "head_dim"));
    settings.set(rope::SHARE, turned.map_or(1.0, |(columns, head_dim)| columns / head_dim).into());
    Ok(())
}

fn write(header: &mut HeaderWriter, settings: &Settings, config: &Config) -> Result<()> {
    refuse_bias(settings, config)?;
    let name = config.family.architecture;
    let shape = config.recurrence.expect("the family reads its recurrence");
    if shape.key_dim != shape.value_dim {
        return Err(settings.unsupported("linear_value_head_dim", "in GGUF's qwen35 it is the size of a key head"));
    }
    let mut recurrent: Vec<bool> = config.layers.iter().map(|&kind| kind == LayerKind::Recurrent).collect();
    // For readers that know no list of layers.
    let interval = recurrent.iter().take_while(|&&recurrent| recurrent).count() + 1;
    let sizes = [
        ("linear_num_key_heads", shape.key_heads),
        ("linear_num_value_heads", shape.value_heads),
        ("linear_key_head_dim", shape.key_dim),
        ("linear_conv_kernel_dim", shape.taps),
        ("full_attention_interval", interval),
    ];
    for (ours, size) in sizes {
        header.set(key(name, &SIZES, ours), size as u32);
    }
    header.set(format!("{name}.{VALUE_WIDTH}"), (shape.value_heads * shape.value_dim) as u32);
    if config.with_mtp {
        recurrent.push(false);
        header.set(format!("{name}.{PREDICTION_LAYERS}"), 1u32);
    }
    header.set(format!("{name}.{RECURRENT_LAYERS}"), recurrent);
    let pairs = config.full.rope.rotary.frequencies.len();
    // The pairs are dealt to three sections in turn. One in the fourth would not turn with a text's position.
    let sections = [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0].map(|pairs| pairs as i32);
    header.set(format!("{name}.{SECTIONS}"), sections.to_vec());
    Ok(())
}
