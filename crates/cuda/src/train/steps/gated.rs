//! Gated linear units.

use soliton_graph::Activation;
use soliton_plan::Error;
use soliton_plan::train::{Operand, Pass};

use crate::prefill::kernels::{self as forward, Extent};
use crate::train::parameters::GatedBack;
use crate::train::run::Run;

impl Run<'_> {
    /// The operands are the gate, what it multiplies, and the output.
    pub fn gated(&mut self, pass: Pass, activation: Activation, operands: [Operand; 3]) -> Result<(), Error> {
        let [forward, backward] = &self.program.kernels.glu[&activation];
        let extent = Extent::new(self.rows * self.program.plan.copies(operands[2].value), operands[2].value.width);
        let [gate, input, out] = operands.map(|operand| self.matrix(operand.value));
        if pass == Pass::Forward {
            return self.launch(forward, extent.blocks(), &forward::Gated { gate, input, out, extent });
        }
        let [gate_gradient, input_gradient, out_gradient] = operands.map(|operand| self.gradient(operand));
        let parameter = GatedBack { gate, input, out_gradient, gate_gradient, input_gradient, extent };
        self.launch(backward, extent.blocks(), &parameter)
    }
}
