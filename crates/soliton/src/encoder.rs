//! Embeddings and reranking.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use soliton_engine::Batcher;
use soliton_graph::encoder::Sample;
use soliton_models::{EncoderCheckpoint, Framing, Reading, Task, Unfit};

use crate::model::to_internal;
use crate::{Error, ErrorKind, Model, Result, Stats, TokenId};

/// How an [`Encoder`] takes its inputs.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EncodeOptions {
    prompt_name: Option<String>,
    dimensions: Option<usize>,
    truncate: bool,
}

impl EncodeOptions {
    /// The checkpoint's default prompt, whole vectors, and no truncation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the checkpoint's prompt of this name, such as `query`, before each text or before a query.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.prompt_name = Some(name.into());
        self
    }

    /// Keeps this many of an embedding's first numbers, before any normalisation.
    pub fn dimensions(mut self, dimensions: usize) -> Self {
        self.dimensions = Some(dimensions);
        self
    }

    /// Whether an input that is longer than the context loses its end. By default it is an error.
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.truncate = truncate;
        self
    }
}

/// A model that embeds texts, or a cross-encoder that scores documents against a query. Clones share it, from any
/// thread. Calls block, and those that wait together share batches. No input changes another's result by a bit.
///
/// ```no_run
/// use soliton::{EncodeOptions, Encoder};
///
/// let encoder = Encoder::load("sentence-transformers/all-MiniLM-L6-v2")?;
/// let vectors = encoder.embed(&["The sky is blue.", "The sea is salt."], &EncodeOptions::new())?;
/// # Ok::<(), soliton::Error>(())
/// ```
#[derive(Clone)]
pub struct Encoder(Arc<Loaded>);

struct Loaded {
    checkpoint: EncoderCheckpoint,
    batcher: Batcher,
}

impl Encoder {
    /// Loads a hub id or a checkpoint's folder. For options, see [`ModelBuilder::load_encoder`](crate::ModelBuilder::load_encoder).
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Model::builder(model).load_encoder()
    }

    pub(crate) fn new(checkpoint: EncoderCheckpoint, batcher: Batcher) -> Self {
        Self(Arc::new(Loaded { checkpoint, batcher }))
    }

    /// Whether it is for [`Self::rerank`], and not for [`Self::embed`].
    pub fn is_reranker(&self) -> bool {
        matches!(self.0.checkpoint.task, Task::Rerank { .. })
    }

    /// The numbers in a whole embedding.
    pub fn dimensions(&self) -> usize {
        self.0.checkpoint.dimensions()
    }

    /// The most tokens in an input, with its prompt and its special tokens.
    pub fn context(&self) -> usize {
        self.0.checkpoint.context()
    }

    /// The device, for people to read.
    pub fn device_name(&self) -> &str {
        self.0.batcher.device()
    }

    /// The inputs' tokens count as `prefill_tokens`.
    pub fn stats(&self) -> Stats {
        Stats::new(self.0.batcher.stats())
    }

    /// A vector for each text, pooled and normalised as the checkpoint says.
    pub fn embed(&self, texts: &[impl AsRef<str> + Sync], options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        self.run(self.0.checkpoint.texts(texts, self.reading(false, options)?), options)
    }

    /// As [`Self::embed`], for ids that have their prompt and the model's special tokens already.
    pub fn embed_tokens(&self, inputs: &[impl AsRef<[TokenId]>], options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        if options.prompt_name.is_some() {
            return Err(Error::input("ids get no prompt; embed text, or name none"));
        }
        let lists: Vec<_> = inputs.iter().map(|ids| to_internal(ids.as_ref())).collect();
        self.run(self.0.checkpoint.ids(&lists, Framing::Checked, self.reading(false, options)?), options)
    }

    /// A score for each document, in their order. The higher, the better it answers the query.
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str> + Sync],
        options: &EncodeOptions,
    ) -> Result<Vec<f32>> {
        Ok(self.run(self.0.checkpoint.pairs(query, documents, self.reading(true, options)?), options)?.concat())
    }

    fn reading(&self, reranks: bool, options: &EncodeOptions) -> Result<Reading<'_>> {
        let checkpoint = &self.0.checkpoint;
        if reranks != self.is_reranker() {
            let purpose =
                if reranks { "embeds texts, and is no reranker" } else { "is a reranker, and embeds no text" };
            return Err(Error::input(format!("{} {purpose}", checkpoint.name)));
        }
        if options.dimensions.is_some_and(|dimensions| !(1..=self.dimensions()).contains(&dimensions)) {
            return Err(Error::input(format!("dimensions must be from 1 to {}", self.dimensions())));
        }
        let prompt = checkpoint.prompt(options.prompt_name.as_deref()).map_err(Error::input)?;
        let truncate = options.truncate.then_some(usize::MAX);
        Ok(Reading { prompt, truncate, document_tokens: None, total_tokens: usize::MAX })
    }

    fn run(&self, samples: Result<Vec<Sample>, Unfit>, options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        let samples = samples.map_err(|Unfit { index, is_too_long, problem }| {
            let name = index.map_or_else(|| "the query or the prompt".into(), |index| format!("input {index}"));
            match is_too_long {
                true => Error::new(ErrorKind::ContextExceeded, format!("{name} {problem}; shorten it, or truncate")),
                false => Error::input(format!("{name} {problem}")),
            }
        })?;
        let mut vectors = self.0.batcher.submit(samples).and_then(|job| job.wait()).map_err(Error::engine)?;
        vectors.iter_mut().for_each(|vector| self.0.checkpoint.task.finish(vector, options.dimensions));
        Ok(vectors)
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder").field("name", &self.0.checkpoint.name).field("device", &self.device_name()).finish()
    }
}
