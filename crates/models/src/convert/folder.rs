//! A checkpoint as the folder that transformers loads.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use soliton_graph::{Format, Sampling};

use super::sink::Watcher;
use super::to_safetensors;
use crate::family::config::gpt_oss::QUANTISATION;
use crate::files::{self, CONFIG, GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS};
use crate::{Checkpoint, Result, mtp};

pub fn write(checkpoint: &Checkpoint, folder: &Path, watcher: Watcher<'_>) -> Result<u64> {
    let config = super::config(checkpoint)?;
    let keeps_mxfp4 = config.family.storage.interleaved_experts && super::has_mxfp4_experts(checkpoint)?;
    let texts = texts(checkpoint, keeps_mxfp4)?;
    fs::create_dir(folder).map_err(|error| watcher.failed(error))?;
    for (name, text) in texts {
        files::write_new(&folder.join(name), text.as_bytes()).map_err(|error| watcher.failed(error))?;
    }
    to_safetensors::write(checkpoint, &config, keeps_mxfp4, &folder.join(WEIGHTS), watcher)
}

/// Every file but the weights.
fn texts(checkpoint: &Checkpoint, keeps_mxfp4: bool) -> Result<Vec<(&'static str, String)>> {
    let (tokenizer, template) = super::text_parts(checkpoint)?;
    let id = |name| Some(tokenizer?.token_id(checkpoint.tokenizer_config.token(name)?)?.0);
    let ends: Vec<u32> = checkpoint.end_tokens.iter().map(|token| token.0).collect();
    let ends = (!ends.is_empty()).then_some(ends);

    let mut config = checkpoint.settings()?.values().clone();
    config.remove(mtp::LAYERS);
    if checkpoint.graph.has_mtp() {
        config.insert(mtp::LAYERS.into(), 1.into());
    }
    config.remove(QUANTISATION);
    if keeps_mxfp4 {
        let others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
        config.insert(QUANTISATION.into(), json!({"quant_method": "mxfp4", "modules_to_not_convert": others}));
    }
    let dtype = match super::matrix_format(checkpoint)? {
        Some(Format::Bf16) => "bfloat16",
        Some(Format::F16) => "float16",
        _ => "float32",
    };
    // transformers 5 has the first name, and 4 the second.
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
    // Left out, these would be the family's defaults, which belong to another tokenizer.
    config.entry("bos_token_id").or_insert(json!(id("bos_token")));
    config.entry("eos_token_id").or_insert(json!(ends));

    let mut generation = json!({"bos_token_id": config["bos_token_id"], "eos_token_id": ends});
    generation["pad_token_id"] = json!(id("pad_token"));
    // By way of its shortest decimal, so that 0.6 stays 0.6.
    let decimal = |value: f32| json!(value.to_string().parse::<f64>().ok());
    if checkpoint.penalties.repetition != 1.0 {
        generation["repetition_penalty"] = decimal(checkpoint.penalties.repetition);
    }
    if checkpoint.sampling != Sampling::GREEDY {
        let Sampling { temperature, top_k, top_p, min_p, .. } = checkpoint.sampling;
        generation["do_sample"] = true.into();
        generation["top_k"] = top_k.into();
        for (key, value) in [("temperature", temperature), ("top_p", top_p), ("min_p", min_p)] {
            generation[key] = decimal(value);
        }
    } else if crate::generation::published(checkpoint.family).is_some() {
        generation["do_sample"] = false.into();
    }
    let pretty = |value: Value| format!("{value:#}\n");
    let mut texts = vec![(CONFIG, pretty(config.into())), (GENERATION_CONFIG, pretty(generation))];

    // This class follows `tokenizer.json`, where a family's own would rebuild a part of it.
    let mut about = json!({"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false});
    about["model_max_length"] = checkpoint.max_context.into();
    checkpoint.tokenizer_config.named.iter().for_each(|(name, text)| about[name] = text.as_str().into());
    match &template.map(|template| template.sources()).unwrap_or_default()[..] {
        [] => {}
        [(_, only)] => texts.push((TEMPLATE, only.clone())),
        several => {
            about["chat_template"] =
                several.iter().map(|(name, text)| json!({"name": name, "template": text})).collect();
        }
    }
    if let Some(tokenizer) = tokenizer {
        texts.extend([(TOKENIZER, tokenizer.to_json()?.to_string()), (TOKENIZER_CONFIG, pretty(about))]);
    }
    Ok(texts)
}
