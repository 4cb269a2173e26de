//! What an encoder's small files say: all but its weights and its tokenizer.

use std::path::Path;

use soliton_graph::encoder::Pooling;
use soliton_graph::{Graph, Scope, Value};

use super::Task;
use super::modules::{self, Modules, torch_class};
use crate::family::config::quantised_format;
use crate::family::{self, Config, bert, qwen3};
use crate::files::{CONFIG, MODULES};
use crate::settings::Settings;
use crate::{Error, Result, weights};

pub struct Outline {
    pub graph: Graph,
    pub task: Task,
    pub modules: Modules,
    pub vocab: usize,
    /// The most tokens that have a position.
    pub max_context: usize,
    /// How many texts of a pair the model tells apart.
    pub segments: usize,
    is_decoder: bool,
}

/// Whether `folder`, with this config, holds an encoder. A decoder is one only if its modules pool it.
pub fn is_encoder(folder: &Path, settings: &Settings) -> bool {
    if is_qwen3(settings) { modules::lists_pooling(folder) } else { bert::Family::of(settings).is_some() }
}

/// Whether a checkpoint's results depend on sentence-transformers' files, or on its lack of them.
#[cfg(feature = "hub")]
pub fn may_be_encoder(settings: &Settings, has_modules: bool) -> bool {
    bert::Family::of(settings).is_some() || (has_modules && is_qwen3(settings))
}

fn is_qwen3(settings: &Settings) -> bool {
    settings.value("model_type").is_some_and(|name| name == qwen3::FAMILY.name)
}

impl Outline {
    pub fn read(folder: &Path) -> Result<Self> {
        let settings = Settings::read(&folder.join(CONFIG))?;
        if quantised_format(&settings)?.is_some() {
            return Err(settings.unsupported("quantization_config", "an encoder's weights must be BF16, F16 or F32"));
        }
        if settings.value("auto_map").is_some() {
            return Err(settings.unsupported("auto_map", "a model with code of its own may have other equations"));
        }
        match bert::Family::of(&settings) {
            Some(family) => Self::of_bert(folder, family, &settings),
            None if is_qwen3(&settings) => Self::of_qwen3(folder, settings),
            None => {
                let names = bert::FAMILIES.map(|family| family.name).join(", ");
                Err(settings.unsupported("model_type", format!("the supported encoders are {names} and qwen3")))
            }
        }
    }

    fn of_bert(folder: &Path, family: bert::Family, settings: &Settings) -> Result<Self> {
        let (config, modules) = (bert::Config::from_settings(family, settings)?, Modules::read(folder)?);
        let mut graph = Graph::new();
        let hidden = bert::trunk(&mut graph, &config);
        let classifies = family::classes(settings)?.iter().any(|class| class.ends_with("ForSequenceClassification"));
        let task = if classifies && modules.pooling.is_none() {
            bert::classify(&mut graph, &config, hidden);
            ranking(settings, &modules)?
        } else {
            embedding(&mut graph, hidden, &modules)
        };
        let segments = if family.is_roberta { 1 } else { config.segments };
        Ok(Self { graph, task, modules, vocab: config.vocab, max_context: config.context, segments, is_decoder: false })
    }

    fn of_qwen3(folder: &Path, mut settings: Settings) -> Result<Self> {
        let modules = Modules::read(folder)?;
        if modules.pooling.is_none() {
            let remedy = "give an embedding model, and if this is one from the hub, `soliton pull` it again";
            return Err(Error::unsupported(folder, format!("is a decoder with no pooling in a {MODULES}; {remedy}")));
        }
        // It may have been saved with its head or without.
        qwen3::FAMILY.label(&mut settings);
        let config = Config::from_settings(&settings)?;
        let mut graph = config.graph();
        let hidden = graph.remove_head();
        let task = embedding(&mut graph, hidden, &modules);
        let max_context = config.max_context();
        Ok(Self { graph, task, modules, vocab: config.vocab, max_context, segments: 1, is_decoder: true })
    }

    /// The slot of one of the transformer's tensors, if it has one.
    pub fn tensor_name(&self, name: &str) -> Option<String> {
        if self.is_decoder {
            weights::text_name(name).filter(|name| !name.starts_with("lm_head."))
        } else {
            bert::tensor_name(name, matches!(self.task, Task::Rerank { .. }))
        }
    }
}

/// With no modules, sentence-transformers takes the mean.
fn embedding(g: &mut Graph, hidden: Value, modules: &Modules) -> Task {
    let mut x = g.pool(hidden, modules.pooling.unwrap_or(Pooling::Mean));
    for dense in &modules.dense {
        x = g.linear(x, Scope::root().get(&dense.folder).get("linear"), dense.width, dense.bias);
        x = dense.function.map_or(x, |function| g.activate(x, function));
    }
    Task::Embed { normalises: modules.normalises }
}

fn ranking(settings: &Settings, modules: &Modules) -> Result<Task> {
    let named = settings.section("id2label")?.entries().count();
    let labels = if named > 0 { named } else { settings.count("num_labels", 1..=u32::MAX as usize)?.unwrap_or(2) };
    if labels != 1 {
        let problem = format!("describes a classifier with {labels} labels, but a reranker has one");
        return Err(Error::unsupported(settings.path(), problem));
    }
    // Where each release of sentence-transformers keeps it, the newest first.
    let section = settings.section("sentence_transformers")?;
    let places = [
        (&modules.settings, "activation_fn"),
        (&section, "activation_fn"),
        (settings, "sbert_ce_default_activation_function"),
    ];
    for (place, key) in places {
        match torch_class(place, key)?.as_deref() {
            None => {}
            Some("Identity") => return Ok(Task::Rerank { sigmoid: false }),
            Some("Sigmoid") => break,
            Some(_) => return Err(place.unsupported(key, "the supported ones are Identity and Sigmoid")),
        }
    }
    Ok(Task::Rerank { sigmoid: true })
}
