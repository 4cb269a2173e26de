//! The device memory that all prefill programs share: two slots for staged weights, the tile, and a scaled term.
//! It grows only when a program is prepared, never during a run.

use std::ops::Range;

use soliton_graph::WeightId;
use soliton_plan::{COLUMN_GROUP, Element, Error, Lane, Plan, StepKind, cut};

use super::gemm::{self, Gemm, Reduction};
use super::{experts, linear, recurrent};
use crate::Weights;
use crate::device::Device;
use crate::memory::DeviceBuffer;
use crate::quant::{Packing, Weight};
use crate::weights::{Layout, MATRIX_ALIGNMENT};

/// The most bf16 that a quantised matrix is decoded to at once. It holds each of an 8B model's layer matrices whole.
const UNPACKED_BYTES: usize = 128 << 20;

/// Likewise for a matrix that comes from the host through the tile, which is too large for a slot: the head.
const FETCHED_BYTES: usize = 32 << 20;

/// How a matrix that cuBLASLt cannot read in place goes through the tile, some rows at a time.
pub struct Pieces {
    pub rows: Vec<Range<usize>>,
    /// The tile starts with this much room for a piece's copy from the host. The decoded piece follows.
    pub fetched_bytes: usize,
    pub bytes: usize,
}

impl Pieces {
    /// `width` and `depth` are padded, and `staged` says whether the step has a slot.
    pub fn of(layout: &Layout, weight: WeightId, width: usize, depth: usize, staged: bool) -> Option<Self> {
        let fetched = layout.is_offloaded(weight) && !staged;
        let packed = layout.packing(weight) != Packing::DENSE;
        if !fetched && !packed {
            return None;
        }
        let row_bytes = depth * Element::Bf16.bytes();
        let limit = if fetched { FETCHED_BYTES } else { UNPACKED_BYTES };
        let rows: Vec<_> = cut(width, (width * row_bytes).div_ceil(limit), COLUMN_GROUP).collect();
        let most = rows.iter().map(Range::len).max().unwrap_or(0);
        let fetched_bytes =
            if fetched { (most * layout.pitch_bytes(weight)).next_multiple_of(MATRIX_ALIGNMENT) } else { 0 };
        let unpacked_bytes = if packed { most * row_bytes } else { 0 };
        Some(Self { rows, fetched_bytes, bytes: fetched_bytes + unpacked_bytes })
    }
}

/// The bytes that a plan needs of each part of the workspace.
#[derive(Default)]
struct Sizes {
    tile: usize,
    term: usize,
    slot: usize,
}

impl Sizes {
    fn of(plan: &Plan, layout: &Layout) -> Self {
        let mut sizes = Self::default();
        let grow = |size: &mut usize, bytes: usize| *size = bytes.max(*size);
        for step in &plan.steps {
            match &step.kind {
                StepKind::Embed { table, .. } => {
                    if layout.is_offloaded(*table) {
                        grow(&mut sizes.tile, COLUMN_GROUP * layout.pitch_bytes(*table));
                    }
                }
                StepKind::Linear(linear) => {
                    let depth = plan.buffer(linear.input).width.next_multiple_of(COLUMN_GROUP);
                    for part in &linear.parts {
                        let width = part.width.next_multiple_of(COLUMN_GROUP);
                        let pieces = Pieces::of(layout, part.weight, width, depth, step.slot.is_some());
                        grow(&mut sizes.tile, pieces.map_or(0, |pieces| pieces.bytes));
                    }
                    if linear::adds_scaled_term(linear) {
                        grow(&mut sizes.term, plan.buffer(linear.out).bytes());
                    }
                }
                StepKind::Routed(routed) => grow(&mut sizes.tile, experts::workspace_bytes(routed, plan.target.rows)),
                StepKind::Delta(delta) => grow(&mut sizes.tile, recurrent::tile_bytes(delta.shape, plan.target.rows)),
                StepKind::Stage { weights } => {
                    grow(&mut sizes.slot, weights.iter().map(|&weight| layout.host_range(weight).len()).sum());
                }
                StepKind::Norm { .. }
                | StepKind::Glu { .. }
                | StepKind::Route(_)
                | StepKind::Combine(_)
                | StepKind::AddBranch(_)
                | StepKind::Rope { .. }
                | StepKind::Attend(_)
                | StepKind::Merge { .. }
                | StepKind::Conv { .. }
                | StepKind::GatedNorm { .. }
                | StepKind::Pair(_)
                | StepKind::Carry(_)
                | StepKind::Pack { .. }
                | StepKind::Help(_)
                | StepKind::Join { .. }
                | StepKind::Scan { .. }
                | StepKind::Pick { .. } => {}
            }
        }
        sizes
    }
}

