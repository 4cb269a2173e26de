//! Linear steps, with their adapters, and the three products that they are made of.

use std::ops::Range;

use soliton_graph::WeightId;
use soliton_plan::train::{Arena, Linear, ParameterId, Part};
use soliton_plan::{Element, Error};

use crate::prefill::gemm::{Product, Scales, Transposed};
use crate::prefill::kernels::{Bias, Extent, Matrix};
use crate::quant;
use crate::train::kernels::{PARTIALS, padded};
use crate::train::parameters::SumRows;
use crate::train::run::Run;
use crate::train::sizes::unpacked_rows;

/// Rows that a product reads or writes.
#[derive(Clone, Copy)]
pub struct Slab {
    pub matrix: Matrix,
    pub element: Element,
    pub rows: usize,
    /// With its padding.
    pub width: usize,
}

impl Slab {
    pub fn new(matrix: Matrix, rows: usize, width: usize) -> Self {
        Self { matrix, element: Element::Bf16, rows, width: padded(width) }
    }

    fn columns(self, start: usize, width: usize) -> Self {
        Self { matrix: from(self.matrix, self.element, 0, start), width: padded(width), ..self }
    }
}

/// A weight's rows from `first` on, which is a multiple of 8.
#[derive(Clone, Copy)]
pub struct Share {
    weight: WeightId,
    first: usize,
}

impl From<WeightId> for Share {
    fn from(weight: WeightId) -> Self {
        Self { weight, first: 0 }
    }
}

/// Rows that take the same weights: all of a batch's, or one expert's.
struct Group {
    expert: usize,
    rows: Range<usize>,
}

impl Group {
    fn slab(&self, all: Matrix, width: usize) -> Slab {
        Slab::new(from(all, Element::Bf16, self.rows.start, 0), self.rows.len(), width)
    }

    fn share(&self, part: &Part) -> Share {
        Share { weight: part.weight, first: self.expert * part.width }
    }

    /// From the start of a part's bias, or of its gradient.
    fn bias_offset(&self, part: &Part) -> u64 {
        (self.share(part).first * size_of::<f32>()) as u64
    }
}

/// A matrix from a row and a column on.
fn from(matrix: Matrix, element: Element, row: usize, column: usize) -> Matrix {
    let offset = (row as u64 * matrix.pitch + column as u64) * element.bytes() as u64;
    Matrix { address: matrix.address + offset, ..matrix }
}

/// What is done with a product.
#[derive(Clone, Copy)]
pub struct Use {
    scales: Scales,
    accumulate: bool,
}

pub const WRITE: Use = Use { scales: Scales::ONE, accumulate: false };
pub const ADD: Use = Use { scales: Scales::ONE, accumulate: true };

/// Adds to twice what is there, and so rounds only the sum: see [`Scales::old`].
const ADD_TO_HALVED: Use = Use { scales: Scales { product: 1.0, old: 2.0 }, accumulate: true };

impl Use {
    fn times(self, product: f32) -> Self {
        Self { scales: Scales { product, ..self.scales }, ..self }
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
        (from(factor, Element::Bf16, row, column), from(gradient, Element::F32, row, column))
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

    /// Writes or adds `x · weightᵀ` to `out`.
    pub fn apply(&mut self, weight: impl Into<Share>, x: Slab, out: Slab, how: Use) -> Result<(), Error> {
        self.pieces(weight.into(), out.width, x.width, |run, rows, piece| {
            run.multiply(Transposed::Neither, x, piece, out.columns(rows.start, rows.len()), how)
        })
    }

    /// From the gradient of [`Self::apply`]'s output, writes or adds to that of `x`, and adds to a trained weight's.
    pub fn apply_back(
        &mut self,
        weight: impl Into<Share>,
        x: Slab,
        gradient: Slab,
        x_gradient: Option<Slab>,
        accumulate: bool,
    ) -> Result<(), Error> {
        let share = weight.into();
        if let Some(to) = self.weight_gradient(share.weight) {
            self.add_outer(gradient, x, from(to, Element::F32, share.first, 0), 1.0)?;
        }
        let Some(to) = x_gradient else { return Ok(()) };
        self.pieces(share, gradient.width, x.width, |run, rows, piece| {
            let how = if accumulate || rows.start > 0 { ADD } else { WRITE };
            run.multiply(Transposed::Weight, gradient.columns(rows.start, rows.len()), piece, to, how)
        })
    }

    /// Visits `width` rows of a weight as bf16: whole, or if quantised some at a time in the tile.
    fn pieces(
        &mut self,
        Share { weight, first }: Share,
        width: usize,
        depth: usize,
        mut visit: impl FnMut(&mut Self, Range<usize>, Matrix) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let program = self.program;
        if let Some(parameter) = program.plan.parameter(weight) {
            return visit(self, 0..width, from(program.arenas.rounded(parameter), Element::Bf16, first, 0));
        }
        let frozen = program.frozen();
        let Some(converter) = frozen.converter(weight) else {
            let pitch = frozen.pitch_bytes(weight) / Element::Bf16.bytes();
            let matrix = Matrix { address: frozen.address(weight), pitch: pitch as u64 };
            return visit(self, 0..width, from(matrix, Element::Bf16, first, 0));
        };
        for rows in unpacked_rows(width, depth) {
            let piece = quant::Rows {
                weight: frozen.matrix(weight).below(first + rows.start),
                count: rows.len(),
                columns: depth,
            };
            // SAFETY: the tile was sized for these pieces, which are whole groups of the weight.
            unsafe { converter.unpack(piece, program.tile.address())? };
            self.mark("unpack")?;
            visit(self, rows, Matrix { address: program.tile.address(), pitch: depth as u64 })?;
        }
        Ok(())
    }

    /// `input · weightᵀ`, or if the weight is transposed `input · weight`.
    pub fn multiply(
        &mut self,
        order: Transposed,
        input: Slab,
        weight: Matrix,
        out: Slab,
        how: Use,
    ) -> Result<(), Error> {
        let product = Product {
            weight,
            input: input.matrix,
            out: out.matrix,
            out_element: out.element,
            rows: out.rows,
            depth: if order == Transposed::Both { input.rows } else { input.width },
            width: out.width,
            accumulate: how.accumulate,
        };
        // SAFETY: see the comment of the module `run`.
        unsafe { self.gemm.run_scaled(&product, order, how.scales)? };
        self.mark(match order {
            Transposed::Neither => "product",
            Transposed::Weight => "product for inputs",
            Transposed::Both => "product for weights",
        })
    }

    /// Adds `scale * gradientᵀ · x` to a weight's f32 gradient.
    pub fn add_outer(&mut self, gradient: Slab, x: Slab, to: Matrix, scale: f32) -> Result<(), Error> {
        let to = Slab { matrix: to, element: Element::F32, rows: gradient.width, width: x.width };
        self.multiply(Transposed::Both, gradient, x.matrix, to, ADD.times(scale))
    }
}
