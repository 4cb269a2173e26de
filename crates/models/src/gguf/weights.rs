//! Weights in GGUF files. They stay mapped, but for those whose rows must be copied into order or given their scales.

use std::collections::HashMap;
use std::sync::Arc;

use soliton_graph::{Format, SourceError, SourceFile, Tensor, TensorSource, WeightRole, WeightSpec};

use super::names;
use super::outline::StoredTensor;
use crate::mapped::Region;
use crate::preview;
use crate::scaled::{self, Scales};

pub struct Weights {
    /// One for each part.
    pub files: Vec<Region>,
    /// By the graph's names.
    pub places: HashMap<String, StoredTensor>,
    pub head_dim: usize,
}

impl Weights {
    fn place(&self, spec: &WeightSpec) -> Result<&StoredTensor, SourceError> {
        let WeightSpec { name, rows, columns, .. } = spec;
        let fits = |place: &&StoredTensor| {
            let bytes: usize = place.runs.iter().map(ExactSizeIterator::len).sum();
            place.format.fits(*columns) && bytes == rows * place.format.row_bytes(*columns)
        };
        let problem = || SourceError(format!("the GGUF file has no {name} of {rows} by {columns}"));
        self.places.get(name).filter(fits).ok_or_else(problem)
    }
}

impl TensorSource for Weights {
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        let place = self.place(spec)?;
        Ok(if place.scales.is_some() { Format::ScaledNvfp4 } else { place.format })
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        let place = self.place(spec)?;
        self.files.get(place.part).ok_or_else(|| preview::not_fetched(spec))?.file().check()?;
        let mut data = place.bytes(&self.files);
        if place.interleaved {
            let outputs = if spec.role == WeightRole::Matrix { spec.rows } else { spec.columns };
            let size = data.len() / outputs;
            let output = |index| &data[names::stored_output(index, self.head_dim) * size..][..size];
            data = (0..outputs).map(output).collect::<Vec<_>>().concat().into();
        }
        let tensor = Tensor { format: place.format, rows: spec.rows, columns: spec.columns, data };
        let Some(scales) = &place.scales else { return Ok(tensor) };
        self.files[scales.part].file().check()?;
        let bytes = scales.bytes(&self.files);
        let mut values = vec![0.0; bytes.len() / scales.format.block_bytes()];
        scales.format.decode(&bytes, &mut values);
        let shape = [spec.rows / values.len(), spec.columns];
        scaled::with_global_scales(&tensor, &Scales::new(&spec.name, values, shape, shape)?)
    }

    fn files(&self) -> Vec<Arc<dyn SourceFile>> {
        self.files.iter().map(Region::file).collect()
    }
}