pub struct Workspace {
    pub gemm: Gemm,
    /// Room that any one step may use as it likes.
    pub tile: DeviceBuffer,
    /// For a step that [`linear::adds_scaled_term`].
    pub term: DeviceBuffer,
    slots: [DeviceBuffer; 2],
    /// The address of each weight in each slot, as of the last stage that was queued.
    staged: [Vec<(WeightId, u64)>; 2],
    /// The identity of the weights that each slot was last filled from, or 0.
    filled_from: [u64; 2],
    device: Device,
}

impl Workspace {
    pub fn new(device: &Device) -> Result<Self, Error> {
        let empty = || DeviceBuffer::zeroed(device, 0, "its workspace");
        Ok(Self {
            gemm: Gemm::new(device, Reduction::Never)?,
            tile: empty()?,
            term: empty()?,
            slots: [empty()?, empty()?],
            staged: Default::default(),
            filled_from: [0; 2],
            device: device.clone(),
        })
    }

    /// All that it takes, once it is reserved for `plan`.
    pub fn bytes(plan: &Plan, layout: &Layout) -> usize {
        let Sizes { tile, term, slot } = Sizes::of(plan, layout);
        gemm::WORKSPACE_BYTES + tile + term + 2 * slot
    }

    pub fn reserve(&mut self, plan: &Plan, layout: &Layout) -> Result<(), Error> {
        let Sizes { tile, term, slot } = Sizes::of(plan, layout);
        self.filled_from = [0; 2];
        self.tile.reserve(tile, "a prompt chunk's workspace")?;
        self.term.reserve(term, "a prompt chunk's workspace")?;
        self.slots.iter_mut().try_for_each(|buffer| buffer.reserve(slot, "staging weights from the host"))?;
        // New memory is cleared on the main stream, and the copy stream must not overtake that.
        self.device.synchronize()
    }

    /// Queues one copy for each run of weights that are adjacent on the host, unless the slot has them already.
    pub fn stage(&mut self, weights: &Weights, ids: &[WeightId], slot: usize) -> Result<(), Error> {
        let range = |&weight: &WeightId| weights.layout().host_range(weight);
        let buffer = &self.slots[slot];
        let staged = &mut self.staged[slot];
        let mut ids = ids.to_vec();
        ids.sort_by_key(|weight| range(weight).start);
        if self.filled_from[slot] == weights.identity() && staged.iter().map(|(id, _)| id).eq(&ids) {
            return Ok(());
        }
        self.filled_from[slot] = 0;
        staged.clear();
        let mut offset = 0;
        for run in ids.chunk_by(|a, b| range(a).end == range(b).start) {
            let start = range(&run[0]).start;
            let end = range(&run[run.len() - 1]).end;
            buffer.write_on(Lane::COPY, offset, &weights.host_bytes()[start..end])?;
            staged.extend(run.iter().map(|id| (*id, buffer.address() + (offset + range(id).start - start) as u64)));
            offset += end - start;
        }
        self.filled_from[slot] = weights.identity();
        Ok(())
    }

    /// Once a run has ended, starts to fill the slots for the next. A chunk is bound by the link, which is
    /// otherwise idle in between. A copy from memory that is not pinned would hold up the caller instead.
    pub fn stage_ahead(&mut self, plan: &Plan, weights: &Weights) -> Result<(), Error> {
        let stages = plan.steps.iter().filter_map(|step| match &step.kind {
            StepKind::Stage { weights: ids } if weights.is_mapped() => Some((ids, step.slot?)),
            _ => None,
        });
        stages.take(self.slots.len()).try_for_each(|(ids, slot)| self.stage(weights, ids, slot))
    }

    /// A matrix that is resident, or in `slot`.
    pub fn find(&self, weights: &Weights, weight: WeightId, slot: Option<usize>) -> Option<Weight> {
        if !weights.layout().is_offloaded(weight) {
            return Some(weights.matrix(weight));
        }
        let &(_, address) = self.staged[slot?].iter().find(|(id, _)| *id == weight).expect("a stage comes first");
        Some(weights.layout().matrix_at(weight, address))
    }

    /// Queues a copy of whole groups of an offloaded matrix to the tile's start, and returns them as a matrix.
    pub fn fetch(&self, weights: &Weights, weight: WeightId, rows: &Range<usize>) -> Result<Weight, Error> {
        let layout = weights.layout();
        let pitch = weights.pitch_bytes(weight);
        self.tile.write(0, &weights.host_bytes()[layout.host_range(weight)][rows.start * pitch..rows.end * pitch])?;
        Ok(layout.matrix_at(weight, self.tile.address()))
    }
}
