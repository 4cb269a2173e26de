//! The steps of a recurrent layer: the convolution, the delta rule and the norm after it.
//! Their launches are sound for the reasons that [`super::steps`] gives.

use soliton_graph::blocks::RmsNorm;
use soliton_graph::{Recurrence, RecurrenceId, WeightId};
use soliton_plan::{BufferId, Delta, Error, PAGE_POSITIONS};

use super::kernels::{STREAMING, WARPS, source};
use super::params::{self, Extent, Matrix};
use super::steps::Pass;
use crate::cache::{TILE_BYTES, TILE_DIMS};
use crate::compile::Source;
use crate::device::{Device, PORTABLE_SHARED_BYTES};
use crate::ffi::driver::call;
use crate::function::{Block, Function};
use crate::state;

/// The longest key that a graph may have.
#[cfg(test)]
pub const MAX_KEY_TILES: usize = 256 / TILE_DIMS;

const DELTA_THREADS: usize = 128;

/// The rows that a thread of `conv` takes.
const RUN_ROWS: usize = 16;

/// The value dimensions that a block of `delta_scan` takes.
const SCAN_DIMS: usize = 64;

/// The most blocks of rows that the delta rule prepares at once.
const MOST_BLOCKS: usize = 32;

/// The room that the delta rule needs in the tile, for up to `rows` rows from any position.
pub fn tile_bytes(shape: Recurrence, rows: usize) -> usize {
    MOST_BLOCKS.min(rows.div_ceil(PAGE_POSITIONS) + 1) * shape.value_heads * record_bytes(key_tiles(shape))
}

fn key_tiles(shape: Recurrence) -> usize {
    shape.key_dim.div_ceil(TILE_DIMS)
}

/// The `Record` of `delta.cu`.
fn record_bytes(tiles: usize) -> usize {
    (2 * tiles + 2) * TILE_BYTES + 2 * PAGE_POSITIONS * size_of::<f32>()
}

/// Its `Preparation`.
fn prepare_bytes(tiles: usize) -> usize {
    record_bytes(tiles) + PAGE_POSITIONS * (PAGE_POSITIONS + 6) * size_of::<f32>()
}

fn scan_stages(tiles: usize) -> usize {
    (PORTABLE_SHARED_BYTES / record_bytes(tiles)).min(2)
}

/// The delta rule's are specialised by the tiles of a key.
pub struct Kernels {
    conv: Function,
    prepare: Function,
    scan: Function,
    gated_norm: Function,
}

impl Kernels {
    pub fn sources(tiles: usize) -> [Source; 2] {
        let defines = vec![
            ("HEAD_TILES", tiles),
            ("RECORD_BYTES", record_bytes(tiles)),
            ("PREPARE_BYTES", prepare_bytes(tiles)),
            ("STAGES", scan_stages(tiles)),
        ];
        [source("prefill/conv.cu"), Source { file: "prefill/delta.cu", defines }]
    }

    pub fn load(device: &Device, shape: Recurrence) -> Result<Self, Error> {
        let tiles = key_tiles(shape);
        let [conv, delta] = Self::sources(tiles);
        let delta =
            |name, shared_bytes| Function::load(device, &delta, name, Block { threads: DELTA_THREADS, shared_bytes });
        Ok(Self {
            conv: Function::load(device, &conv, c"conv", STREAMING)?,
            prepare: delta(c"delta_prepare", prepare_bytes(tiles))?,
            scan: delta(c"delta_scan", scan_stages(tiles) * record_bytes(tiles))?,
            gated_norm: Function::load(device, &conv, c"gated_norm", STREAMING)?,
        })
    }
}

