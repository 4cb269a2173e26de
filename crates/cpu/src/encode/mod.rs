//! Encoders. As in training, steps run one after another, and each shares its own tasks among the workers.
//!
//! No two tasks write the same number and each sum has one order, so no bit depends on the workers or on the rest of a
//! batch. No kernel reads a view's padding, so none writes it.

mod attention;
mod linear;
mod program;
mod rows;
mod tower;
mod weights;

use std::ops::Range;

use soliton_graph::encoder::Sample;
use soliton_plan::encode::{Op, Plan, Step};
use soliton_plan::{Error, View};

use self::weights::Weights;
use crate::memory::{Buffer, Region};
use crate::simd::Simd;
use crate::train::Angles;
use crate::train::workers::Workers;

/// Everything that one batch's steps work on.
struct Run<'a, S> {
    s: S,
    plan: &'a Plan,
    workers: &'a Workers,
    weights: &'a Weights,
    scratch: &'a Region,
    angles: &'a [Angles],
    batch: &'a [&'a Sample],
    /// The rows of each sample, and each row's place in its own.
    samples: Vec<Range<usize>>,
    positions: Vec<usize>,
    /// The rows after the pooling or the merging.
    results: usize,
}

impl<'a, S: Simd> Run<'a, S> {
    fn view(&self, View { buffer, column, width }: View) -> Buffer<'a> {
        self.scratch.buffer(self.plan.buffer(buffer)).columns(column..column + width)
    }

    fn step(&self, step: &Step) -> Result<(), Error> {
        let rows = if step.pooled { self.results } else { self.positions.len() };
        match step.op {
            Op::Embed { ref tables, out } => self.embed(tables, out),
            Op::Norm(ref op) => self.normalise(op, rows),
            Op::Linear(ref op) => self.linear(op, rows),
            Op::Heads { x, head_dim, norm, rotary } => self.heads(x, head_dim, norm, rotary),
            Op::Attend { spec, qkv, out } => self.attend(spec, qkv, out),
            Op::Glu { activation, gate, up, out } => self.glu(activation, [gate, up, out]),
            Op::Pool { pooling, x, out } => self.pool(pooling, x, out),
            Op::Patches { ref patching, out } => self.patches(patching, out),
            Op::TurnAxes { x, head_dim, rotary, axes } => self.turn_axes(x, head_dim, rotary, axes),
            Op::Clamp { x, bounds, out } => self.clamp(rows, x, bounds, out),
            Op::Add { x, residual } => self.add(x, residual),
            Op::Merge { ref merge, x, out } => self.merge(merge, x, out),
        }
    }
}
