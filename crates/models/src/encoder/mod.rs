//! Checkpoints that embed texts or score pairs of them. sentence-transformers is the reference for their files.

pub(crate) mod modules;
pub(crate) mod outline;
mod samples;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use soliton_graph::{Graph, TensorSource};

use self::outline::{Outline, is_encoder};
pub use self::samples::{Framing, Reading, Unfit};
use crate::files::{self, CONFIG, MODULES, TOKENIZER, TOKENIZER_CONFIG};
use crate::settings::Settings;
use crate::text::{FramedTokenizer, TokenizerConfig};
use crate::weights::Weights;
use crate::{Error, Progress, Result, locate};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// A vector for each text, which may be given a length of 1.
    Embed { normalises: bool },
    /// A score for each pair: the logit, or its sigmoid.
    Rerank { sigmoid: bool },
}

impl Task {
    /// From the graph's vector to the model's result. One that is cut to fewer `dimensions` is normalised after that.
    pub fn finish(self, vector: &mut Vec<f32>, dimensions: Option<usize>) {
        vector.truncate(dimensions.unwrap_or(usize::MAX));
        match self {
            Self::Embed { normalises: true } => {
                let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
                vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
            }
            Self::Rerank { sigmoid: true } => vector[0] = 1.0 / (1.0 + (-vector[0]).exp()),
            Self::Embed { normalises: false } | Self::Rerank { sigmoid: false } => {}
        }
    }
}

/// Everything about an encoder that does not depend on the device.
pub struct EncoderCheckpoint {
    /// What was asked for: a hub id or a path.
    pub name: String,
    pub graph: Arc<Graph>,
    /// Known to fill every slot of the graph.
    pub weights: Arc<dyn TensorSource>,
    pub task: Task,
    /// The most tokens in a sample.
    context: usize,
    /// The most that have a position.
    max_context: usize,
    vocab: usize,
    tokenizer: FramedTokenizer,
    prompts: BTreeMap<String, String>,
    default_prompt: String,
    include_prompt: bool,
}

impl EncoderCheckpoint {
    /// Whether `model` is one, and not a language model. A hub id that is not cached is downloaded.
    pub fn is_one(model: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<bool> {
        let folder = locate(model, progress)?;
        Ok(files::present(&folder.join(CONFIG)) && is_encoder(&folder, &Settings::read(&folder.join(CONFIG))?))
    }

    /// A folder or a hub id, as for [`Checkpoint::open`](crate::Checkpoint::open).
    pub fn open(model: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Self> {
        let folder = locate(model, progress)?;
        if !files::present(&folder.join(CONFIG)) {
            let rule =
                format!("an encoder is a folder with {CONFIG} and safetensors weights, and GGUF is not supported");
            return Err(Error::not_found(&folder, format!("has no {CONFIG}; {rule}")));
        }
        let outline = Outline::read(&folder)?;
        let mut weights = Weights::open_plain(&folder, &|name| outline.tensor_name(name))?;
        let Outline { graph, task, modules, vocab, max_context, segments, .. } = outline;
        for dense in &modules.dense {
            weights.add_folder(&folder.join(&dense.folder), &|name| Some(format!("{}.{name}", dense.folder)))?;
        }
        weights.check(graph.weights())?;
        let config = TokenizerConfig::read(&folder)?;
        let settings = Settings::read_or_empty(&folder.join(TOKENIZER_CONFIG))?;
        let tokenizer =
            FramedTokenizer::read(&folder.join(TOKENIZER), &config, &settings, modules.lower_case, segments)?;
        // A tokenizer with no limit states 1e30.
        let limit = settings.number("model_max_length", 1.0..=f64::MAX)?;
        let context = modules.max_seq_length.or(limit.map(|limit| limit as usize)).unwrap_or(max_context);
        if modules.pooling.is_none() && matches!(task, Task::Embed { .. }) {
            let name = model.display();
            tracing::warn!("{name} has no pooling in a {MODULES}, so an embedding is its tokens' mean, not normalised");
        }
        Ok(Self {
            name: model.display().to_string(),
            graph: Arc::new(graph),
            weights: Arc::new(weights),
            task,
            context: context.min(max_context),
            max_context,
            vocab,
            tokenizer,
            prompts: modules.prompts,
            default_prompt: modules.default_prompt,
            include_prompt: modules.include_prompt,
        })
    }

    /// The most tokens in a sample, with its prompt and its special tokens.
    pub fn context(&self) -> usize {
        self.context
    }

    /// It may be more than the checkpoint's own, as far as the model has positions.
    pub fn set_context(&mut self, context: usize) -> Result<()> {
        if !(1..=self.max_context).contains(&context) {
            let problem = format!("has {0} positions; give a --context from 1 to {0}", self.max_context);
            return Err(Error::unsupported(self.name.as_ref(), problem));
        }
        self.context = context;
        Ok(())
    }

    /// The numbers in a result.
    pub fn dimensions(&self) -> usize {
        self.graph.width(self.graph.logits())
    }

    /// The prompt of this name, or the default one. An error says which there are.
    pub fn prompt(&self, name: Option<&str>) -> std::result::Result<&str, String> {
        let Some(name) = name else { return Ok(&self.default_prompt) };
        self.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let names: Vec<_> = self.prompts.keys().map(String::as_str).collect();
            format!("the model has no prompt of this name; it has {}", names.join(", "))
        })
    }
}