impl Pass<'_> {
    fn recurrent_kernels(&self) -> &Kernels {
        self.program.kernels.recurrent.as_ref().expect("a graph with a recurrence has its kernels")
    }

    fn in_state(&self, offset: usize, pitch: usize) -> Matrix {
        Matrix { address: self.sequence.state + offset as u64, pitch: pitch as u64 }
    }

    pub fn snapshots(&self, offset: usize) -> params::Snapshots {
        params::Snapshots { states: self.sequence.snapshots, offset: offset as u64 }
    }

    /// Copies a part of the state that the sequence goes on from, if there is one.
    fn inherit(&self, offset: usize, bytes: usize) -> Result<(), Error> {
        let Some(before) = self.sequence.state_before else { return Ok(()) };
        let device = &self.program.device;
        let [to, from] = [self.sequence.state, before].map(|state| state + offset as u64);
        // SAFETY: both are whole states, and the part lies within one.
        unsafe { call!(device.bind()?, cuMemcpyDtoDAsync_v2(to, from, bytes, device.stream)) }
    }

    pub fn conv(
        &self,
        recurrence: RecurrenceId,
        shape: Recurrence,
        taps: WeightId,
        input: BufferId,
        out: BufferId,
    ) -> Result<(), Error> {
        self.inherit(state::history_offset(shape, recurrence), state::history_bytes(shape))?;
        let extent = Extent::of_fours(self.rows.len().div_ceil(RUN_ROWS), shape.channels());
        let conv = params::Conv {
            input: self.matrix(input),
            out: self.matrix(out),
            history: self.in_state(state::history_offset(shape, recurrence), state::history_pitch(shape)),
            snapshots: self.snapshots(state::history_offset(shape, recurrence)),
            weights: self.weights.address(taps),
            extent,
            rows: self.rows.len() as u32,
            channels: shape.channels() as u32,
            taps: shape.taps as u32,
            position: self.sequence.position as u32,
        };
        // SAFETY: see the module's comment.
        unsafe { self.recurrent_kernels().conv.launch(extent.blocks(), &conv) }
    }

    pub fn delta(&self, delta: &Delta, records: u64) -> Result<(), Error> {
        let kernels = self.recurrent_kernels();
        let shape = delta.shape;
        let mut row = self.rows.start;
        self.inherit(state::memory_offset(shape, delta.recurrence), state::memory_bytes(shape))?;
        while row < self.rows.end {
            let position = self.sequence.position + row - self.rows.start;
            let lead = position % PAGE_POSITIONS;
            let rows = (self.rows.end - row).min(MOST_BLOCKS * PAGE_POSITIONS - lead);
            let blocks = (lead + rows).div_ceil(PAGE_POSITIONS);
            let parameter = params::Delta {
                qkv: self.matrix_at(delta.qkv, row, 0),
                a: self.matrix_at(delta.gates, row, delta.a_column),
                b: self.matrix_at(delta.gates, row, delta.b_column),
                out: self.matrix_at(delta.out, row, 0),
                memory: self.in_state(state::memory_offset(shape, delta.recurrence), state::memory_pitch(shape)),
                snapshots: self.snapshots(state::memory_offset(shape, delta.recurrence)),
                log_rate: self.weights.address(delta.log_rate),
                step_bias: self.weights.address(delta.step_bias),
                records,
                key_heads: shape.key_heads as u32,
                value_heads: shape.value_heads as u32,
                key_dim: shape.key_dim as u32,
                value_dim: shape.value_dim as u32,
                key_divisor: shape.key_divisor() as u32,
                rows: rows as u32,
                blocks: blocks as u32,
                position: position as u32,
            };
            // SAFETY: see the module's comment. The tile was reserved with room for this many records.
            unsafe {
                kernels.prepare.launch(blocks * shape.value_heads, &parameter)?;
                kernels.scan.launch(shape.value_dim.div_ceil(SCAN_DIMS) * shape.value_heads, &parameter)?;
            }
            row += rows;
        }
        Ok(())
    }

    pub fn gated_norm(
        &self,
        input: BufferId,
        dim: usize,
        norm: RmsNorm,
        gates: Matrix,
        out: BufferId,
    ) -> Result<(), Error> {
        let rows = self.rows.len();
        let heads = self.width(out) / dim;
        let parameter = params::GatedNorm {
            input: self.matrix(input),
            gates,
            out: self.matrix(out),
            gain: self.weights.address(norm.gain),
            rows: rows as u32,
            heads: heads as u32,
            dim: dim as u32,
            eps: norm.eps,
        };
        // SAFETY: see the module's comment.
        unsafe { self.recurrent_kernels().gated_norm.launch((rows * heads).div_ceil(WARPS), &parameter) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delta_rule_fits_the_smallest_card_at_every_key_size() {
        for tiles in 1..=MAX_KEY_TILES {
            assert!(prepare_bytes(tiles) <= PORTABLE_SHARED_BYTES && scan_stages(tiles) > 0);
        }
    }
}
