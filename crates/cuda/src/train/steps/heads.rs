//! The RMSNorm and RoPE of each head.

use soliton_graph::RotaryId;
use soliton_graph::blocks::RmsNorm;
use soliton_plan::Error;
use soliton_plan::train::{Operand, Pass};

use crate::prefill::kernels::{Matrix, THREADS};
use crate::train::kernels::heads::{self, Parameter, Shape};
use crate::train::run::Run;

impl Run<'_> {
    pub fn heads(
        &mut self,
        pass: Pass,
        [x, out]: [Operand; 2],
        dim: usize,
        norm: Option<RmsNorm>,
        rotary: Option<RotaryId>,
    ) -> Result<(), Error> {
        let (program, heads) = (self.program, x.value.width / dim);
        let shape = Shape::of(&program.plan.graph, dim, rotary);
        let (from, to) = if pass == Pass::Forward { (x, out) } else { (out, x) };
        let partials = norm.map_or_else(Matrix::default, |norm| self.partials(norm.gain, dim));
        let turns = rotary.map_or(0, |rotary| program.turns[rotary.index()].address());
        let parameter = Parameter {
            x: self.matrix(x.value),
            from: self.flowing(pass, from),
            to: self.flowing(pass, to),
            partials,
            gain: norm.map_or(0, |norm| self.vector(norm.gain)),
            eps: norm.map_or(0.0, |norm| norm.eps),
            ..shape.parameter(turns, self.inputs.positions, self.rows, heads)
        };
        let [forward, rope_back, backward] = &program.kernels.heads.0[&shape.run()];
        let blocks = (self.rows * heads * shape.lanes()).div_ceil(THREADS);
        match (pass, norm) {
            (Pass::Forward, _) => self.launch(forward, blocks, &parameter),
            (Pass::Backward, None) => self.launch(rope_back, blocks, &parameter),
            (Pass::Backward, Some(norm)) => {
                let blocks = blocks.min(heads::partials(&program.device));
                self.launch(backward, blocks, &parameter)?;
                self.add_partials(norm.gain, partials, blocks)
            }
        }
    }
}
