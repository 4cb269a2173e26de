//! The tasks that bring an MTP layer the hidden state of the position before.

use soliton_plan::{Carry, Pair};

use super::{Lowering, task};
use crate::state;

impl Lowering<'_> {
    pub(super) fn pair(&self, pair: &Pair, part: usize) -> task::Hidden {
        let (norm, source) = match (part, pair.model) {
            (0, _) => (pair.embedding_norm, task::Hidden { input: self.matrix(pair.embedded), ..Default::default() }),
            (_, Some(model)) => (pair.hidden_norm, self.carry(model)),
            (_, None) => {
                (pair.hidden_norm, task::Hidden { state_offsets: self.hidden_offsets(), ..Default::default() })
            }
        };
        let width = self.plan.buffer(pair.embedded).width;
        task::Hidden {
            gain: self.weights.address(norm.gain),
            out: self.matrix(pair.out),
            column: (part * width) as u32,
            eps: norm.eps,
            width: width as u32,
            ..source
        }
    }

    pub(super) fn carry(&self, Carry { residual, norm }: Carry) -> task::Hidden {
        task::Hidden {
            final_gain: self.weights.address(norm.gain),
            state_offsets: self.hidden_offsets(),
            input: self.matrix(residual),
            final_eps: norm.eps,
            width: self.plan.buffer(residual).width as u32,
            ..Default::default()
        }
    }

    /// The plan's own hidden state, and the guesses'.
    fn hidden_offsets(&self) -> [u64; 2] {
        let [model, guesses] = state::hidden_offsets(&self.plan.graph).map(|offset| offset as u64);
        [if self.plan.target.draft.is_some() { guesses } else { model }, guesses]
    }
}
