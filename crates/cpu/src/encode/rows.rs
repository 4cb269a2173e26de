//! The steps that take a row at a time: embeddings, norms, RoPE, gates and pooling.

use soliton_graph::blocks::RmsNorm;
use soliton_graph::encoder::{Pooling, Table};
use soliton_graph::{Activation, RotaryId};
use soliton_plan::encode::Normalise;
use soliton_plan::{Error, View};

use super::Run;
use crate::kernels::norm::inverse_rms;
use crate::simd::math::glu;
use crate::simd::{LANES, Simd};
use crate::train::vector::add;
use crate::train::workers::ELEMENT_COST;

/// The rows in a task.
const SPAN: usize = 32;

impl<S: Simd> Run<'_, S> {
    /// Calls `work` for each of the first `rows` rows, inside [`Simd::enter`]. It must be `#[inline(always)]`.
    pub(super) fn each_row(&self, rows: usize, width: usize, work: impl Fn(usize) + Sync) -> Result<(), Error> {
        self.workers.spans((rows, SPAN), width, &|rows, _| {
            self.s.enter(
                #[inline(always)]
                || {
                    for row in rows {
                        work(row);
                    }
                },
            )
        })
    }

    /// Calls `work` with each sample's number, and a row's worth of memory.
    fn each_sample(&self, width: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Result<(), Error> {
        let cost = self.positions.len() * width * ELEMENT_COST;
        self.workers.each(self.batch.len(), cost, &|index, workspace| work(index, workspace.temporary.floats(width)))
    }

    pub(super) fn embed(&self, tables: &[Table], out: View) -> Result<(), Error> {
        self.each_sample(out.width, |index, decoded| {
            for (number, table) in tables.iter().enumerate() {
                let tensor = self.weights.table(table.weight);
                let keys = table.key.rows(self.batch[index]).zip(table.key.shares(self.batch[index]));
                for (row, (key, share)) in self.samples[index].clone().zip(keys) {
                    // SAFETY: each task has its own sample's rows.
                    let out = unsafe { self.view(out).row_mut(row) };
                    tensor.format.decode(tensor.row(key), decoded);
                    decoded.iter_mut().for_each(|number| *number *= share);
                    if number == 0 {
                        out.copy_from_slice(decoded);
                    } else {
                        add(out, decoded);
                    }
                }
            }
        })
    }

    pub(super) fn normalise(&self, op: &Normalise, rows: usize) -> Result<(), Error> {
        let (s, residual, out) = (self.s, self.view(op.residual), op.out.map(|out| self.view(out)));
        let gain = self.weights.vector(op.norm.gain);
        let [pending, bias] = [op.pending_bias, op.norm.bias].map(|id| id.map(|id| self.weights.vector(id)));
        self.each_row(
            rows,
            gain.len(),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows, and the buffers are distinct.
                let (x, mut copy) = unsafe { (residual.row_mut(row), out.map(|out| out.row_mut(row))) };
                if let Some(pending) = pending {
                    add(x, pending);
                }
                if let Some(copy) = &mut copy {
                    copy.copy_from_slice(x);
                }
                for x in op.in_place.then_some(x).into_iter().chain(copy) {
                    norm(s, x, gain, bias, op.norm.eps);
                }
            },
        )
    }

    pub(super) fn heads(
        &self,
        x: View,
        dim: usize,
        head_norm: Option<RmsNorm>,
        rotary: Option<RotaryId>,
    ) -> Result<(), Error> {
        self.each_row(
            self.positions.len(),
            x.width,
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                for head in unsafe { self.view(x).row_mut(row) }.chunks_mut(dim) {
                    if let Some(RmsNorm { gain, eps }) = head_norm {
                        norm(self.s, head, self.weights.vector(gain), None, eps);
                    }
                    if let Some(rotary) = rotary {
                        self.angles[rotary.index()].rotate(self.s, self.positions[row], 1.0, head);
                    }
                }
            },
        )
    }

    pub(super) fn glu(&self, activation: Activation, views: [View; 3]) -> Result<(), Error> {
        let (s, [gate, up, out]) = (self.s, views.map(|view| self.view(view)));
        self.each_row(
            self.positions.len(),
            out.width(),
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows, and the views are distinct.
                let (gate, up, out) = unsafe { (gate.row(row), up.row(row), out.row_mut(row)) };
                for (out, (gate, up)) in out.chunks_mut(LANES).zip(gate.chunks(LANES).zip(up.chunks(LANES))) {
                    s.store(glu(s, activation, s.load_or(gate, 0.0), s.load_or(up, 0.0)), out);
                }
            },
        )
    }

    pub(super) fn pool(&self, pooling: Pooling, x: View, out: View) -> Result<(), Error> {
        self.each_sample(x.width, |index, _| {
            let rows = pooling.rows(self.batch[index]);
            let x = self.view(x).rows(self.samples[index].clone());
            // SAFETY: the step only reads its input, and each task has its own sample's row of the output.
            let (x, out) = unsafe { (x.matrix(rows), self.view(out).row_mut(index)) };
            out.copy_from_slice(x.row(0));
            if pooling == Pooling::Max {
                (1..x.rows).for_each(|row| out.iter_mut().zip(x.row(row)).for_each(|(out, &x)| *out = out.max(x)));
            } else {
                (1..x.rows).for_each(|row| add(out, x.row(row)));
                out.iter_mut().for_each(|sum| *sum /= x.rows as f32);
            }
        })
    }
}

/// LayerNorm if there is a bias, and otherwise RMSNorm, in place.
#[inline(always)]
fn norm<S: Simd>(s: S, x: &mut [f32], gain: &[f32], bias: Option<&[f32]>, eps: f32) {
    if bias.is_some() {
        let mut sum = s.splat(0.0);
        for x in x.chunks(LANES) {
            sum = s.add(sum, s.load_or(x, 0.0));
        }
        let mean = s.sum(sum) / x.len() as f32;
        for x in &mut *x {
            *x -= mean;
        }
    }
    let scale = inverse_rms(s, x, eps);
    for (x, gain) in x.iter_mut().zip(gain) {
        *x = *x * scale * gain;
    }
    if let Some(bias) = bias {
        add(x, bias);
    }
}
