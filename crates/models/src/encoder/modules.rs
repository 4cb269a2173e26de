//! sentence-transformers' files, which say what is done around the transformer.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::Deserialize;
use soliton_graph::encoder::{Nonlinearity, Pooling};

use crate::files::{self, CONFIG, MODULES, MODULES_CONFIG, TRANSFORMER_CONFIG};
use crate::settings::Settings;
use crate::{Error, Result};

/// More than any published model has.
const MAX_MODULES: usize = 16;
const MAX_DENSE_WIDTH: usize = 1 << 16;

/// Each mode's name, its switch in older files, and what it is here.
const POOLINGS: [(&str, &str, Option<Pooling>); 6] = [
    ("cls", "cls_token", Some(Pooling::First)),
    ("max", "max_tokens", Some(Pooling::Max)),
    ("mean", "mean_tokens", Some(Pooling::Mean)),
    ("lasttoken", "lasttoken", Some(Pooling::Last)),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", None),
    ("weightedmean", "weightedmean_tokens", None),
];

/// An entry of `modules.json`.
#[derive(Deserialize)]
pub struct Listed {
    /// Its folder, beside that file.
    pub path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Listed {
    /// The class's name. Its Python module differs between releases.
    pub fn kind(&self) -> &str {
        self.class
            .strip_prefix("sentence_transformers.")
            .and_then(|rest| rest.rsplit('.').next())
            .unwrap_or(&self.class)
    }
}

fn parse(path: &Path) -> Result<Vec<Listed>> {
    serde_json::from_str(&files::read_text(path)?).map_err(|error| {
        Error::file(path, format!("is not a list of modules ({error}); mend it, or {}", files::download_again(path)))
    })
}

/// A language model's folder may have any file of that name.
pub fn lists_pooling(folder: &Path) -> bool {
    parse(&folder.join(MODULES)).is_ok_and(|modules| modules.iter().any(|module| module.kind() == "Pooling"))
}

/// Those that follow the transformer. With no file there are none.
pub fn listed(folder: &Path) -> Result<Vec<Listed>> {
    let path = folder.join(MODULES);
    if !files::present(&path) {
        return Ok(Vec::new());
    }
    let mut modules = parse(&path)?;
    if modules.len() > MAX_MODULES {
        return Err(Error::unsupported(&path, format!("lists more modules than the limit of {MAX_MODULES}")));
    }
    if !modules.first().is_some_and(|first| first.kind() == "Transformer" && first.path.is_empty()) {
        return Err(Error::unsupported(&path, "does not start with a Transformer in its own folder, as it must"));
    }
    modules.remove(0);
    let is_beside = |name: &str| matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)]);
    match modules.iter().find(|module| !is_beside(&module.path)) {
        Some(module) => Err(Error::file(&path, format!("{:.80?} is not a folder beside it; mend it", module.path))),
        None => Ok(modules),
    }
}

/// A linear layer after the pooling.
pub struct Dense {
    pub folder: String,
    pub width: usize,
    pub bias: bool,
    pub function: Option<Nonlinearity>,
}

pub struct Modules {
    pub pooling: Option<Pooling>,
    /// Whether a prompt's tokens are pooled.
    pub include_prompt: bool,
    pub dense: Vec<Dense>,
    pub normalises: bool,
    pub max_seq_length: Option<usize>,
    pub lower_case: bool,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: String,
    /// All of `config_sentence_transformers.json`.
    pub settings: Settings,
}

impl Modules {
    pub fn read(folder: &Path) -> Result<Self> {
        let settings = Settings::read_or_empty(&folder.join(MODULES_CONFIG))?;
        let transformer = Settings::read_or_empty(&folder.join(TRANSFORMER_CONFIG))?;
        refuse_other_uses(&settings, &transformer)?;
        let mut prompts: BTreeMap<String, String> =
            ["query", "document"].map(|name| (name.into(), String::new())).into();
        let own: Option<BTreeMap<String, Option<String>>> = settings.get("prompts", "a map from names to texts")?;
        prompts.extend(own.into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default())));
        let named =
            |name| prompts.get(&name).cloned().ok_or(settings.invalid("default_prompt_name", "one of \"prompts\""));
        let mut modules = Self {
            pooling: None,
            include_prompt: true,
            dense: Vec::new(),
            normalises: false,
            max_seq_length: transformer.count("max_seq_length", 1..=u32::MAX as usize)?,
            lower_case: transformer.flag("do_lower_case", false)?,
            default_prompt: settings.text("default_prompt_name")?.map(named).transpose()?.unwrap_or_default(),
            prompts,
            settings,
        };
        for module in listed(folder)? {
            let config = || Settings::read(&folder.join(&module.path).join(CONFIG));
            let is_pooled = modules.pooling.is_some();
            match module.kind() {
                "Pooling" if !is_pooled => {
                    let config = config()?;
                    modules.pooling = Some(pooling(&config)?);
                    modules.include_prompt = config.flag("include_prompt", true)?;
                }
                "Dense" if is_pooled && !modules.normalises => modules.dense.push(dense(&config()?, &module.path)?),
                "Normalize" if is_pooled => modules.normalises = true,
                other => {
                    let rule = "the supported ones are Pooling, then any Dense, then Normalize";
                    return Err(Error::unsupported(
                        &folder.join(MODULES),
                        format!("has a {other:.80} module, but {rule}"),
                    ));
                }
            }
        }
        Ok(modules)
    }
}

