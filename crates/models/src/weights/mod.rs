//! Weights in safetensors files, mapped. Quantised matrices, and experts that do not lie end to end, are copied as they
//! are read.

mod quantised;
mod stacks;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use soliton_graph::{Format, SourceError, SourceFile, Tensor, TensorSource, WeightRole, WeightSpec};

use self::quantised::Scheme;
use crate::family::{Config, Stack};
use crate::files::{self, CONFIG, WEIGHTS, WEIGHTS_INDEX};
use crate::interleaved::{Field, Projection};
use crate::layout::{self, Style};
use crate::mapped::Region;
use crate::settings::Settings;
use crate::{Error, Result, mtp, preview};

const ONE_CHECKPOINT: &str = "check that config.json and the weights are from one checkpoint";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// The parts of a multimodal checkpoint that the text model does not need: images, sound and multi-token prediction.
const IDLE: [&str; 10] = [
    "model.vision_model.",
    "model.connector.",
    "model.visual.",
    "model.vision_tower.",
    "model.vision_embedder.",
    "model.embed_vision.",
    "model.multi_modal_projector.",
    "model.audio_tower.",
    "model.embed_audio.",
    "model.mtp.",
];
/// Where multimodal checkpoints keep the text model, with what it is called alone. The first match counts.
const TEXT_SCOPES: [(&str, &str); 4] = [
    ("model.text_model.", "model."),
    ("model.language_model.lm_head.", "lm_head."),
    ("model.language_model.model.", "model."),
    ("model.language_model.", "model."),
];

pub struct Weights {
    folder: PathBuf,
    files: Vec<Arc<dyn SourceFile>>,
    tensors: HashMap<String, Stored>,
    /// See [`Config::expert_count`].
    experts: usize,
    interleaved_experts: bool,
    stacks: &'static [Stack],
}

struct Stored {
    file: PathBuf,
    dtype: Dtype,
    shape: Vec<usize>,
    /// Its bytes, in order. There are none if only its header was read.
    data: Vec<Region>,
}

impl Stored {
    fn bytes(&self) -> Bytes {
        Region::joined(&self.data)
    }

    fn check_type(&self, name: &str, dtype: Dtype) -> Result<()> {
        if self.dtype != dtype {
            return Err(Error::unsupported(&self.file, format!("{name} is {:?}, but must be {dtype:?}", self.dtype)));
        }
        Ok(())
    }

    fn check_shape(&self, name: &str, shape: &[usize]) -> Result<()> {
        if self.shape != shape {
            let problem = format!("{name} has shape {:?}, but the config needs {shape:?}", self.shape);
            return Err(Error::file(&self.file, format!("{problem}; {ONE_CHECKPOINT}")));
        }
        Ok(())
    }
}

/// From a tensor's name in its file to its slot's, if it has one.
type Rename<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The headers of weight files that are not here, each with the file's name.
pub type Headers = [(PathBuf, Metadata)];

type Plain = (String, Format, Vec<usize>, Region);

/// A tensor with its name.
type Holder<'a> = (&'a String, &'a Stored);

/// A slot's format, and the tensors that hold it.
struct Found<'a> {
    format: Format,
    holders: Vec<Holder<'a>>,
    /// If they are FP8 or NVFP4.
    scheme: Option<Scheme>,
}

pub fn present(folder: &Path) -> bool {
    [WEIGHTS, WEIGHTS_INDEX].iter().any(|name| files::present(&folder.join(name)))
}

/// The names of the files in `folder` that hold the weights.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    if files::present(&folder.join(WEIGHTS)) {
        return Ok([WEIGHTS.into()].into());
    }
    if !present(folder) {
        let problem = format!("has neither {WEIGHTS} nor {WEIGHTS_INDEX}");
        return Err(Error::not_found(
            folder,
            format!("{problem}; download the weights, or convert them to safetensors"),
        ));
    }
    let index = Settings::read(&folder.join(WEIGHTS_INDEX))?;
    let map = index.section("weight_map")?;
    let name = |(tensor, file): (&String, &serde_json::Value)| match file.as_str() {
        Some(name) if Path::new(name).file_name() == Some(name.as_ref()) => Ok(name.to_owned()),
        _ => Err(map.invalid(tensor, "the name of a file beside the index")),
    };
    let names = map.entries().map(name).collect::<Result<BTreeSet<_>>>()?;
    if names.is_empty() { Err(index.missing("weight_map")) } else { Ok(names) }
}

