//! Opening a model from any of its GGUF files.

use std::path::Path;

use soliton_graph::{Penalties, Sampling};

use super::header::Header;
use super::mtp::Layer;
use super::outline::Outline;
use super::vocabulary::Vocabulary;
use super::weights::Weights;
use super::{config, parts};
use crate::family::Config;
use crate::mapped::Region;
use crate::settings::Settings;
use crate::text::TokenizerConfig;
use crate::{ChatTemplate, Result, generation};

pub struct Model {
    pub config: Config,
    /// As a `config.json`, if one can say the same.
    pub settings: Result<Settings>,
    pub weights: Weights,
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub vocabulary: Option<Vocabulary>,
    pub template: Result<ChatTemplate>,
    pub mtp: Layer,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        let (files, headers) = map_parts(path)?;
        Self::of(path, files, &headers)
    }

    /// With no `files` it has the model's sizes and formats, but neither its weights nor its RoPE factors.
    pub fn of(path: &Path, files: Vec<Region>, headers: &[Header]) -> Result<Self> {
        let Outline { settings, mut config, weights, rope_factors } = Outline::of(headers)?;
        let settings = match rope_factors.filter(|_| !files.is_empty()) {
            None => Ok(settings),
            Some((place, apply)) => {
                let mut values = vec![0.0; config.full.rope.rotary.frequencies.len()];
                place.format.decode(&place.bytes(&files), &mut values);
                apply(&mut config, &settings, &values)?
            }
        };
        let metadata = &headers[0].metadata;
        let vocabulary = Vocabulary::read(metadata, config.vocab)?;
        let no_tokens = TokenizerConfig::default();
        Ok(Self {
            mtp: Layer::of(path, &files, headers, &config),
            weights: Weights { files, places: weights, head_dim: config.full.heads.dim },
            sampling: generation::sampling(&config::generation(metadata), config.family.name)?,
            config,
            settings,
            penalties: generation::penalties(&config::generation(metadata))?,
            template: ChatTemplate::embedded(metadata, vocabulary.as_ref().map_or(&no_tokens, |found| &found.config)),
            vocabulary,
        })
    }
}

pub fn outline(path: &Path) -> Result<Outline> {
    Outline::of(&map_parts(path)?.1)
}

/// Refuses what [`Model::open`] would, from the headers of a model's parts alone.
#[cfg(feature = "hub")]
pub fn check(headers: &[Header]) -> Result<()> {
    let metadata = &headers[0].metadata;
    parts::paths(metadata)?;
    let model = Outline::of(headers)?.config;
    Vocabulary::read(metadata, model.vocab)?;
    generation::sampling(&config::generation(metadata), model.family.name).map(drop)
}

pub fn map_parts(path: &Path) -> Result<(Vec<Region>, Vec<Header>)> {
    let map = |path: &Path| {
        let file = Region::map(path)?;
        let bytes = file.bytes();
        Ok((file, Header::read(path, &bytes[..], bytes.len() as u64)?))
    };
    let given = map(path)?;
    let paths = parts::paths(&given.1.metadata)?;
    let mut given = Some(given);
    paths.iter().map(|part| given.take_if(|_| part == path).map_or_else(|| map(part), Ok)).collect()
}
