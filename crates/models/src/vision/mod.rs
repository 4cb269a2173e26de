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

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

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
    /// From when the language model was opened.
    versions: Versions,
    /// The language model's family, and its width.
    language_model: &'static str,
    width: usize,
    most_tokens: Option<usize>,
    /// Clones share it.
    opened: Arc<Mutex<Opened>>,
}

#[derive(Default)]
struct Opened {
    own: Option<Arc<Processor>>,
    /// That of the checkpoint whose weights have replaced this one's, if it has a tower.
    swapped: Option<Result<Arc<Processor>>>,
}

/// The length and the time of each file of weights.
type Versions = BTreeMap<PathBuf, (u64, SystemTime)>;

fn versions(path: &Path) -> Versions {
    let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let shards = entries.filter(|file| file.extension().is_some_and(|it| it == "safetensors"));
    let version = |file: PathBuf| {
        let metadata = file.metadata().ok().filter(|it| it.is_file())?;
        Some((file, (metadata.len(), metadata.modified().ok()?)))
    };
    shards.chain([path.into()]).filter_map(version).collect()
}

/// Turns images into a tower's samples, and into placeholders.
pub struct Processor {
    family: &'static Family,
    preprocessing: Preprocessing,
    filler: Option<TokenId>,
    tower: Arc<Tower>,
    /// As a `preprocessor_config.json`.
    settings: Settings,
    /// No other has it, even of the same path, so with an image's bytes it settles the image's rows.
    serial: u64,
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
        Self {
            path: path.into(),
            versions: versions(path),
            language_model,
            width,
            most_tokens: None,
            opened: Arc::default(),
        }
    }

    /// Makes each image small enough to take at most this many placeholders, or the fewest that its family allows.
    pub fn limit_tokens(&mut self, tokens: usize) {
        (self.most_tokens, self.opened) = (Some(tokens.max(1)), Arc::default());
    }

    /// Whether there seems to be a tower, which is not opened.
    pub fn is_present(&self) -> bool {
        let is_open = {
            let opened = self.opened();
            opened.swapped.as_ref().map(Result::is_ok).or(opened.own.is_some().then_some(true))
        };
        is_open.unwrap_or_else(|| match self.path.is_dir() {
            true => self.folder_family().is_some(),
            false => mmproj::find(&self.path).is_some_and(|path| mmproj::is_for(&path, self.language_model)),
        })
    }

    fn folder_family(&self) -> Option<&'static Family> {
        tower_family(&Settings::read(&self.path.join(CONFIG)).ok()?)
    }

    fn opened(&self) -> MutexGuard<'_, Opened> {
        self.opened.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For when the weights of `new` have replaced the language model's. This and its clones then open the tower of
    /// `new`, or their own if it has none. What is wrong with that tower is an error only for images.
    pub fn follow(&self, new: &Self) {
        // Both are opened now, since a run prunes its checkpoints.
        let own = self.open_own().ok();
        let swapped = (!new.lacks_tower()).then(|| new.read(own.as_ref().map(|own| &own.settings)).map(Arc::new));
        if let Some(Err(error)) = &swapped {
            tracing::warn!("images will be refused: {error}");
        }
        self.opened().swapped = swapped;
    }

    /// A tuning's export may keep the tower's config and drop its tensors.
    fn lacks_tower(&self) -> bool {
        let is_bare = |family: &Family| Tensors::of_folder(&self.path, family.scopes).is_ok_and(|it| it.is_empty());
        (!self.is_present() || self.folder_family().is_some_and(is_bare)) && self.check_versions().is_ok()
    }

    /// The language model's files stay mapped when others are renamed over them, but a tower is opened later, by path.
    fn check_versions(&self) -> Result<()> {
        let now = versions(&self.path);
        let changed = self.versions.iter().find(|&(file, version)| now.get(file) != Some(version));
        let problem = "was replaced or removed after the model was loaded; for images, load the model again";
        changed.map_or(Ok(()), |(file, _)| Err(Error::file(file, problem)))
    }

    /// Reads the tower's settings and checks its tensors, the first time that it succeeds.
    pub fn open(&self) -> Result<Arc<Processor>> {
        let swapped = self.opened().swapped.clone();
        swapped.unwrap_or_else(|| self.open_own())
    }

    fn open_own(&self) -> Result<Arc<Processor>> {
        match &mut self.opened().own {
            Some(processor) => Ok(processor.clone()),
            empty => Ok(empty.insert(Arc::new(self.read(None)?)).clone()),
        }
    }

    /// `inherited` settings stand for those of a folder that has no processor's.
    fn read(&self, inherited: Option<&Settings>) -> Result<Processor> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let parts = if self.path.is_dir() { self.folder_parts(inherited) } else { self.gguf_parts() };
        let (family, mut parts) = self.check_versions().and(parts)?;
        let mut graph = Graph::new();
        let mut preprocessing = (family.build)(&mut graph, &mut parts)?;
        parts.tensors.check(graph.weights())?;
        if let Some(tokens) = self.most_tokens {
            preprocessing.sizing = preprocessing.sizing.within(tokens, &preprocessing.patching);
        }
        let Reading { sections, bidirectional, filler } = (family.reading)(&parts.whole.section("text_config")?)?;
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        let tower =
            Arc::new(Tower { graph: Arc::new(graph), weights: Box::new(parts.tensors), sections, bidirectional });
        Ok(Processor { family, preprocessing, filler, tower, settings: parts.processor, serial })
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

    fn folder_parts(&self, inherited: Option<&Settings>) -> Result<(&'static Family, Parts)> {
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
        } else if let Some(settings) = inherited {
            settings.clone()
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

    fn key(&self, source: &[u8; 32], tile: usize) -> [u8; 32] {
        let key = Sha256::new().chain_update(source).chain_update(tile.to_le_bytes());
        key.chain_update(self.serial.to_le_bytes()).finalize().into()
    }

    /// The `images` that `maker` expanded, for this tower. It is `None` if the prompt would have been another.
    pub fn take_over(&self, maker: &Self, images: &[Shown]) -> Option<Vec<Shown>> {
        let take = |shown: &Shown| match self.serial == maker.serial {
            true => shown.clone(),
            false => {
                let tiles = shown.tiles.iter().map(|tile| Tile { key: self.key(&tile.key, 0), ..*tile }).collect();
                Shown { tower: self.tower.clone(), tiles, samples: shown.samples.clone() }
            }
        };
        let is_alike = (self.preprocessing, self.filler) == (maker.preprocessing, maker.filler);
        is_alike.then(|| images.iter().map(take).collect())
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
                let key = self.key(image.digest(), tiles.len());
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
