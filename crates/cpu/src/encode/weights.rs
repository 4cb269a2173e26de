//! An encoder's weights. Matrices only ever meet many rows, so they are packed into panels once, as they load.

use std::ops::Range;
use std::sync::Mutex;

use soliton_graph::{Format, Tensor, TensorSource, WeightId, WeightRole, WeightSpec};
use soliton_plan::Error;
use soliton_plan::encode::Plan;

use crate::Isa;
use crate::kernels::formats::Block;
use crate::kernels::matmul::Panel;
use crate::kernels::packed::COLUMNS;
use crate::memory::Slab;
use crate::pool::lock;
use crate::simd::LANES;
use crate::train::workers::Workers;

/// What a lane of a panel holds for one step of depth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    F32,
    Bf16,
    /// Two bf16, for `simd::Bf16Pairs`.
    Pair,
}

/// A matrix, as a [`Panel`] for each [`COLUMNS`] of its rows.
pub struct Packed {
    pub lane: Lane,
    outputs: usize,
    row_bytes: usize,
    bytes: Slab,
}

impl Packed {
    fn new(tensor: &Tensor, isa: Isa, workers: &Workers) -> Result<Self, Error> {
        let (lane, format) = match tensor.format {
            Format::Bf16 => (if isa.rounds_to_bf16() { Lane::Pair } else { Lane::Bf16 }, Format::Bf16),
            _ => (Lane::F32, Format::F32),
        };
        let row_bytes = format.row_bytes(tensor.columns);
        let mut bytes = Slab::allocate(&[tensor.rows.next_multiple_of(LANES) * row_bytes], "the weights")?.remove(0);
        let panels: Vec<_> = bytes.chunks_mut(COLUMNS * row_bytes).map(Mutex::new).collect();
        workers.spans((tensor.rows, COLUMNS), tensor.columns, &|rows, _| {
            let panel = &mut **lock(&panels[rows.start / COLUMNS]);
            for (index, row) in rows.enumerate() {
                match lane {
                    Lane::F32 => scatter::<4>(bytemuck::cast_slice(&tensor.decode_row(row)), panel, index),
                    Lane::Bf16 => scatter::<2>(tensor.row(row), panel, index),
                    Lane::Pair => scatter::<4>(tensor.row(row), panel, index),
                }
            }
        })?;
        drop(panels);
        Ok(Self { lane, outputs: tensor.rows, row_bytes, bytes })
    }

    pub fn panels(&self) -> usize {
        self.outputs.div_ceil(COLUMNS)
    }

    pub fn outputs(&self, panel: usize) -> Range<usize> {
        panel * COLUMNS..self.outputs.min((panel + 1) * COLUMNS)
    }

    pub fn panel<B: Block>(&self, panel: usize) -> Panel<'_, B> {
        let strips = self.outputs(panel).len().div_ceil(LANES);
        let bytes = &self.bytes[panel * COLUMNS * self.row_bytes..][..strips * LANES * self.row_bytes];
        Panel { blocks: bytemuck::cast_slice(bytes), strips }
    }
}

/// Makes `row` the `index`th lane of each of a panel's steps.
fn scatter<const BYTES: usize>(row: &[u8], panel: &mut [u8], index: usize) {
    let lanes = panel.len() / row.len();
    for (to, from) in panel.as_chunks_mut::<BYTES>().0[index..].iter_mut().step_by(lanes).zip(row.as_chunks().0) {
        *to = *from;
    }
}

enum Weight {
    /// It stays where its source put it.
    Table(Tensor),
    Matrix(Packed),
    Vector(Vec<f32>),
}

/// Indexed by [`WeightId`].
pub struct Weights(Vec<Weight>);

impl Weights {
    pub fn load(plan: &Plan, source: &dyn TensorSource, isa: Isa, workers: &Workers) -> Result<Self, Error> {
        let tables = plan.tables();
        let load = |(id, spec): (WeightId, &WeightSpec)| {
            let tensor = source.tensor(spec)?;
            Ok(match spec.role {
                WeightRole::Matrix if tables.iter().any(|table| table.weight == id) => Weight::Table(tensor),
                WeightRole::Matrix => Weight::Matrix(Packed::new(&tensor, isa, workers)?),
                WeightRole::Gain | WeightRole::Bias => Weight::Vector(tensor.decode_row(0)),
            })
        };
        plan.graph.slots().map(load).collect::<Result<_, _>>().map(Self)
    }

    pub fn table(&self, id: WeightId) -> &Tensor {
        let Weight::Table(tensor) = &self.0[id.index()] else { unreachable!("the first step reads every table") };
        tensor
    }

    pub fn matrix(&self, id: WeightId) -> &Packed {
        let Weight::Matrix(packed) = &self.0[id.index()] else { unreachable!("an encoder ties no table to a product") };
        packed
    }

    pub fn vector(&self, id: WeightId) -> &[f32] {
        let Weight::Vector(values) = &self.0[id.index()] else { unreachable!("the slot's role is a vector") };
        values
    }
}
