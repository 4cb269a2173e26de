//! Training, in f32.
//!
//! Steps run one after another, and each shares its own tasks among the workers. A step writes only what the plan says,
//! no two of its tasks write the same number, and each sum has one order, so no bit depends on the workers. No kernel
//! reads a view's padding, so none writes it.

mod attention;
mod cap;
mod conv;
mod delta;
mod experts;
mod gate;
mod heads;
mod learner;
mod linear;
mod norm;
mod optimiser;
pub mod product;
mod store;
mod sum;
mod tokens;
pub mod vector;
mod vocabulary;
pub mod workers;

use std::ops::Range;

use soliton_graph::WeightId;
use soliton_plan::Error;
use soliton_plan::train::{Batch, Op, Operand, Pass, Plan, Step, View};

use attention::Attend;
pub use attention::{BLOCK, pitch};
use conv::Conv;
use gate::Glu;
pub use heads::Angles;
use heads::EachHead;
use store::Store;
use workers::Workers;

use crate::kernels::matmul::Matrix;
use crate::memory::{Buffer, Region};
use crate::simd::{LANES, Simd};

/// The rows, or the columns, in an element-wise task.
const ROW_SPAN: usize = 16;
const COLUMN_SPAN: usize = 128;

fn allocate(bytes: usize) -> Result<Region, Error> {
    Region::new(bytes, "training").map_err(|_| {
        let megabytes = bytes.div_ceil(1_000_000);
        Error::OutOfMemory(format!(
            "could not allocate {megabytes} MB for training; free some memory, or give --memory-budget to plan for less"
        ))
    })
}

/// Everything that one batch's steps work on.
struct Run<'a, S> {
    s: S,
    plan: &'a Plan,
    workers: &'a Workers,
    store: &'a Store,
    scratch: &'a Region,
    /// Lasts for one step.
    shared: &'a Region,
    /// Part of a gradient, transposed.
    slab: &'a Region,
    angles: &'a [Angles],
    batch: &'a Batch,
    /// The rows of each sample, and each row's place in its own.
    samples: Vec<Range<usize>>,
    positions: Vec<usize>,
}

impl<'a, S: Simd> Run<'a, S> {
    fn rows(&self) -> usize {
        self.positions.len()
    }

    fn rows_of(&self, view: View) -> usize {
        self.rows() * self.plan.copies(view)
    }

    fn view(&self, view @ View { buffer, column, width }: View) -> Buffer<'a> {
        self.scratch.buffer(self.plan.buffer(buffer)).rows(0..self.rows_of(view)).columns(column..column + width)
    }

    fn value(&self, operand: Operand) -> Buffer<'a> {
        self.view(operand.value)
    }

    /// The operand's gradient, unless nothing reads it.
    fn wanted(&self, operand: Operand) -> Option<Buffer<'a>> {
        operand.gradient.map(|view| self.view(view))
    }

    fn gradient(&self, operand: Operand) -> Buffer<'a> {
        self.wanted(operand).expect("the operands of a backward step have gradients")
    }

    fn temporary(&self, rows: usize, width: usize) -> Buffer<'a> {
        self.shared.floats(0, rows, width, width.next_multiple_of(LANES))
    }

    /// Adds each of `rows` to a vector's gradient, unless it is frozen.
    fn add_rows(&self, rows: Matrix<'_>, vector: WeightId) -> Result<(), Error> {
        self.store.gradient(vector).map_or(Ok(()), |gradient| self.add_rows_to(rows, gradient))
    }

    fn add_rows_to(&self, rows: Matrix<'_>, gradient: Buffer<'_>) -> Result<(), Error> {
        self.workers.spans((rows.width, COLUMN_SPAN), rows.rows, &|columns, _| {
            // SAFETY: a step has its parameters' gradients, and each task its own columns.
            let gradient = unsafe { gradient.write(0, columns.clone()) };
            (0..rows.rows).for_each(|row| vector::add(gradient, &rows.row(row)[columns.clone()]));
        })
    }

    /// Returns what the step adds to the loss.
    fn step(&self, step: &Step, scale: f32) -> Result<f64, Error> {
        let forward = step.pass == Pass::Forward;
        match step.op {
            Op::Loss(ref loss) => return vocabulary::loss(self, loss, (!forward).then_some(scale)),
            Op::Embed { table, out } if forward => vocabulary::embed(self, table, out),
            Op::Embed { table, out } => vocabulary::embed_backward(self, table, out),
            Op::Norm(ref op) if forward => norm::forward(self, op),
            Op::Norm(ref op) => norm::backward(self, op),
            Op::Linear(ref op) if forward => linear::forward(self, op),
            Op::Linear(ref op) => linear::backward(self, op),
            Op::Delta(ref op) if forward => delta::forward(self, op),
            Op::Delta(ref op) => delta::backward(self, op),
            Op::Normalise(ref op) if forward => norm::normalise(self, op),
            Op::Normalise(ref op) => norm::normalise_backward(self, op),
            Op::Sum(ref op) if forward => sum::forward(self, op),
            Op::Sum(ref op) => sum::backward(self, op),
            Op::GateRow { x, gate, out } if forward => gate::gate_row(self, [x, gate, out]),
            Op::GateRow { x, gate, out } => gate::gate_row_backward(self, [x, gate, out]),
            Op::Route(ref op) if forward => experts::route(self, op),
            Op::Route(ref op) => experts::route_backward(self, op, scale),
            Op::Dispatch { choices, x, out } => experts::dispatch(self, forward, choices, [x, out]),
            Op::Combine { choices, x, weights, out } => experts::combine(self, forward, choices, [x, weights, out]),
            Op::Balance { ref layers, slopes } => {
                experts::balance(self, layers, slopes);
                Ok(())
            }
            Op::Glu { activation, gate, up, out } => {
                let op = Glu { activation, gate, up, out };
                if forward { op.forward(self) } else { op.backward(self) }
            }
            Op::Heads { x, head_dim, norm, rotary, out } => {
                let op = EachHead { x, head_dim, norm, rotary, out };
                if forward { op.forward(self) } else { op.backward(self) }
            }
            Op::Attend { spec, q, k, v, out, stats } => {
                let op = Attend { spec, q, k, v, out, stats };
                if forward { op.forward(self) } else { op.backward(self) }
            }
            Op::Conv { shape, taps, x, out } => {
                let op = Conv { length: shape.taps, taps, x, out };
                if forward { op.forward(self) } else { op.backward(self) }
            }
        }?;
        Ok(0.0)
    }
}
