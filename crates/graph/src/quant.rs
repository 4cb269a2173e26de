//! Quantising a model: which format each matrix gets, and a source that converts another's tensors.
//!
//! The recipes make llama.cpp's choices. They know a matrix by its place in the graph, never by its name.

use std::collections::HashMap;
use std::sync::Arc;

use crate::blocks::{Body, Mixing};
use crate::{Format, Graph, SourceError, SourceFile, Tensor, TensorSource, WeightId, WeightRole, WeightSpec};

/// A mix of formats, by llama.cpp's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    Q8_0,
    Q4_0,
    Q4KM,
}

impl Recipe {
    pub fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4KM => "q4_k_m",
        }
    }

    /// The format of each matrix, by slot name.
    ///
    /// # Panics
    ///
    /// If the graph is not a [decoder](Graph::decoder), which is a fault in its family.
    pub fn formats(self, graph: &Graph) -> HashMap<String, Format> {
        let matrices = graph.weights().iter().enumerate().filter(|(_, spec)| spec.role == WeightRole::Matrix);
        let favoured = self.favoured(graph);
        let usual = match self {
            Self::Q8_0 => Format::Q8_0,
            Self::Q4_0 => Format::Q4_0,
            Self::Q4KM => Format::Q4K,
        };
        let format = |index| favoured.get(&WeightId::from_index(index)).copied().unwrap_or(usual);
        matrices.map(|(index, spec)| (spec.name.clone(), fitting(format(index), spec.columns))).collect()
    }

    /// The matrices that get more bits than the others.
    fn favoured(self, graph: &Graph) -> HashMap<WeightId, Format> {
        let decoder = graph.decoder().expect("a family's graph is made of blocks");
        let mut favoured = HashMap::new();
        if self != Self::Q8_0 {
            favoured.insert(decoder.head.projection.weight, Format::Q6K);
        }
        // A router is small, and an error in it changes a token's experts.
        for block in decoder.blocks.iter().chain(decoder.mtp.iter().flat_map(|mtp| &mtp.blocks)) {
            let Body::Experts(experts) = block.body else { continue };
            favoured.insert(experts.router.projection.weight, Format::F32);
            if let Some(Mixing::Gated(gate)) = experts.shared.map(|shared| shared.mixing) {
                favoured.insert(gate.weight, Format::F32);
            }
        }
        if self == Self::Q4KM {
            let (mut values, mut downs, mut shared_downs) = (Vec::new(), Vec::new(), Vec::new());
            for block in &decoder.blocks {
                match block.body {
                    Body::Attention(attention) => {
                        values.extend(attention.append.and_then(|append| append.value).map(|value| value.weight));
                    }
                    // A recurrent layer's values come from one matrix with its queries and keys.
                    Body::Delta(delta) => values.push(delta.qkv.weight),
                    Body::Ffn { .. } => downs.push(block.out.weight),
                    Body::Experts(experts) => {
                        downs.push(block.out.weight);
                        shared_downs.extend(experts.shared.map(|shared| shared.down.weight));
                    }
                    Body::LayerInput { .. } => {}
                }
            }
            // In the 70B shape, the values are so small a share that another bit costs nothing.
            if graph.kv_layers().len() - usize::from(graph.has_mtp()) == 80 && graph.kv_layers()[0].heads.group() > 1 {
                favoured.extend(values.iter().map(|&weight| (weight, Format::Q5K)));
            }
            for weights in [values, downs, shared_downs] {
                let chosen = (0..weights.len()).filter(|&layer| is_sensitive(layer, weights.len()));
                favoured.extend(chosen.map(|layer| (weights[layer], Format::Q6K)));
            }
        }
        favoured
    }
}

/// The first and last eighths of the layers, and every third one between.
fn is_sensitive(layer: usize, layers: usize) -> bool {
    !(layers / 8..7 * layers / 8).contains(&layer) || (layer - layers / 8) % 3 == 2
}