pub fn parse<'a>(path: &Path, bytes: &'a [u8]) -> Result<SafeTensors<'a>> {
    SafeTensors::deserialize(bytes).map_err(|error| {
        let problem = match error {
            SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::MetadataIncompleteBuffer => {
                format!("is truncated or damaged: its {} bytes are not what its header describes", bytes.len())
            }
            SafeTensorError::InvalidHeaderDeserialization(error) if error.is_data() => {
                let remedy = "use a checkpoint in BF16, F16 or F32, or a GGUF file";
                return Error::unsupported(
                    path,
                    format!("has a header that is not supported ({error:.120}); {remedy}", error = error.to_string()),
                );
            }
            error => format!("is not a valid safetensors file ({error})"),
        };
        Error::file(path, format!("{problem}; {}", files::download_again(path)))
    })
}

/// A tensor's name in the text model, unless text does not need it.
pub fn text_name(name: &str) -> Option<String> {
    // A model that was saved without its head has no `model.` in its names.
    let name =
        if name.starts_with("lm_head.") || name.starts_with("model.") { name.into() } else { format!("model.{name}") };
    let renamed = TEXT_SCOPES.iter().find_map(|(scope, alone)| Some(format!("{alone}{}", name.strip_prefix(scope)?)));
    let name = renamed.unwrap_or(name);
    (!IDLE.iter().any(|scope| name.starts_with(scope))).then_some(name)
}

/// A tensor's name in the MTP layer, if it belongs to that.
fn mtp_name(name: &str) -> Option<String> {
    Some(name.strip_prefix("model.").unwrap_or(name)).filter(|name| name.starts_with(mtp::SCOPE)).map(String::from)
}

fn module_of(tensor: &str) -> Option<&str> {
    tensor.rsplit_once('.').map(|(module, _)| module)
}

pub fn format_of(file: &Path, name: &str, dtype: Dtype) -> Result<Format> {
    match dtype {
        Dtype::BF16 => Ok(Format::Bf16),
        Dtype::F16 => Ok(Format::F16),
        Dtype::F32 => Ok(Format::F32),
        _ => {
            Err(Error::unsupported(file, format!("{name} is {dtype:?}, but the supported types are BF16, F16 and F32")))
        }
    }
}

impl Weights {
    /// Any `headers` stand in for the folder's weight files.
    pub fn open(folder: &Path, headers: Option<&Headers>, config: &Config) -> Result<Self> {
        Self::open_part(folder, headers, config, text_name)
    }

    /// The MTP layer's, checked.
    pub fn open_mtp(folder: &Path, headers: Option<&Headers>, config: &Config) -> Result<Self> {
        let weights = Self::open_part(folder, headers, config, mtp_name)?;
        if weights.tensors.is_empty() {
            return Err(mtp::absent(folder));
        }
        weights.check(&mtp::tensors(config)).map(|()| weights)
    }

    /// The tensors that `rename` has a name for.
    fn open_part(
        folder: &Path,
        headers: Option<&Headers>,
        config: &Config,
        rename: fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let storage = &config.family.storage;
        let mut weights = Self {
            experts: config.expert_count(),
            interleaved_experts: storage.interleaved_experts,
            stacks: storage.stacks,
            ..Self::empty(folder)
        };
        match headers {
            Some(headers) => headers.iter().try_for_each(|(file, header)| weights.add_header(file, header, &rename))?,
            None => weights.add_folder(folder, &rename)?,
        }
        for name in (storage.unused)(config) {
            weights.tensors.remove(&name);
        }
        for &stack in storage.stacks {
            weights.unstack(stack);
        }
        if config.experts.is_some() {
            weights.stack_experts()?;
        }
        Ok(weights)
    }

