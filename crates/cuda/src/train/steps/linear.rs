//! Linear steps, with their adapters.

use std::ops::Range;

use soliton_plan::train::{Arena, Linear, ParameterId, Part};
use soliton_plan::{Element, Error};

use super::products::{ADD, ADD_TO_HALVED, Share, Slab, WRITE, corner};
use crate::prefill::gemm::Transposed;
use crate::prefill::kernels::{Bias, Extent, Matrix};
use crate::train::kernels::{PARTIALS, padded};
use crate::train::parameters::SumRows;
use crate::train::run::Run;

/// Rows that take the same weights: all of a batch's, or one expert's.
struct Group {
    expert: usize,
    rows: Range<usize>,
}

impl Group {
    fn slab(&self, all: Matrix, width: usize) -> Slab {
        Slab::new(corner(all, Element::Bf16, self.rows.start, 0), self.rows.len(), width)
    }

    fn share(&self, part: &Part) -> Share {
        Share { weight: part.weight, first: self.expert * part.width }
    }

    /// From the start of a part's bias, or of its gradient.
    fn bias_offset(&self, part: &Part) -> u64 {
        (self.share(part).first * size_of::<f32>()) as u64
    }
}

impl Run<'_> {
    pub fn linear(&mut self, linear: &Linear) -> Result<(), Error> {
        self.groups(linear).iter().try_for_each(|group| self.group_forward(linear, group))
    }

    pub fn linear_back(&mut self, linear: &Linear) -> Result<(), Error> {
        self.groups(linear).iter().try_for_each(|group| self.group_back(linear, group))
    }

    fn groups(&self, linear: &Linear) -> Vec<Group> {
        let Some(choices) = linear.choices else { return vec![Group { expert: 0, rows: 0..self.rows }] };
        self.groupings[&choices.buffer].groups().map(|(expert, rows)| Group { expert, rows }).collect()
    }

    fn group_forward(&mut self, linear: &Linear, group: &Group) -> Result<(), Error> {
        let [x, out] =
            [linear.x, linear.out].map(|operand| group.slab(self.matrix(operand.value), operand.value.width));
        // Adapters come first. Added to a product that is already rounded, an update under half a step would be lost.
        if let Some(low) = linear.low {
            let low = group.slab(self.matrix(low.value), low.value.width);
            self.multiply(Transposed::Neither, x, self.first_factors(linear, group).0, low, WRITE)?;
            for (part, adapter) in linear.parts.iter().filter_map(|part| Some((part, part.adapter?))) {
                let (low, out) = (low.columns(adapter.column, adapter.rank), out.columns(part.column, part.width));
                self.multiply(
                    Transposed::Neither,
                    low,
                    self.factor(adapter.b, group.share(part).first, 0).0,
                    out,
                    WRITE.times(adapter.scale / 2.0),
                )?;
            }
        }
        for (first, out) in self.matrices(linear, out) {
            self.apply(group.share(first), x, out, if first.adapter.is_some() { ADD_TO_HALVED } else { WRITE })?;
        }
        for (part, bias) in linear.parts.iter().filter_map(|part| Some((part, part.bias?))) {
            let extent = Extent::new(x.rows, part.width);
            let bias = Bias {
                out: out.columns(part.column, part.width).matrix,
                bias: self.vector(bias) + group.bias_offset(part),
                extent,
            };
            self.launch(&self.program.kernels.bias, extent.blocks(), &bias)?;
        }
        Ok(())
    }

    fn group_back(&mut self, linear: &Linear, group: &Group) -> Result<(), Error> {
        let x = group.slab(self.matrix(linear.x.value), linear.x.value.width);
        let x_gradient = linear.x.gradient.map(|view| group.slab(self.matrix(view), view.width));
        let gradient = group.slab(self.gradient(linear.out), linear.out.value.width);
        for (index, (first, gradient)) in self.matrices(linear, gradient).into_iter().enumerate() {
            self.apply_back(group.share(first), x, gradient, x_gradient, index > 0)?;
        }
        if let Some(low) = linear.low {
            let [low, low_gradient] =
                [self.matrix(low.value), self.gradient(low)].map(|at| group.slab(at, low.value.width));
            for (part, adapter) in linear.parts.iter().filter_map(|part| Some((part, part.adapter?))) {
                let [low, low_gradient] = [low, low_gradient].map(|all| all.columns(adapter.column, adapter.rank));
                let ((b, b_gradient), gradient) =
                    (self.factor(adapter.b, group.share(part).first, 0), gradient.columns(part.column, part.width));
                self.multiply(Transposed::Weight, gradient, b, low_gradient, WRITE.times(adapter.scale))?;
                self.add_outer(gradient, low, b_gradient, adapter.scale)?;
            }
            let (a, a_gradient) = self.first_factors(linear, group);
            self.add_outer(low_gradient, x, a_gradient, 1.0)?;
            x_gradient.map_or(Ok(()), |to| self.multiply(Transposed::Weight, low_gradient, a, to, ADD))?;
        }
        for part in &linear.parts {
            let Some((bias, to)) = part.bias.and_then(|bias| Some((bias, self.weight_gradient(bias)?))) else {
                continue;
            };
            let (from, count) = (gradient.columns(part.column, part.width).matrix, x.rows.min(PARTIALS));
            let (partials, extent) = (self.partials(bias, part.width), Extent::new(count, part.width));
            let sum = SumRows { from, partials, extent, rows: x.rows as u64 };
            self.launch(&self.program.kernels.sum_rows, extent.blocks(), &sum)?;
            self.add_partials_to(to.address + group.bias_offset(part), part.width, partials, count)?;
        }
        Ok(())
    }

    /// An adapter's factor and its gradient, from a row and a column on.
    fn factor(&self, id: ParameterId, row: usize, column: usize) -> (Matrix, Matrix) {
        let (arenas, parameter) = (&self.program.arenas, &self.program.plan.parameters[id.index()]);
        let (factor, gradient) = (arenas.rounded(parameter), arenas.matrix(Arena::Gradients, parameter));
        (corner(factor, Element::Bf16, row, column), corner(gradient, Element::F32, row, column))
    }

    /// The step's other `a`s continue the first.
    fn first_factors(&self, linear: &Linear, group: &Group) -> (Matrix, Matrix) {
        let first = linear.parts.iter().find_map(|part| part.adapter).expect("a step with `low` has an adapter");
        self.factor(first.a, 0, group.expert * linear.x.value.width)
    }

    /// Each run of parts that are one matrix, and all or none adapted, as its first part and its columns of `out`.
    fn matrices<'l>(&self, linear: &'l Linear, out: Slab) -> Vec<(&'l Part, Slab)> {
        let adjacent = |a: &Part, b: &Part| {
            self.program.plan.parameter(a.weight).is_some()
                || self.program.frozen().layout().are_one_dense_matrix(a.weight, b.weight)
                    && a.column + padded(a.width) == b.column
                    && a.adapter.is_some() == b.adapter.is_some()
        };
        let width = |parts: &[Part]| parts.iter().map(|part| padded(part.width)).sum();
        let runs = linear.parts.chunk_by(|a, b| linear.choices.is_none() && adjacent(a, b));
        runs.map(|run| (&run[0], out.columns(run[0].column, width(run)))).collect()
    }
}
