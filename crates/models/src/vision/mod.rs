//! Images: their files, each family's processor and tower, and their place in a prompt. transformers is the reference.

mod family;
mod gemma4;
mod idefics3;
mod image;
pub(crate) mod mmproj;
mod qwen3_5;
mod resize;
mod sizing;
mod tensors;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use sha2::{Digest, Sha256};
use soliton_graph::encoder::{Sample, Shown, Tile, Tower};
use soliton_graph::{Graph, TokenId};

pub use self::family::Marks;
use self::family::{FAMILIES, Family, Parts, Preprocessing, Reading};
pub use self::image::{Image, MAX_PIXELS};
use self::tensors::Tensors;
use crate::family::Config;
use crate::files::{self, CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG};
use crate::settings::Settings;
use crate::{Error, Placement, Result, Tokenizer, gguf};

const VISION_CONFIG: &str = "vision_config";

/// Where a checkpoint's tower would be. Nothing of it is read until the first image, so text pays nothing for it.
#[derive(Clone)]
pub struct Vision {
    /// A checkpoint's folder or a GGUF file.
    path: PathBuf,
    /// The language model's family, and its width.
    language_model: &'static str,
    width: usize,
    most_tokens: Option<usize>,
    opened: Arc<Mutex<Option<Arc<Processor>>>>,
}

/// Turns images into a tower's samples, and into placeholders.
pub struct Processor {
    family: &'static Family,
    preprocessing: Preprocessing,
    filler: Option<TokenId>,
    tower: Arc<Tower>,
    /// With an image's bytes, it settles the image's rows.
    identity: String,
}

/// Whether a model of this family may have a tower in an `mmproj` file.
fn may_have_tower(language_model: &str) -> bool {
    FAMILIES.iter().any(|family| family.language_models.contains(&language_model))
}

/// Of a whole `config.json`.
pub(crate) fn tower_family(whole: &Settings) -> Option<&'static Family> {
    let name = whole.value("model_type")?.as_str().filter(|_| whole.value(VISION_CONFIG).is_some())?;
    FAMILIES.into_iter().find(|family| family.model_types.contains(&name))
}

impl Vision {
    pub(crate) fn new(path: &Path, config: &Config) -> Self {
        let (language_model, width) = (config.family.name, config.width);
        Self { path: path.into(), language_model, width, most_tokens: None, opened: Arc::default() }
    }

    /// Makes each image small enough to take at most this many placeholders, or the fewest that its family allows.
    pub fn limit_tokens(&mut self, tokens: usize) {
        (self.most_tokens, self.opened) = (Some(tokens.max(1)), Arc::default());
    }

    /// Whether there seems to be a tower, which is not opened.
    pub fn is_present(&self) -> bool {
        match self.path.is_dir() {
            true => Settings::read(&self.path.join(CONFIG)).is_ok_and(|whole| tower_family(&whole).is_some()),
            false => may_have_tower(self.language_model) && mmproj::find(&self.path).is_some(),
        }
    }

