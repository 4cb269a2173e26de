//! Attention within packed samples.

use soliton_graph::Heads;
use soliton_plan::train::{Operand, Pass};
use soliton_plan::{BufferId, Error};

use crate::prefill::kernels::Matrix;
use crate::train::kernels::attend::{Kernels, Parameter};
use crate::train::run::Run;

impl Run<'_> {
    /// The operands are the queries, the keys, the values and the output.
    pub fn attend(&mut self, pass: Pass, heads: Heads, operands: [Operand; 4], stats: BufferId) -> Result<(), Error> {
        let Kernels { tuning, kernels } = self.program.kernels.attend.as_ref().expect("attention has its kernels");
        let pitch = self.rows as u64;
        for index in if pass == Pass::Forward { 0..1 } else { 1..3 } {
            let (stretches, count) = self.inputs.stretches[tuning.groups[index] - 1];
            let parameter = Parameter {
                values: operands.map(|operand| self.matrix(operand.value)),
                gradients: operands.map(|operand| self.flowing(pass, operand)),
                totals: Matrix { pitch, ..self.buffer(stats) },
                means: Matrix { address: self.program.work.address(), pitch },
                stretches,
                query_heads: heads.query as u32,
                kv_heads: heads.kv as u32,
                dim: heads.dim as u32,
                scale: heads.score_scale(),
            };
            let across = if index == 2 { heads.kv * tuning.key_slices } else { heads.query };
            self.launch(&kernels[index], count * across, &parameter)?;
        }
        Ok(())
    }
}
