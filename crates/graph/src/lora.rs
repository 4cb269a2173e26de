//! A LoRA adapter that is not merged: each adapted product gains a term `b · (a · x)`.

use std::collections::BTreeMap;

use crate::eval::dot;
use crate::{Axis, Graph, Op, Shard, WeightId};

pub const MAX_LORA_RANK: usize = 256;

/// Both are row-major.
#[derive(Clone, Debug, PartialEq)]
pub struct LowRank {
    pub rank: usize,
    /// `rank` by the matrix's columns.
    pub a: Vec<f32>,
    /// The matrix's rows by `rank`, with the adapter's scale.
    pub b: Vec<f32>,
}

impl LowRank {
    pub fn rows(&self) -> usize {
        self.b.len() / self.rank
    }

    pub fn columns(&self) -> usize {
        self.a.len() / self.rank
    }

    pub(crate) fn add_term(&self, x: &[f32], out: &mut [f32]) {
        let shrunk: Vec<f32> = self.a.chunks(x.len()).map(|a| dot(a, x) as f32).collect();
        out.iter_mut().zip(self.b.chunks(self.rank)).for_each(|(out, b)| *out += dot(b, &shrunk) as f32);
    }

    fn of_shard(&self, Shard { axis, range, .. }: &Shard) -> Self {
        let mut shard = self.clone();
        match axis {
            Axis::Rows => shard.b = self.b[range.start * self.rank..range.end * self.rank].to_vec(),
            Axis::Columns => shard.a = self.a.chunks(self.columns()).flat_map(|a| &a[range.clone()]).copied().collect(),
        }
        shard
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lora(pub BTreeMap<WeightId, LowRank>);

impl Lora {
    /// The same terms, for the slots that a back end loads.
    pub fn by_slot(mut self, graph: &Graph) -> Self {
        for shard in graph.shards() {
            if let Some(whole) = self.0.get(&shard.weight) {
                self.0.insert(shard.slot, whole.of_shard(shard));
            }
        }
        graph.shards().iter().for_each(|shard| drop(self.0.remove(&shard.weight)));
        self
    }
}

impl Graph {
    /// The matrices that a [`Lora`] may adapt: the model's own, but for its head and its stacks of experts.
    pub fn adaptable_weights(&self) -> impl Iterator<Item = WeightId> {
        self.nodes()[..self.head().index()].iter().filter_map(|node| match node.op {
            Op::Linear { weight, .. } => Some(weight),
            _ => None,
        })
    }
}