    /// The tensors that `rename` has a name for, each of which is simply a slot.
    pub fn open_plain(folder: &Path, rename: Rename<'_>) -> Result<Self> {
        let mut weights = Self::empty(folder);
        weights.add_folder(folder, rename).map(|()| weights)
    }

    /// The name, the format, the shape and the bytes of each of [`Self::open_plain`]'s.
    pub fn plain_tensors(&self) -> Result<Vec<Plain>> {
        let plain = |(name, stored): Holder<'_>| {
            let format = format_of(&stored.file, name, stored.dtype)?;
            Ok((name.clone(), format, stored.shape.clone(), stored.data[0].clone()))
        };
        self.tensors.iter().map(plain).collect()
    }

    fn empty(folder: &Path) -> Self {
        let (files, tensors) = (Vec::new(), HashMap::new());
        Self { folder: folder.into(), files, tensors, experts: 1, interleaved_experts: false, stacks: &[] }
    }

    pub fn add_folder(&mut self, folder: &Path, rename: Rename<'_>) -> Result<()> {
        file_names(folder)?.into_iter().try_for_each(|name| self.add_file(&folder.join(name), rename))
    }

    fn add_file(&mut self, path: &Path, rename: Rename<'_>) -> Result<()> {
        let whole = Region::map(path)?;
        self.files.push(whole.file());
        let bytes = whole.bytes();
        let file = parse(path, &bytes)?;
        for (name, view) in file.iter() {
            let start = view.data().as_ptr().addr() - bytes.as_ptr().addr();
            let data = vec![whole.part(start..start + view.data().len())];
            let stored = Stored { file: path.into(), dtype: view.dtype(), shape: view.shape().into(), data };
            self.add_tensor(name, stored, rename)?;
        }
        Ok(())
    }

    fn add_header(&mut self, path: &Path, header: &Metadata, rename: Rename<'_>) -> Result<()> {
        header.tensors().into_iter().try_for_each(|(name, info)| {
            let stored = Stored { file: path.into(), dtype: info.dtype, shape: info.shape.clone(), data: Vec::new() };
            self.add_tensor(&name, stored, rename)
        })
    }

    fn add_tensor(&mut self, name: &str, stored: Stored, rename: Rename<'_>) -> Result<()> {
        let Some(name) = rename(name).filter(|name| !quantised::is_activation_scale(name)) else { return Ok(()) };
        if let Some(other) = self.tensors.get(&name).filter(|other| other.bytes() != stored.bytes()) {
            let problem = format!("holds another {name} than {} does", other.file.display());
            return Err(Error::file(&stored.file, format!("{problem}; use the shards of one checkpoint")));
        }
        self.tensors.insert(name, stored);
        Ok(())
    }

    /// Ties the head to the embedding, as the config asks, and says whether it did. As in transformers,
    /// either tensor may stand for both, and two that differ stay apart.
    pub fn tie(&mut self) -> bool {
        let contents = |name| self.tensors.get(name).map(|stored| (stored.dtype, stored.bytes()));
        if contents(HEAD).zip(contents(EMBEDDING)).is_some_and(|(head, embedding)| head != embedding) {
            tracing::warn!("{CONFIG} ties {HEAD} to the embedding, but the two differ, so each is used as it is");
            return false;
        }
        if let Some(head) = self.tensors.remove(HEAD) {
            self.tensors.entry(EMBEDDING.into()).or_insert(head);
        }
        true
    }

    /// Checks that each of the model's tensors is there.
    pub fn check(&self, specs: &[WeightSpec]) -> Result<()> {
        let mut unused: BTreeSet<&String> = self.tensors.keys().filter(|name| !name.ends_with(".inv_freq")).collect();
        let mut quantised_modules = BTreeSet::new();
        for spec in specs {
            let found = self.find(spec)?;
            quantised_modules.extend(found.scheme.and(module_of(&spec.name)));
            for (name, _) in found.holders {
                unused.remove(name);
            }
        }
        // It may be a zero point, a permutation, or a scale of the input that the weights have been divided by.
        if let Some(name) = unused.iter().find(|name| module_of(name).is_some_and(|of| quantised_modules.contains(of)))
        {
            let problem = format!("holds {name:?}, which is not a part of plain FP8 or NVFP4");
            return Err(Error::unsupported(&self.tensors[*name].file, format!("{problem}; use another checkpoint")));
        }
        if let Some(first) = unused.first() {
            let (folder, count) = (self.folder.display(), unused.len());
            tracing::warn!("{folder}: {CONFIG} has no place for {count} of the tensors, such as {first:?}");
        }
        Ok(())
    }

    fn projection<'a>(&self, spec: &'a WeightSpec) -> Option<Projection<'a>> {
        Projection::of(spec, self.experts).filter(|_| self.interleaved_experts)
    }

    fn find(&self, spec: &WeightSpec) -> Result<Found<'_>> {
        let Some(projection) = self.projection(spec) else {
            let shape = layout::shape(spec, Style::Transformers, self.experts);
            let quantised = if spec.role == WeightRole::Matrix { self.quantised(&spec.name, &shape)? } else { None };
            return quantised.map_or_else(|| self.floats(&spec.name, &shape), Ok);
        };
        let place = |field| (projection.name(field), projection.shape(field));
        let has = |field| self.tensors.contains_key(&projection.name(field));
        match *projection.fields(has(Field::Codes) || has(Field::Exponents)) {
            [field] => self.floats(&projection.name(field), &projection.shape(field)),
            ref fields => self.mxfp4(fields.iter().copied().map(place)),
        }
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Found<'_>> {
        let (name, stored) = self.stored(name)?;
        let format = format_of(&stored.file, name, stored.dtype)?;
        stored.check_shape(name, shape)?;
        Ok(Found { format, holders: vec![(name, stored)], scheme: None })
    }

    /// Takes the names and the shapes of its fields.
    fn mxfp4(&self, fields: impl Iterator<Item = (String, Vec<usize>)>) -> Result<Found<'_>> {
        let mut holders = Vec::new();
        for (name, shape) in fields {
            let (name, stored) = self.stored(&name)?;
            stored.check_type(name, Dtype::U8)?;
            stored.check_shape(name, &shape)?;
            holders.push((name, stored));
        }
        Ok(Found { format: Format::Mxfp4, holders, scheme: None })
    }

    fn stored(&self, name: &str) -> Result<Holder<'_>> {
        let problem = || format!("the weights have no tensor {}; {ONE_CHECKPOINT}", self.spellings(name));
        self.tensors.get_key_value(name).ok_or_else(|| Error::file(&self.folder, problem()))
    }
}

impl TensorSource for Weights {
    fn format(&self, spec: &WeightSpec) -> std::result::Result<Format, SourceError> {
        Ok(self.find(spec).map_err(|error| SourceError(error.to_string()))?.format)
    }

    fn tensor(&self, spec: &WeightSpec) -> std::result::Result<Tensor, SourceError> {
        if self.files.is_empty() {
            return Err(preview::not_fetched(spec));
        }
        let Found { format, holders, scheme } = self.find(spec).map_err(|error| SourceError(error.to_string()))?;
        holders.iter().flat_map(|(_, stored)| &stored.data).try_for_each(|region| region.file().check())?;
        if let Some(scheme) = scheme {
            return scheme.read(spec, if spec.name.contains(layout::EXPERTS) { self.experts } else { 1 }, &holders);
        }
        let mut stored: Vec<_> = holders.iter().map(|(_, stored)| stored.bytes()).collect();
        match self.projection(spec) {
            Some(projection) => projection.read(format, &stored),
            None => Ok(Tensor { format, rows: spec.rows, columns: spec.columns, data: stored.remove(0) }),
        }
    }

    fn files(&self) -> Vec<Arc<dyn SourceFile>> {
        self.files.clone()
    }
}
