//! A tower's tensors, from safetensors or from an `mmproj` file, under transformers' names less any `model.`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use soliton_graph::{Format, SourceError, SourceFile, Tensor, TensorSource, WeightSpec};

use crate::gguf::Header;
use crate::mapped::Region;
use crate::weights::Weights;
use crate::{Error, Result};

/// Parts of transformers' names, each with what takes its place in GGUF's. They apply in order.
pub type Renames = &'static [(&'static str, &'static str)];

pub struct Tensors {
    path: PathBuf,
    files: Vec<Arc<dyn SourceFile>>,
    /// By the file's names.
    stored: HashMap<String, Held>,
    /// `None` for safetensors.
    renames: Option<Renames>,
    /// The slots that are not simply a tensor.
    derived: HashMap<String, Held>,
}

#[derive(Clone)]
struct Held {
    format: Format,
    shape: Vec<usize>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Mapped(Region),
    Made(Bytes),
}

impl Held {
    fn bytes(&self) -> Bytes {
        match &self.data {
            Data::Mapped(region) => region.bytes(),
            Data::Made(bytes) => bytes.clone(),
        }
    }

    fn numbers(&self) -> Vec<f32> {
        let mut numbers = vec![0.0; self.shape.iter().product()];
        self.format.decode(&self.bytes(), &mut numbers);
        numbers
    }
}

impl Tensors {
    /// Those of a checkpoint's tensors that are in one of the `scopes`.
    pub fn of_folder(folder: &Path, scopes: &[&str]) -> Result<Self> {
        let rename = |name: &str| {
            let name = name.strip_prefix("model.").unwrap_or(name);
            scopes.iter().any(|scope| name.starts_with(scope)).then(|| name.to_owned())
        };
        let weights = Weights::open_plain(folder, &rename)?;
        let stored = weights.plain_tensors()?.into_iter();
        let stored = stored.map(|(name, format, shape, data)| (name, Held { format, shape, data: Data::Mapped(data) }));
        let (files, stored) = (weights.files(), stored.collect());
        Ok(Self { path: folder.into(), files, stored, renames: None, derived: HashMap::new() })
    }

    pub fn of_gguf(file: &Region, header: &Header, renames: Renames) -> Self {
        let stored = header.tensors.iter().map(|entry| {
            let shape = entry.shape.iter().map(|&size| size as usize).collect();
            let data = Data::Mapped(file.part(entry.bytes.start as usize..entry.bytes.end as usize));
            (entry.name.clone(), Held { format: entry.format, shape, data })
        });
        let (path, files) = (header.metadata.path().into(), vec![file.file()]);
        Self { path, files, stored: stored.collect(), renames: Some(renames), derived: HashMap::new() }
    }

    pub fn is_gguf(&self) -> bool {
        self.renames.is_some()
    }

    fn stored_name(&self, name: &str) -> String {
        self.renames.unwrap_or_default().iter().fold(name.into(), |name, (ours, theirs)| name.replace(ours, theirs))
    }

    fn find(&self, name: &str) -> Option<&Held> {
        self.derived.get(name).or_else(|| self.stored.get(&self.stored_name(name)))
    }

    /// The outermost dimension first.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.find(name).map(|held| &held.shape[..])
    }

    /// Dimensions of 1 do not count, since formats differ in keeping them.
    fn get(&self, name: &str, shape: &[usize]) -> Result<&Held> {
        let problem = match self.find(name) {
            Some(held) if held.shape.iter().filter(|&&it| it != 1).eq(shape.iter().filter(|&&it| it != 1)) => {
                return Ok(held);
            }
            Some(held) => {
                format!("{} has shape {:?}, but the model needs {shape:?}", self.stored_name(name), held.shape)
            }
            None => format!("has no tensor {}", self.stored_name(name)),
        };
        Err(Error::file(&self.path, format!("{problem}; for images, use the vision tower that belongs to this model")))
    }

    pub fn numbers(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.get(name, shape).map(Held::numbers)
    }

    /// Gives a slot these numbers.
    pub fn derive(&mut self, name: &str, shape: &[usize], numbers: &[f32]) {
        let data = Data::Made(numbers.iter().flat_map(|number| number.to_le_bytes()).collect());
        self.derived.insert(name.into(), Held { format: Format::F32, shape: shape.into(), data });
    }

    /// Gives each of the `slots` an equal part of a tensor, which has `whole` for its shape. Each part has `shape`.
    pub fn split(&mut self, name: &str, whole: &[usize], slots: &[String], shape: &[usize]) -> Result<()> {
        let Held { format, data, .. } = self.get(name, whole)?.clone();
        let Data::Mapped(region) = data else { unreachable!("only a file's tensors are split") };
        let bytes = region.bytes().len() / slots.len();
        for (index, slot) in slots.iter().enumerate() {
            let data = Data::Mapped(region.part(index * bytes..(index + 1) * bytes));
            self.derived.insert(slot.clone(), Held { format, shape: shape.into(), data });
        }
        Ok(())
    }

    /// Makes each of two names mean the other's tensor, if either has one.
    pub fn swap(&mut self, names: [&str; 2]) {
        let held = names.map(|name| self.find(name).cloned());
        for (name, held) in names.into_iter().rev().zip(held) {
            self.derived.extend(held.map(|held| (name.into(), held)));
        }
    }

    pub fn check(&self, specs: &[WeightSpec]) -> Result<()> {
        specs.iter().try_for_each(|spec| self.get(&spec.name, &[spec.rows, spec.columns]).map(drop))
    }

    fn slot(&self, spec: &WeightSpec) -> std::result::Result<&Held, SourceError> {
        self.get(&spec.name, &[spec.rows, spec.columns]).map_err(|error| SourceError(error.to_string()))
    }
}

/// Encoders multiply floats, so a quantised tensor is decoded as it loads.
impl TensorSource for Tensors {
    fn format(&self, spec: &WeightSpec) -> std::result::Result<Format, SourceError> {
        self.slot(spec).map(|held| if held.format.is_quantised() { Format::F32 } else { held.format })
    }

    fn tensor(&self, spec: &WeightSpec) -> std::result::Result<Tensor, SourceError> {
        self.check_files()?;
        let (held, format) = (self.slot(spec)?, self.format(spec)?);
        let data = match held.format.is_quantised() {
            true => held.numbers().into_iter().flat_map(f32::to_le_bytes).collect(),
            false => held.bytes(),
        };
        Ok(Tensor { format, rows: spec.rows, columns: spec.columns, data })
    }

    fn files(&self) -> Vec<Arc<dyn SourceFile>> {
        self.files.clone()
    }
}
