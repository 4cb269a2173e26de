//! The steps that bring an MTP layer the hidden state of the position before, for the rows of a chunk.

use soliton_plan::{Carry, Error, PAGE_POSITIONS, Pair};

use super::params;
use super::steps::Pass;
use crate::state;

impl Pass<'_> {
    pub fn pair(&self, pair: &Pair) -> Result<(), Error> {
        let model = pair.model.expect("only the megakernel runs a draft plan");
        let norms = [pair.embedding_norm, pair.hidden_norm, model.norm];
        let parameter = params::Pair {
            embedded: self.matrix(pair.embedded),
            residual: self.matrix(model.residual),
            out: self.matrix(pair.out),
            first: if self.sequence.position == 0 { 0 } else { self.hidden_state() },
            gains: norms.map(|norm| self.weights.address(norm.gain)),
            eps: norms.map(|norm| norm.eps),
            width: self.width(pair.embedded) as u32,
        };
        // SAFETY: see the comment of `steps`.
        unsafe { self.program.kernels.rows.pair.launch_early(2 * self.rows.len(), &parameter) }
    }

    pub fn carry(&self, Carry { residual, norm }: Carry) -> Result<(), Error> {
        let graph = &self.program.plan.graph;
        let position = self.sequence.position;
        let parameter = params::Carry {
            residual: self.matrix(residual),
            gain: self.weights.address(norm.gain),
            hidden: self.hidden_state(),
            snapshots: self.snapshots(state::hidden_offsets(graph)[0]),
            width: self.width(residual) as u32,
            hidden_pitch: state::hidden_pitch(graph) as u32,
            eps: norm.eps,
            rows: self.rows.len() as u32,
            position: position as u64,
        };
        let page_ends = (position % PAGE_POSITIONS + self.rows.len()) / PAGE_POSITIONS;
        // SAFETY: see the comment of `steps`.
        unsafe { self.program.kernels.rows.carry.launch_early(page_ends + 1, &parameter) }
    }

    fn hidden_state(&self) -> u64 {
        self.sequence.state + state::hidden_offsets(&self.program.plan.graph)[0] as u64
    }
}
