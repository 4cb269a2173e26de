//! The RMSNorm and RoPE of each head.

use soliton_graph::blocks::RmsNorm;
use soliton_graph::{MAX_HEAD_DIM, Rotary, RotaryId};
use soliton_plan::Error;
use soliton_plan::train::Operand;

use super::norm::through_norm;
use super::{ROW_SPAN, Run};
use crate::kernels::norm::rms_norm;
use crate::simd::Simd;

/// A rotary's scaled sines, then its cosines, for each position.
pub struct Angles {
    values: Vec<f32>,
    pairs: usize,
}

impl Angles {
    pub fn new(rotary: &Rotary, positions: usize) -> Self {
        let at = |position: usize| {
            let angles = rotary.frequencies.iter().map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::sin).chain(angles.map(f32::cos)).map(|value| value * rotary.scale)
        };
        Self { values: (0..positions).flat_map(at).collect(), pairs: rotary.frequencies.len() }
    }

    /// A `direction` of -1 gives the transpose.
    pub fn rotate<S: Simd>(&self, s: S, position: usize, direction: f32, head: &mut [f32]) {
        self.rotate_pairs(s, position, direction, head.split_at_mut(self.pairs));
    }

    /// Turns the first numbers of `low` with those of `high`.
    #[inline(always)]
    pub fn rotate_pairs<S: Simd>(&self, s: S, position: usize, direction: f32, (low, high): (&mut [f32], &mut [f32])) {
        let (sin, cos) = self.values[2 * self.pairs * position..][..2 * self.pairs].split_at(self.pairs);
        s.enter(
            #[inline(always)]
            || {
                for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(sin.iter().zip(cos)) {
                    let sin = direction * sin;
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            },
        );
    }
}

/// The fields of [`Op::Heads`](soliton_plan::train::Op::Heads). A head passes through a copy, since `out` may be `x`.
pub struct EachHead {
    pub x: Operand,
    pub head_dim: usize,
    pub norm: Option<RmsNorm>,
    pub rotary: Option<RotaryId>,
    pub out: Operand,
}

impl EachHead {
    fn heads(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..self.x.value.width).step_by(self.head_dim).map(|start| start..start + self.head_dim)
    }

    fn rotate<S: Simd>(&self, run: &Run<'_, S>, row: usize, direction: f32, head: &mut [f32]) {
        if let Some(rotary) = self.rotary {
            run.angles[rotary.index()].rotate(run.s, run.positions[row], direction, head);
        }
    }

    pub fn forward<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        let (x, out) = (run.value(self.x), run.value(self.out));
        run.workers.spans((run.rows(), ROW_SPAN), x.width(), &|rows, _| {
            let head = &mut [0.0; MAX_HEAD_DIM][..self.head_dim];
            for (row, columns) in rows.flat_map(|row| self.heads().map(move |columns| (row, columns))) {
                // SAFETY: each task has its own rows.
                let x = unsafe { x.read(row, columns.clone()) };
                match self.norm {
                    Some(RmsNorm { gain, eps }) => rms_norm(run.s, x, run.store.vector(gain), eps, head),
                    None => head.copy_from_slice(x),
                }
                self.rotate(run, row, 1.0, head);
                // SAFETY: as above, and the head's input is no longer read.
                unsafe { out.write(row, columns) }.copy_from_slice(head);
            }
        })
    }

    pub fn backward<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        let (x, dx, dy) = (run.value(self.x), run.gradient(self.x), run.gradient(self.out));
        let partial = run.temporary(run.rows().div_ceil(ROW_SPAN), self.head_dim);
        run.workers.spans((run.rows(), ROW_SPAN), x.width(), &|rows, _| {
            // SAFETY: each task has its own row of partial sums.
            let dgain = unsafe { partial.row_mut(rows.start / ROW_SPAN) };
            let head = &mut [0.0; MAX_HEAD_DIM][..self.head_dim];
            dgain.fill(0.0);
            for (row, columns) in rows.flat_map(|row| self.heads().map(move |columns| (row, columns))) {
                // SAFETY: each task has its own rows.
                head.copy_from_slice(unsafe { dy.read(row, columns.clone()) });
                self.rotate(run, row, -1.0, head);
                if let Some(RmsNorm { gain, eps }) = self.norm {
                    // SAFETY: the step only reads its input.
                    let x = unsafe { x.read(row, columns.clone()) };
                    through_norm(run.s, x, (run.store.vector(gain), eps), head, dgain);
                }
                // SAFETY: each task has its own rows, and the head's old gradient is no longer read.
                unsafe { dx.write(row, columns) }.copy_from_slice(head);
            }
        })?;
        // SAFETY: the partial sums are complete.
        self.norm.map_or(Ok(()), |norm| run.add_rows(unsafe { partial.all() }, norm.gain))
    }
}
