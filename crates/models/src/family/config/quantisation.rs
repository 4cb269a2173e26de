//! What a config says of how its weights are quantised. The tensors themselves say how each is stored, so this serves
//! to refuse a model before they are downloaded, and to choose a bare config's format.

use serde_json::{Value, json};
use soliton_graph::Format;

use super::gpt_oss::{self, QUANTISATION};
use crate::scaled::{FP8_BLOCK, NVFP4_GROUP};
use crate::settings::Settings;
use crate::{Error, Result};

/// What is not supported, if it is not.
type Verdict = std::result::Result<Option<Format>, String>;

/// The format of most quantised matrices, apart from gpt-oss's experts.
///
/// This comes before the family, since it is the better reason to give for an unknown one.
pub fn quantised_format(settings: &Settings) -> Result<Option<Format>> {
    let mut format = None;
    for key in [QUANTISATION, "quantization", "compression_config"] {
        let Some(value) = settings.value(key).filter(|_| !gpt_oss::has_mxfp4_experts(settings)) else { continue };
        let refuse = |how: String| {
            let problem = format!("\"{key}\" says that the weights are quantised{how:.120}, which is not supported");
            Error::unsupported(settings.path(), format!("{problem}; use a checkpoint in bf16, FP8 or NVFP4, or GGUF"))
        };
        format = method(value).map_err(refuse)?;
    }
    Ok(format)
}

fn method(config: &Value) -> Verdict {
    let name = &config["quant_method"];
    match name.as_str() {
        Some("fp8" | "fbgemm_fp8") => fp8_blocks(&config["weight_block_size"]),
        Some("modelopt") => modelopt(config),
        Some("compressed-tensors") => compressed_tensors(config),
        Some(_) => Err(format!(" by {name}")),
        None if config["producer"]["name"] == "modelopt" => modelopt(config),
        None => Err(String::new()),
    }
}

fn fp8_blocks(size: &Value) -> Verdict {
    if size.is_null() || *size == json!([FP8_BLOCK, FP8_BLOCK]) {
        Ok(Some(Format::Fp8))
    } else {
        Err(format!(" in blocks of {size}"))
    }
}

/// Every part must be supported. Where some are NVFP4, those are the large ones.
fn mixture(parts: impl Iterator<Item = Verdict>) -> Verdict {
    let formats = parts.collect::<std::result::Result<Vec<_>, _>>()?;
    Ok([Format::ScaledNvfp4, Format::Fp8].into_iter().find(|&format| formats.contains(&Some(format))))
}

fn values(map: &Value) -> impl Iterator<Item = &Value> {
    map.as_object().into_iter().flat_map(|map| map.values())
}

fn modelopt(config: &Value) -> Verdict {
    let algorithm = &config["quant_algo"];
    match algorithm.as_str() {
        None => Ok(None),
        Some("FP8" | "FP8_PER_CHANNEL_PER_TOKEN" | "FP8_PB_WO") => Ok(Some(Format::Fp8)),
        Some("NVFP4" | "W4A16_NVFP4") => Ok(Some(Format::ScaledNvfp4)),
        Some("MIXED_PRECISION") => mixture(values(&config["quantized_layers"]).map(modelopt)),
        Some(_) => Err(format!(" to {algorithm}")),
    }
}

fn compressed_tensors(config: &Value) -> Verdict {
    if values(&config["transform_config"]).next().is_some() {
        return Err(" after a rotation (\"transform_config\")".into());
    }
    if config["sparsity_config"]["format"].as_str().is_some_and(|format| format != "dense") {
        return Err(" and sparse".into());
    }
    mixture(values(&config["config_groups"]).map(|group| {
        let weights = &group["weights"];
        let [kind, bits, strategy] = ["type", "num_bits", "strategy"].map(|key| &weights[key]);
        match (kind.as_str(), bits.as_u64(), strategy.as_str()) {
            _ if weights.is_null() => Ok(None),
            _ if weights["symmetric"] == false => Err(" with zero points".into()),
            (Some("float"), Some(8), None | Some("tensor" | "channel" | "block")) => {
                fp8_blocks(&weights["block_structure"])
            }
            (Some("float"), Some(4), _) if weights["group_size"] == NVFP4_GROUP => Ok(Some(Format::ScaledNvfp4)),
            _ => Err(format!(" to {bits} bits of {kind} by {strategy}")),
        }
    }))
}
