//! Weights: floats stay where their source put them, and quantised products are repacked.

use std::cmp::Reverse;

use soliton_graph::{Graph, Node, Op, SourceError, Tensor, TensorSource, WeightId, WeightRole};
use soliton_plan::Error;

use crate::kernels::quant::Repacked;
use crate::memory::Slab;
use crate::pool::Pool;

/// A graph's weights, indexed by [`WeightId`]. One that is cut into shards has none of its own.
pub struct Weights(Vec<Option<Weight>>);

pub(crate) enum Weight {
    /// It shares the source's bytes, which are usually a mapped file.
    InPlace(Tensor),
    Repacked(Repacked),
    /// A gain or a bias. These are small, so they are widened once.
    Vector(Vec<f32>),
}

/// The bytes of each weight once it is repacked, or 0 if it never is.
fn repacked_bytes(graph: &Graph, source: &dyn TensorSource) -> Result<Vec<usize>, SourceError> {
    let mut sizes = vec![0; graph.slot_count()];
    let product = |node: &Node| match node.op {
        Op::Linear { weight, .. } | Op::RoutedLinear { weight, .. } => Some(weight),
        _ => None,
    };
    for weight in graph.nodes().iter().filter_map(product).flat_map(|weight| graph.slots_of(weight)) {
        let spec = graph.weight(weight);
        let format = source.format(spec)?;
        if !format.fits(spec.columns) {
            // The source says best what is wrong.
            source.tensor(spec)?;
        }
        if format.has_integer_levels() {
            sizes[weight.index()] = Repacked::bytes(format, spec.rows, spec.columns);
        }
    }
    Ok(sizes)
}

impl Weights {
    pub(crate) fn load(graph: &Graph, source: &dyn TensorSource, pool: &mut Pool) -> Result<Self, Error> {
        let sizes = repacked_bytes(graph, source)?;
        let slabs = Slab::allocate(&graph.slots().map(|(id, _)| sizes[id.index()]).collect::<Vec<_>>(), "the weights")?;
        // A tensor is in memory twice while it is repacked, so the largest go while there is little else. The shards of
        // a weight go together, since the source keeps it whole until they have all been served.
        let whole =
            |id: WeightId| graph.shards().iter().find(|shard| shard.slot == id).map_or(id, |shard| shard.weight);
        let whole_bytes = |id| graph.slots_of(whole(id)).iter().map(|slot| sizes[slot.index()]).sum::<usize>();
        let mut slots: Vec<_> = graph.slots().zip(slabs).collect();
        slots.sort_by_cached_key(|&((id, _), _)| (Reverse(whole_bytes(id)), whole(id)));
        let mut weights: Vec<_> = (0..graph.slot_count()).map(|_| None).collect();
        for ((id, spec), slab) in slots {
            let tensor = source.tensor(spec)?;
            let weight = match spec.role {
                WeightRole::Matrix if slab.is_empty() => Weight::InPlace(tensor),
                WeightRole::Matrix => Weight::Repacked(Repacked::new(&tensor, slab, pool)?),
                _ => Weight::Vector(tensor.decode_row(0)),
            };
            weights[id.index()] = Some(weight);
        }
        Ok(Self(weights))
    }

    pub(crate) fn bytes(graph: &Graph, source: &dyn TensorSource) -> Result<Vec<u64>, SourceError> {
        let mut sizes = repacked_bytes(graph, source)?;
        for (id, spec) in graph.slots() {
            let format = source.format(spec)?;
            let row = if spec.role == WeightRole::Matrix { format.row_bytes(spec.columns) } else { 4 * spec.columns };
            sizes[id.index()] = sizes[id.index()].max(spec.rows * row);
        }
        Ok(sizes.into_iter().map(|bytes| bytes as u64).collect())
    }

    pub(crate) fn get(&self, id: WeightId) -> &Weight {
        self.0[id.index()].as_ref().expect("a plan names only slots")
    }

    pub(crate) fn vector(&self, id: WeightId) -> &[f32] {
        let Weight::Vector(values) = self.get(id) else { unreachable!("the slot's role is a vector") };
        values
    }
}