fn refuse_other_uses(settings: &Settings, transformer: &Settings) -> Result<()> {
    let other_than = |settings: &Settings, key, known: &[&str]| match settings.text(key)? {
        Some(name) if !known.contains(&&*name) => {
            Err(settings.unsupported(key, format!("only {known:?} are supported")))
        }
        _ => Ok(()),
    };
    other_than(settings, "model_type", &["SentenceTransformer", "CrossEncoder"])?;
    other_than(transformer, "transformer_task", &["feature-extraction", "sequence-classification"])?;
    if transformer.section("modality_config")?.entries().any(|(modality, _)| modality != "text") {
        return Err(transformer.unsupported("modality_config", "only plain text is supported, with no chat template"));
    }
    if transformer.section("processing_kwargs")?.entries().next().is_some() {
        return Err(transformer.unsupported("processing_kwargs", "it is not supported; for a length, give --context"));
    }
    if settings.value("truncate_dim").is_some() {
        return Err(settings.unsupported("truncate_dim", "it is not supported; remove it, and ask for `dimensions`"));
    }
    Ok(())
}

fn pooling(config: &Settings) -> Result<Pooling> {
    let mut chosen = Vec::new();
    match config.value("pooling_mode") {
        Some(serde_json::Value::String(mode)) => chosen.push(mode.clone()),
        Some(_) => chosen = config.get("pooling_mode", "a mode or a list of them")?.unwrap_or_default(),
        None => {
            for (mode, switch, _) in POOLINGS {
                chosen.extend(config.flag(&format!("pooling_mode_{switch}"), false)?.then(|| mode.to_owned()));
            }
        }
    }
    let found = match &chosen[..] {
        [] => Some(Pooling::Mean),
        [only] => POOLINGS.into_iter().find(|(mode, ..)| mode == only).and_then(|(.., pooling)| pooling),
        _ => None,
    };
    found.ok_or_else(|| {
        let rule = "the supported pooling is one of cls, max, mean and lasttoken";
        Error::unsupported(config.path(), format!("asks for {:.80}, but {rule}", chosen.join(" and ")))
    })
}

/// The name of one of PyTorch's classes, less its module.
pub fn torch_class(settings: &Settings, key: &str) -> Result<Option<String>> {
    let bare = |class: String| Some(class.strip_prefix("torch.")?.rsplit('.').next()?.to_owned());
    let class =
        settings.text(key)?.map(|class| bare(class).ok_or_else(|| settings.invalid(key, "a class of PyTorch's")));
    class.transpose()
}

fn dense(config: &Settings, folder: &str) -> Result<Dense> {
    const FUNCTION: &str = "activation_function";
    let function = match torch_class(config, FUNCTION)?.as_deref() {
        None | Some("Tanh") => Some(Nonlinearity::Tanh),
        Some("GELU") => Some(Nonlinearity::Gelu),
        Some("Identity") => None,
        Some(_) => return Err(config.unsupported(FUNCTION, "the supported ones are Identity, Tanh and GELU")),
    };
    if config.flag("use_residual", false)? {
        return Err(config.unsupported("use_residual", "a residual around a Dense module is not supported"));
    }
    for key in ["module_input_name", "module_output_name"] {
        if config.text(key)?.is_some_and(|name| name != "sentence_embedding") {
            return Err(config.unsupported(key, "a Dense module is supported only on the sentence's embedding"));
        }
    }
    let width = config.count("out_features", 1..=MAX_DENSE_WIDTH)?.ok_or_else(|| config.missing("out_features"))?;
    Ok(Dense { folder: folder.into(), width, bias: config.flag("bias", true)?, function })
}
