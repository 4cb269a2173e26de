//! Configs of another `model_type` that hold or amount to a family's, as a multimodal model holds its text model.

use super::gpt_oss::QUANTISATION;
use super::{granite, quantised_format};
use crate::Result;
use crate::family::{Family, classes, gemma4, llama, mistral, qwen3_5};
use crate::settings::Settings;

struct Wrapper {
    /// The config's `model_type`.
    name: &'static str,
    /// The entries of its `architectures` that predict tokens.
    classes: &'static [&'static str],
    unwrap: fn(&Settings) -> Result<Settings>,
}

const WRAPPERS: [Wrapper; 8] = [
    Wrapper {
        name: "qwen3_5",
        classes: &["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"],
        unwrap: |whole| text_config(whole, Some(&qwen3_5::FAMILY)),
    },
    Wrapper {
        name: "qwen3_5_moe",
        classes: &["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"],
        unwrap: |whole| text_config(whole, Some(&qwen3_5::MOE)),
    },
    Wrapper {
        name: "gemma4",
        classes: &["Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"],
        unwrap: |whole| text_config(whole, Some(&gemma4::FAMILY)),
    },
    Wrapper {
        name: "gemma4_unified",
        classes: &["Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"],
        unwrap: |whole| text_config(whole, Some(&gemma4::UNIFIED)),
    },
    Wrapper {
        name: "mistral3",
        classes: &["Mistral3ForConditionalGeneration"],
        unwrap: |whole| text_config(whole, None),
    },
    Wrapper { name: "idefics3", classes: &["Idefics3ForConditionalGeneration"], unwrap: idefics3 },
    Wrapper { name: "smolvlm", classes: &["SmolVLMForConditionalGeneration"], unwrap: idefics3 },
    Wrapper { name: "granitemoehybrid", classes: &["GraniteMoeHybridForCausalLM"], unwrap: granite::dense },
];

/// The config of the text model alone, which is `settings` unless they are a wrapper's.
pub fn text_model(settings: Settings) -> Result<Settings> {
    let name = settings.value("model_type");
    let Some(wrapper) = WRAPPERS.iter().find(|wrapper| name.is_some_and(|name| name == wrapper.name)) else {
        return Ok(settings);
    };
    quantised_format(&settings)?;
    let classes = classes(&settings)?;
    if !classes.is_empty() && !classes.iter().any(|class| wrapper.classes.contains(&class.as_str())) {
        let reason = format!("Soliton runs only {}", wrapper.classes.join(" and "));
        return Err(settings.unsupported("architectures", reason));
    }
    (wrapper.unwrap)(&settings)
}

/// SmolVLM's text config has the class and the connector's settings of the code that trained it.
fn idefics3(whole: &Settings) -> Result<Settings> {
    const STALE: [&str; 4] = ["architectures", "perceiver_config", "pixel_shuffle_factor", "use_resampler"];
    let mut text = whole.section("text_config")?;
    text.retain(|key| !STALE.contains(&key));
    let family = if text.value("model_type").is_some() { Family::of(&text)? } else { &llama::FAMILY };
    let mut text = text_config(whole, Some(family))?;
    text.retain(|key| !STALE[1..].contains(&key));
    Ok(text)
}

/// With no `family`, the text model names its own, or is Mistral.
fn text_config(whole: &Settings, family: Option<&Family>) -> Result<Settings> {
    whole.value("text_config").ok_or_else(|| whole.missing("text_config"))?;
    let mut text = whole.section("text_config")?;
    for key in ["dtype", "torch_dtype", "eos_token_id", QUANTISATION] {
        if let (None, Some(value)) = (text.value(key), whole.value(key)) {
            text.set(key, value.clone());
        }
    }
    // Each of transformers' two classes heeds its own level.
    if whole.flag("tie_word_embeddings", false)? {
        text.set("tie_word_embeddings", true.into());
    }
    quantised_format(&text)?;
    let family = match family {
        Some(family) => family,
        None if text.value("model_type").is_some() => Family::of(&text)?,
        None => &mistral::FAMILY,
    };
    family.label(&mut text);
    Ok(text)
}
