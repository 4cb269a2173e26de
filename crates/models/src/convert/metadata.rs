//! A model's sizes and settings as GGUF metadata. What llama.cpp would compute differently is refused.

use std::path::Path;

use serde_json::{Value, json};
use soliton_graph::{Format, Recipe, Rotary, Sampling};

use crate::family::Config;
use crate::family::config::Experts;
use crate::gguf::architecture::Architecture;
use crate::gguf::config::{ARCHITECTURE, ATTENTION_FACTOR, EXPERT_SIZES, HEAD_SIZES, SAMPLING, SCALING, SIZES, key};
use crate::gguf::factors::STILL;
use crate::gguf::writer::HeaderWriter;
use crate::settings::Settings;
use crate::{Checkpoint, Result, rope};

/// Of the layouts of quantised blocks.
const QUANTISATION_VERSION: u32 = 2;

pub fn describe(
    header: &mut HeaderWriter,
    checkpoint: &Checkpoint,
    config: &Config,
    recipe: Option<Recipe>,
) -> Result<()> {
    let family = config.family.architecture;
    header.set(ARCHITECTURE, family);
    header.set("general.type", "model");
    // Only the last part, since a path may be private.
    let name = Path::new(&checkpoint.name).file_name().map_or(family.into(), |name| name.to_string_lossy());
    header.set("general.name", &*name);
    header.set("general.quantization_version", QUANTISATION_VERSION);
    if let Some(id) = file_type(recipe, checkpoint)? {
        header.set("general.file_type", id);
    }

    let sizes = [
        ("vocab_size", config.vocab),
        ("hidden_size", config.width),
        ("intermediate_size", config.ffn),
        ("num_hidden_layers", config.layers.len() + usize::from(config.with_mtp)),
        ("num_attention_heads", config.full.heads.query),
        ("num_key_value_heads", config.full.heads.kv),
        ("head_dim", config.full.heads.dim),
        ("max_position_embeddings", config.context),
    ];
    for (ours, size) in sizes {
        header.set(key(family, &SIZES, ours), size as u32);
    }
    let pairs = config.full.rope.rotary.frequencies.len();
    for (theirs, size) in HEAD_SIZES.into_iter().zip([config.full.heads.dim, 2 * pairs]) {
        header.set(format!("{family}.{theirs}"), size as u32);
    }
    if let Some(Experts { routing, channels }) = config.experts {
        for (theirs, size) in EXPERT_SIZES.into_iter().zip([routing.experts, routing.chosen, channels]) {
            header.set(format!("{family}.{theirs}"), size as u32);
        }
    }
    header.set(key(family, &SIZES, "rms_norm_eps"), config.eps);
    (Architecture::of_family(config.family).write)(header, checkpoint.settings()?, config)?;

    let Sampling { temperature, top_k, top_p, min_p, .. } = checkpoint.sampling;
    let key = |ours| key("general.sampling", &SAMPLING, ours);
    if checkpoint.penalties.repetition != 1.0 {
        header.set(key("repetition_penalty"), checkpoint.penalties.repetition);
    }
    if checkpoint.sampling != Sampling::GREEDY {
        header.set(key("top_k"), i32::try_from(top_k).unwrap_or(i32::MAX));
        for (ours, value) in [("temperature", temperature), ("top_p", top_p), ("min_p", min_p)] {
            header.set(key(ours), value);
        }
    } else if crate::generation::published(checkpoint.family).is_some() {
        header.set(key("temperature"), 0f32);
    }
    Ok(())
}

/// Returns what each frequency is divided by, if the scaling is kept as a tensor and not as keys.
pub fn describe_rope(header: &mut HeaderWriter, settings: &Settings, config: &Config) -> Result<Option<Vec<f32>>> {
    let family = config.family.architecture;
    let rope::Formula { theta, scaling } = config.full.rope.formula;
    header.set(key(family, &SIZES, "rope_theta"), theta as f32);
    let rotary_with = |scaling: Value| -> Result<Rotary> {
        let mut plain = settings.translation();
        plain.set("rope_theta", theta.into());
        plain.set("rope_scaling", scaling);
        Ok(rope::read(&plain, 2 * config.full.rope.rotary.frequencies.len(), config.context)?.rotary)
    };
    let section = rope::section(settings)?;
    let key = |ours| key(&format!("{family}.rope.scaling"), &SCALING, ours);

    match scaling {
        rope::Scaling::None => {}
        rope::Scaling::Linear { factor } => {
            header.set(key("rope_type"), "linear");
            header.set(key("factor"), factor as f32);
        }
        rope::Scaling::Llama3 if family != "llama" => {
            return Err(section.unsupported(rope::type_key(&section), "GGUF has this scaling only for llama"));
        }
        rope::Scaling::Llama3 => {
            let unscaled = rotary_with(Value::Null)?.frequencies;
            return Ok(Some(
                unscaled.iter().zip(&config.full.rope.rotary.frequencies).map(|(old, new)| old / new).collect(),
            ));
        }
        rope::Scaling::Proportional { turning, factor } => {
            let pairs = 0..config.full.rope.rotary.frequencies.len();
            return Ok(Some(pairs.map(|pair| if pair < turning { factor as f32 } else { STILL }).collect()));
        }
        rope::Scaling::Yarn { factor, original } => {
            let mut usual =
                json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original});
            // llama.cpp's converter writes this key, and llama.cpp ignores it. gpt-oss could not be written otherwise.
            if family == "gpt-oss" {
                let is_stated = section.entries().next().is_some();
                let truncate = section.flag("truncate", is_stated)?;
                usual["truncate"] = truncate.into();
                header.set(key("truncate"), truncate);
            }
            let usual = rotary_with(usual)?;
            if usual.frequencies != config.full.rope.rotary.frequencies {
                let defaults = [("beta_fast", 32.0), ("beta_slow", 1.0)];
                let changed = defaults.iter().find(|(key, default)| section.value(key).is_some_and(|v| v != default));
                let reason = "llama.cpp would ignore that, so the model cannot be written as GGUF";
                return Err(section.unsupported(changed.map_or("truncate", |(key, _)| key), reason));
            }
            header.set(key("rope_type"), "yarn");
            header.set(key("factor"), factor as f32);
            header.set(key("original_max_position_embeddings"), original as u32);
            if config.full.rope.rotary.scale != usual.scale {
                header.set(format!("{family}.{ATTENTION_FACTOR}"), config.full.rope.rotary.scale / usual.scale);
            }
        }
    }
    Ok(None)
}

/// llama.cpp's number for the mix. It only labels the file, so another mix goes without.
fn file_type(recipe: Option<Recipe>, checkpoint: &Checkpoint) -> Result<Option<u32>> {
    if super::has_mxfp4_experts(checkpoint)? {
        return Ok(Some(38));
    }
    Ok(match (recipe, super::matrix_format(checkpoint)?) {
        (Some(Recipe::Q4_0), _) => Some(2),
        (Some(Recipe::Q8_0), _) => Some(7),
        (Some(Recipe::Q4KM), _) => Some(15),
        (None, Some(Format::F32)) => Some(0),
        (None, Some(Format::F16)) => Some(1),
        (None, Some(Format::Bf16)) => Some(32),
        (None, _) => None,
    })
}