    /// Reads the tower's settings and checks its tensors, the first time that it succeeds.
    pub fn open(&self) -> Result<Arc<Processor>> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        match &*opened {
            Some(processor) => Ok(processor.clone()),
            None => Ok(opened.insert(Arc::new(self.read()?)).clone()),
        }
    }

    fn read(&self) -> Result<Processor> {
        let (family, mut parts) = if self.path.is_dir() { self.folder_parts()? } else { self.gguf_parts()? };
        let mut graph = Graph::new();
        let mut preprocessing = (family.build)(&mut graph, &mut parts)?;
        parts.tensors.check(graph.weights())?;
        if let Some(tokens) = self.most_tokens {
            preprocessing.sizing = preprocessing.sizing.within(tokens, &preprocessing.patching);
        }
        let Reading { sections, bidirectional, filler } = (family.reading)(&parts.whole.section("text_config")?)?;
        let identity = format!("{:?} {preprocessing:?}", parts.vision.path());
        let tower =
            Arc::new(Tower { graph: Arc::new(graph), weights: Box::new(parts.tensors), sections, bidirectional });
        Ok(Processor { family, preprocessing, filler, tower, identity })
    }

    fn gguf_parts(&self) -> Result<(&'static Family, Parts)> {
        if !may_have_tower(self.language_model) {
            return Err(text_only());
        }
        let absent = "the model reads only text, since no mmproj file is beside it; \
                      if it has one, pull the model again, or put that file in its folder";
        let path = mmproj::find(&self.path).ok_or_else(|| Error::NotFound(absent.into()))?;
        tracing::info!("taking the vision tower in {}", path.display());
        mmproj::read(&path, &gguf::map_parts(&self.path)?.1[0].metadata, self.language_model, self.width)
    }

    fn folder_parts(&self) -> Result<(&'static Family, Parts)> {
        let whole = Settings::read(&self.path.join(CONFIG))?;
        let Some(family) = tower_family(&whole) else {
            let names = FAMILIES.map(|family| family.model_types.join(", ")).join(", ");
            let unsupported = whole.unsupported("model_type", format!("images are supported only for {names}"));
            return Err(if whole.value(VISION_CONFIG).is_some() { unsupported } else { text_only() });
        };
        let nested = Settings::read_or_empty(&self.path.join(PROCESSOR_CONFIG))?;
        let processor = if nested.value("image_processor").is_some() {
            nested.section("image_processor")?
        } else if files::present(&self.path.join(PREPROCESSOR_CONFIG)) {
            Settings::read(&self.path.join(PREPROCESSOR_CONFIG))?
        } else {
            let remedy = "run `soliton pull` on the model again, or copy that file from its base model";
            return Err(Error::not_found(&self.path, format!("has no {PREPROCESSOR_CONFIG}; for images, {remedy}")));
        };
        let (vision, tensors) = (whole.section(VISION_CONFIG)?, Tensors::of_folder(&self.path, family.scopes)?);
        Ok((family, Parts { whole, vision, processor, tensors, out_width: self.width }))
    }
}

fn text_only() -> Error {
    Error::NotFound("the model reads only text, so remove the images".into())
}

impl Processor {
    pub fn marks(&self) -> Marks {
        self.family.marks
    }

    /// Takes a rendered prompt, which has one placeholder for each of the `images`, to the tokens that the model sees.
    pub fn expand(
        &self,
        tokenizer: &Tokenizer,
        tokens: &[TokenId],
        images: &[Image],
    ) -> Result<(Vec<TokenId>, Vec<Shown>)> {
        let spelling = self.family.marks.placeholder;
        let placeholder = tokenizer.token_id(spelling).ok_or_else(|| {
            Error::Text(format!("the tokenizer has no {spelling}; for images, use the one that belongs to this model"))
        })?;
        let mut texts = tokens.split(|&token| token == placeholder);
        let places = texts.clone().count() - 1;
        if places != images.len() {
            let problem = format!("the prompt has {places} of {spelling} for {} images", images.len());
            return Err(Error::Template(format!("{problem}; use a chat template that writes one for each")));
        }

        let Preprocessing { sizing, filter, patching } = self.preprocessing;
        let (mut expanded, mut shown) = (texts.next().unwrap_or_default().to_vec(), Vec::new());
        for (image, text) in images.iter().cloned().zip(texts) {
            let (layout, mut tiles) = (sizing.layout(image.size(), &patching), Vec::new());
            for token in tokenizer.encode(&(self.family.expansion)(layout.tiles), Placement::Verbatim)? {
                if token != placeholder {
                    expanded.push(token);
                    continue;
                }
                let key = Sha256::new().chain_update(image.digest()).chain_update(tiles.len().to_le_bytes());
                let key = key.chain_update(&self.identity).finalize().into();
                tiles.push(Tile { offset: expanded.len(), key, grid: layout.grid });
                expanded.extend(std::iter::repeat_n(self.filler.unwrap_or(token), layout.grid.squares()));
            }
            if tiles.len() != layout.samples() {
                return Err(Error::Text(format!("the tokenizer splits {spelling}; use the model's own tokenizer")));
            }
            expanded.extend(text);
            let samples =
                move || Ok(layout.cut(image.rgb()?, filter, patching.size).into_iter().map(Sample::picture).collect());
            shown.push(Shown { tower: self.tower.clone(), tiles, samples: Arc::new(samples) });
        }
        Ok((expanded, shown))
    }
}