/// `wanted`, or a format with smaller blocks and no fewer bits.
fn fitting(wanted: Format, columns: usize) -> Format {
    let smaller = if wanted == Format::Q4K { Format::Q5_0 } else { Format::Q8_0 };
    [wanted, smaller].into_iter().find(|format| format.fits(columns)).unwrap_or(Format::F16)
}

/// Another source's tensors, converted each time that they are asked for.
pub struct Quantised {
    pub source: Arc<dyn TensorSource>,
    /// By slot name. Other slots stay as they are.
    pub formats: HashMap<String, Format>,
}

/// A mapped source gives back a tensor's pages when the tensor is dropped. Asking again for each slab of this many
/// numbers keeps a large matrix from being resident all at once.
const SLAB: usize = 1 << 25;

impl TensorSource for Quantised {
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        self.formats.get(&spec.name).map_or_else(|| self.source.format(spec), |&format| Ok(format))
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        let format = self.format(spec)?;
        if format == self.source.format(spec)? {
            return self.source.tensor(spec);
        }
        self.convert(spec, format, SLAB.div_ceil(spec.columns))
    }

    fn files(&self) -> Vec<Arc<dyn SourceFile>> {
        self.source.files()
    }
}

impl Quantised {
    fn convert(&self, spec: &WeightSpec, format: Format, slab_rows: usize) -> Result<Tensor, SourceError> {
        let &WeightSpec { rows, columns, .. } = spec;
        let mut data = Vec::with_capacity(rows * format.row_bytes(columns));
        let mut computed = None;
        for first in (0..rows).step_by(slab_rows) {
            let source = computed.take().map_or_else(|| self.source.tensor(spec), Ok)?;
            let slab = Tensor::from_rows(format, slab_rows.min(rows - first), columns, |row, values, bytes| {
                source.format.decode(source.row(first + row), values);
                refuse_extremes(spec, first + row, values)?;
                format.encode(values, bytes);
                Ok(())
            })?;
            data.extend_from_slice(&slab.data);
            // A tensor that owns its bytes was computed for this call, as a merged one is, and would be again.
            computed = source.data.is_unique().then_some(source);
        }
        Ok(Tensor { format, rows, columns, data: data.into() })
    }
}

/// Scales are f16, so they could not stand for anything larger.
pub fn refuse_extremes(spec: &WeightSpec, row: usize, values: &[f32]) -> Result<(), SourceError> {
    let usable = |value: &f32| value.abs() <= half::f16::MAX.to_f32_const();
    // A fold, unlike a search, vectorises.
    if values.iter().fold(true, |all, value| all & usable(value)) {
        return Ok(());
    }
    let column = values.iter().take_while(|value| usable(value)).count();
    Err(SourceError(format!(
        "{} has {} at row {row}, column {column}, which cannot be quantised; check that the checkpoint is not damaged",
        spec.name, values[column]
    )))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use bytes::Bytes;

    use super::*;
    use crate::RandomWeights;

    struct Counting {
        mapped: bool,
        reads: AtomicUsize,
    }

    impl TensorSource for Counting {
        fn format(&self, _: &WeightSpec) -> Result<Format, SourceError> {
            Ok(Format::F16)
        }

        fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
            self.reads.fetch_add(1, Ordering::Relaxed);
            let tensor = RandomWeights { seed: 1, format: Format::F16 }.tensor(spec)?;
            Ok(if self.mapped { Tensor { data: Bytes::from_owner(tensor.data), ..tensor } } else { tensor })
        }
    }

    #[test]
    fn a_computed_matrix_is_read_once_and_a_mapped_one_for_each_slab() {
        let spec = WeightSpec { name: "w".into(), role: WeightRole::Matrix, rows: 5, columns: 32 };
        let [computed, mapped] = [false, true].map(|mapped| {
            let source = Arc::new(Counting { mapped, reads: AtomicUsize::new(0) });
            let quantised = Quantised { source: source.clone(), formats: HashMap::new() };
            (quantised.convert(&spec, Format::Q8_0, 2).unwrap().data, source.reads.load(Ordering::Relaxed))
        });
        assert_eq!((computed.1, mapped.1), (1, 3));
        assert_eq!(computed.0, mapped.0);
    }
}
