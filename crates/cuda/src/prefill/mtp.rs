//! The steps that bring an MTP layer the hidden state of the position before, for the rows of a chunk.

use soliton_plan::{Carry, Error, Pair};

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
            first: if self.sequence.position == 0 { 0 } else { self.hidden_states()[0] },
            gains: norms.map(|norm| self.weights.address(norm.gain)),
            eps: norms.map(|norm| norm.eps),
            width: self.width(pair.embedded) as u32,
        };
        // SAFETY: see the comment of `steps`.
        unsafe { self.program.kernels.rows.pair.launch_early(2 * self.rows.len(), &parameter) }
    }

    pub fn carry(&self, Carry { residual, norm }: Carry) -> Result<(), Error> {
        let parameter = params::Carry {
            residual: self.matrix_at(residual, self.rows.end - 1, 0).address,
            gain: self.weights.address(norm.gain),
            hidden: self.hidden_states(),
            width: self.width(residual) as u32,
            eps: norm.eps,
        };
        // SAFETY: see the comment of `steps`.
        unsafe { self.program.kernels.rows.carry.launch_early(1, &parameter) }
    }

    fn hidden_states(&self) -> [u64; 2] {
        state::hidden_offsets(&self.program.plan.graph).map(|offset| self.sequence.state + offset as u64)
    }
}
