//! What an `adapter_config.json` says, and what in it would make a plain merge wrong.

use std::path::Path;

use regex::Regex;
use serde_json::Value;
use soliton_graph::TokenId;

use super::MERGE_WITH_PEFT;
use super::modules::{HEAD, TABLE};
use crate::Result;
use crate::settings::Settings;

const MAX_RANK: usize = 1 << 16;
const MAX_ALPHA: f64 = 1e9;
pub const PARAMETERS: &str = "target_parameters";
pub const VERSION: &str = "peft_version";
pub const TOKEN_INDICES: &str = "trainable_token_indices";

const UNSUPPORTED: [(&str, &str); 7] = [
    ("use_dora", "DoRA is"),
    ("modules_to_save", "whole modules in an adapter are"),
    ("lora_bias", "trained biases are"),
    ("fan_in_fan_out", "transposed weights are"),
    ("layer_replication", "repeated layers are"),
    ("alora_invocation_tokens", "activated LoRA is"),
    ("use_qalora", "QA-LoRA is"),
];
/// PEFT turns its other variants on with a key that starts with `use_` or ends in `_config`. These are not such.
const HARMLESS: [&str; 5] = ["use_rslora", "eva_config", "runtime_config", "megatron_config", "velora_config"];
/// Parts of a `peft_type`, and keys, of adapters that add tokens or depend on their input.
const UNMERGEABLE: [&str; 8] =
    ["PROMPT", "PREFIX", "P_TUNING", "CPT", "XLORA", "POLY", "alora_invocation_tokens", "arrow_config"];
/// The others, such as PiSSA and LoftQ, also change the base weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct Options {
    /// The name of the model that the adapter was trained on.
    pub base: Option<String>,
    /// The tokens whose rows are trained in the embedding's table, and in the head, in the order of those rows.
    pub tokens: [Vec<TokenId>; 2],
    /// Of the PEFT that wrote it, or empty.
    pub version: Vec<u32>,
    /// The ends of the names of bare parameters that it adapts.
    parameters: Vec<String>,
    rank: usize,
    alpha: f64,
    rank_stabilised: bool,
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
}

impl Options {
    pub fn read(path: &Path) -> Result<Self> {
        let settings = Settings::read(path)?;
        refuse_variants(&settings)?;
        let version = settings.text(VERSION)?.unwrap_or_default();
        Ok(Self {
            base: settings.text("base_model_name_or_path")?.filter(|name| !name.is_empty()),
            tokens: trained_tokens(&settings)?,
            version: version.split('.').map_while(|part| part.parse().ok()).collect(),
            parameters: settings.get(PARAMETERS, "a list of names")?.unwrap_or_default(),
            rank: settings.count("r", 1..=MAX_RANK)?.unwrap_or(8),
            alpha: settings.number("lora_alpha", -MAX_ALPHA..=MAX_ALPHA)?.unwrap_or(8.0),
            rank_stabilised: settings.flag("use_rslora", false)?,
            ranks: patterns(&settings, "rank_pattern")?,
            alphas: patterns(&settings, "alpha_pattern")?,
        })
    }

    /// A module's rank, and the alpha that gives its scale when divided by that.
    pub fn of(&self, module: &str) -> (usize, f32) {
        let weight = format!("{module}.weight");
        let is_bare = self.parameters.iter().any(|end| weight == *end || weight.ends_with(&format!(".{end}")));
        let module = if is_bare { &weight } else { module };
        let find =
            |patterns: &[(Regex, f64)]| patterns.iter().find(|(key, _)| key.is_match(module)).map(|found| found.1);
        let rank = find(&self.ranks).map_or(self.rank, |rank| rank as usize).clamp(1, MAX_RANK);
        let alpha = find(&self.alphas).unwrap_or(self.alpha);
        (rank, if self.rank_stabilised { alpha * (rank as f64).sqrt() } else { alpha } as f32)
    }
}

/// A list is the table's. A map's keys are the ends of modules' names.
fn trained_tokens(settings: &Settings) -> Result<[Vec<TokenId>; 2]> {
    let list = |settings: &Settings, key: &str| -> Result<Vec<TokenId>> {
        let ids: Vec<u32> = settings.get(key, "a list of token ids")?.unwrap_or_default();
        Ok(ids.into_iter().map(TokenId).collect())
    };
    if !settings.value(TOKEN_INDICES).is_some_and(Value::is_object) {
        return Ok([list(settings, TOKEN_INDICES)?, Vec::new()]);
    }
    let (section, mut tokens) = (settings.section(TOKEN_INDICES)?, [Vec::new(), Vec::new()]);
    for (key, _) in section.entries() {
        let is_named = |module: &&str| module.rsplit('.').next() == key.rsplit('.').next();
        let Some(at) = [TABLE, HEAD].iter().position(is_named) else {
            let reason = format!("only the rows of embed_tokens and {HEAD} are supported; {MERGE_WITH_PEFT}");
            return Err(section.unsupported(key, reason));
        };
        tokens[at] = list(&section, key)?;
    }
    Ok(tokens)
}

fn patterns(settings: &Settings, key: &str) -> Result<Vec<(Regex, f64)>> {
    let section = settings.section(key)?;
    let pattern = |(name, value): (&String, &Value)| {
        let regex = Regex::new(&format!(r"^(.*\.)?({name})$")).ok();
        let number = value.as_f64().filter(|number| number.abs() <= MAX_ALPHA);
        regex.zip(number).ok_or_else(|| settings.invalid(key, "a map from regular expressions to numbers"))
    };
    section.entries().map(pattern).collect()
}

fn refuse_variants(settings: &Settings) -> Result<()> {
    let kind = settings.text("peft_type")?.unwrap_or_default().to_uppercase();
    let refuse = |key: &str, what: &str| {
        let remedy = if UNMERGEABLE.iter().any(|word| kind.contains(word) || key == *word) {
            "it cannot be merged into weights, so run it with PEFT"
        } else {
            MERGE_WITH_PEFT
        };
        Err(settings.unsupported(key, format!("{what} not supported; {remedy}")))
    };
    if kind != "LORA" {
        return refuse("peft_type", "any kind other than LORA is");
    }
    if settings.text("task_type")?.is_some_and(|task| task != "CAUSAL_LM") {
        return Err(settings.unsupported("task_type", "only an adapter for CAUSAL_LM can generate text"));
    }
    if settings.text("bias")?.is_some_and(|bias| bias != "none") {
        return refuse("bias", "trained biases are");
    }
    let start = settings.value("init_lora_weights").and_then(Value::as_str);
    if start.is_some_and(|start| !PLAIN_STARTS.contains(&start.to_lowercase().as_str())) {
        return refuse("init_lora_weights", "a start that may change the base weights is");
    }
    let is_on = |value: &Value| match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        other => other != false,
    };
    for (key, _) in settings.entries().filter(|(key, value)| is_on(value) && !HARMLESS.contains(&key.as_str())) {
        match UNSUPPORTED.iter().find(|(name, _)| name == key) {
            Some((_, what)) => return refuse(key, what),
            None if key.starts_with("use_") || key.ends_with("_config") => return refuse(key, "that variant is"),
            None => {}
        }
    }
    Ok(())
}
