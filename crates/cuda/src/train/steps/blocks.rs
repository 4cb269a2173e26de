//! Scaled sums, norms of any width, and a row's gate.

use bytemuck::{Pod, Zeroable};
use soliton_plan::train::{self, Operand, Pass, View};
use soliton_plan::{Element, Error};

use crate::prefill::kernels::{Extent, Matrix, THREADS, WARPS, parameters};
use crate::train::kernels::PARTIALS;
use crate::train::kernels::blocks::Blocks;
use crate::train::run::Run;
use crate::train::sizes::partial_bytes;

parameters! {
    struct Term { rows: Matrix, is_narrow: u32, factor: f32 }
    struct Sum { first: Term, second: Term, out: Term, scale: u64, extent: Extent }
    struct Normalise {
        x: Matrix, out_gradient: Matrix, to: Matrix, partials: Matrix, gain: u64, scales: u64,
        rows: u32, runs: u32, dim: u32, partial_count: u32, eps: f32, unused: f32,
    }
    struct GateRow { x: Matrix, gate: Matrix, from: Matrix, to: Matrix, gate_gradient: Matrix, rows: u32, width: u32 }
}

impl<'a> Run<'a> {
    pub fn block_kernels(&self) -> &'a Blocks {
        self.program.kernels.blocks.as_ref().expect("the plan's steps have their kernels")
    }

    fn term(&self, view: View, factor: f32) -> Term {
        let is_narrow = self.program.plan.buffer(view.buffer).element == Element::Bf16;
        Term { rows: self.matrix(view), is_narrow: is_narrow.into(), factor }
    }

    pub fn sum(&mut self, pass: Pass, sum: &train::Sum) -> Result<(), Error> {
        let (kernel, extent) = (&self.block_kernels().sum, Extent::new(self.rows, sum.out.value.width));
        let blank = Sum { scale: sum.scale.map_or(0, |scale| self.vector(scale)), extent, ..Sum::zeroed() };
        if pass == Pass::Forward {
            let term = |index| sum.terms.get(index).map(|term: &train::Term| self.term(term.x.value, term.factor));
            let [first, second] = [0, 1].map(|index| term(index).unwrap_or(Term::zeroed()));
            let parameter = Sum { first, second, out: self.term(sum.out.value, 1.0), ..blank };
            return self.launch(kernel, extent.blocks(), &parameter);
        }
        // The first term goes last, since its gradient may replace the output's.
        for term in sum.terms.iter().rev() {
            let [from, to] = [sum.out, term.x].map(|operand| operand.gradient.expect("a backward step has gradients"));
            let parameter = Sum { first: self.term(from, term.factor), out: self.term(to, 1.0), ..blank };
            self.launch(kernel, extent.blocks(), &parameter)?;
        }
        Ok(())
    }

    pub fn normalise(&mut self, pass: Pass, norm: &train::Normalise) -> Result<(), Error> {
        let (kernels, runs) = (self.block_kernels(), norm.x.value.width / norm.run);
        let (blocks, count) = ((self.rows * runs).div_ceil(WARPS), PARTIALS.min(self.rows * runs));
        let parameter = Normalise {
            x: self.matrix(norm.x.value),
            out_gradient: self.flowing(pass, norm.out),
            to: self.flowing(pass, if pass == Pass::Forward { norm.out } else { norm.x }),
            partials: norm.gain.map_or_else(Matrix::default, |gain| self.partials(gain, norm.run)),
            gain: norm.gain.map_or(0, |gain| self.vector(gain)),
            scales: self.program.work.address() + partial_bytes(PARTIALS, norm.run) as u64,
            rows: self.rows as u32,
            runs: runs as u32,
            dim: norm.run as u32,
            partial_count: count as u32,
            eps: norm.eps,
            unused: 0.0,
        };
        if pass == Pass::Forward {
            return self.launch(&kernels.normalise, blocks, &parameter);
        }
        self.launch(&kernels.normalise_back, blocks, &parameter)?;
        let Some(gain) = norm.gain.filter(|&gain| self.weight_gradient(gain).is_some()) else { return Ok(()) };
        self.launch(&kernels.normalise_back_gain, (count * norm.run).div_ceil(THREADS), &parameter)?;
        self.add_partials(gain, parameter.partials, count)
    }

    pub fn gate_row(&mut self, pass: Pass, [x, gate, out]: [Operand; 3]) -> Result<(), Error> {
        let (from, to) = if pass == Pass::Forward { (x, out) } else { (out, x) };
        let parameter = GateRow {
            x: self.matrix(x.value),
            gate: self.matrix(gate.value),
            from: self.flowing(pass, from),
            to: self.flowing(pass, to),
            gate_gradient: gate.gradient.map_or_else(Matrix::default, |view| self.matrix(view)),
            rows: self.rows as u32,
            width: x.value.width as u32,
        };
        self.launch(&self.block_kernels().gate_row, self.rows.div_ceil(WARPS), &parameter)
    }
}
