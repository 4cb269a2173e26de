//! Model families. Each is one file that holds its names and its equations. [`config`] reads their options.

pub mod bert;
mod blocks;
pub mod config;
pub mod gemma4;
pub mod gpt_oss;
pub mod granite;
pub mod llama;
pub mod mistral;
pub mod qwen2;
pub mod qwen3;
pub mod qwen3_5;
mod storage;

use soliton_graph::Graph;

use self::config::Schema;
pub use self::config::{Config, LayerKind, text_model};
pub use self::storage::{Stack, Storage};
use crate::Result;
use crate::settings::Settings;

pub struct Family {
    /// The config's `model_type`.
    pub name: &'static str,
    /// The entries of the config's `architectures` that predict tokens. The first is the one to write.
    pub classes: &'static [&'static str],
    /// GGUF's name for it.
    pub architecture: &'static str,
    /// Tokens that end a reply, whether or not a checkpoint says so.
    pub end_tokens: &'static [&'static str],
    pub storage: Storage,
    pub schema: Schema,
    /// Builds the whole model, up to the logits.
    equations: fn(&mut Graph, &Config),
}

const FAMILIES: [&Family; 14] = [
    &llama::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3::MOE,
    &qwen3_5::FAMILY,
    &qwen3_5::MOE,
    &gemma4::FAMILY,
    &gemma4::UNIFIED,
    &mistral::FAMILY,
    &mistral::MINISTRAL,
    &mistral::MINISTRAL3,
    &granite::FAMILY,
    &granite::MOE,
    &gpt_oss::FAMILY,
];

impl Family {
    pub fn of(settings: &Settings) -> Result<&'static Self> {
        let name = settings.text("model_type")?;
        let classes = classes(settings)?;
        let listed = |family: &Self| classes.iter().any(|class| family.classes.contains(&class.as_str()));
        let found =
            FAMILIES.into_iter().find(|family| name.as_ref().map_or(listed(family), |name| name == family.name));
        match found {
            Some(family) if classes.is_empty() || listed(family) => Ok(family),
            Some(family) => {
                Err(settings.unsupported("architectures", format!("Soliton runs only {}", family.classes[0])))
            }
            None if bert::Family::of(settings).is_some() => Err(settings.unsupported(
                "model_type",
                "that is an encoder, which writes no text; give it to `soliton embed` or `soliton serve`",
            )),
            None => {
                let encoders = bert::FAMILIES.map(|family| family.name).join(", ");
                let key = if name.is_none() && !classes.is_empty() { "architectures" } else { "model_type" };
                let names = FAMILIES.map(|family| family.name).join(", ");
                Err(settings
                    .unsupported(key, format!("the supported architectures are {names}, and the encoders {encoders}")))
            }
        }
    }

    /// Makes `settings` say that they are this family's.
    pub fn label(&self, settings: &mut Settings) {
        settings.set("model_type", self.name.into());
        settings.set("architectures", vec![self.classes[0]].into());
    }
}

pub fn classes(settings: &Settings) -> Result<Vec<String>> {
    Ok(settings.get("architectures", "a list of names")?.unwrap_or_default())
}
