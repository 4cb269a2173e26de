//! The steps that only vision towers have.

use soliton_graph::RotaryId;
use soliton_graph::encoder::{Axes, Merge, Merging, Patching, Pixels};
use soliton_plan::{Error, View};

use super::Run;
use crate::simd::Simd;
use crate::train::vector::add;

impl<S: Simd> Run<'_, S> {
    /// The picture that a row is in, and the row's patch.
    fn patch(&self, row: usize) -> (&Pixels, usize) {
        let sample = self.batch[self.samples.partition_point(|rows| rows.end <= row)];
        (sample.pixels.as_ref().expect("the plan has checked the batch"), self.positions[row])
    }

    pub(super) fn patches(&self, patching: &Patching, out: View) -> Result<(), Error> {
        self.each_row(self.positions.len(), out.width, |row| {
            let (pixels, patch) = self.patch(row);
            // SAFETY: each task has its own rows.
            patching.fill(pixels, patch, unsafe { self.view(out).row_mut(row) });
        })
    }

    pub(super) fn turn_axes(&self, x: View, dim: usize, rotary: RotaryId, axes: Axes) -> Result<(), Error> {
        let ((starts, gap), angles) = (axes.layout(dim), &self.angles[rotary.index()]);
        self.each_row(
            self.positions.len(),
            x.width,
            #[inline(always)]
            |row| {
                let (pixels, patch) = self.patch(row);
                // SAFETY: each task has its own rows.
                let x = unsafe { self.view(x).row_mut(row) };
                for (start, position) in starts.into_iter().zip(pixels.grid.place(patch)) {
                    for head in x.chunks_mut(dim) {
                        angles.rotate_pairs(self.s, position, 1.0, head[start..].split_at_mut(gap));
                    }
                }
            },
        )
    }

    pub(super) fn clamp(&self, rows: usize, x: View, [least, most]: [f32; 2], out: View) -> Result<(), Error> {
        self.each_row(
            rows,
            x.width,
            #[inline(always)]
            |row| {
                // SAFETY: each task has its own rows.
                let clamped = unsafe { self.view(out).row_mut(row) };
                if x != out {
                    // SAFETY: the step only reads its input, which is in another buffer.
                    clamped.copy_from_slice(unsafe { self.view(x).row(row) });
                }
                for number in clamped {
                    *number = number.clamp(least, most);
                }
            },
        )
    }

    pub(super) fn add(&self, x: View, residual: View) -> Result<(), Error> {
        self.each_row(
            self.positions.len(),
            x.width,
            #[inline(always)]
            // SAFETY: each task has its own rows, and the buffers are distinct.
            |row| unsafe { add(self.view(residual).row_mut(row), self.view(x).row(row)) },
        )
    }

    pub(super) fn merge(&self, merge: &Merge, x: View, out: View) -> Result<(), Error> {
        let standard = merge.standard.map(|ids| ids.map(|id| self.weights.vector(id)));
        self.each_row(self.results, merge.count * x.width, |row| {
            let square = row * merge.count..(row + 1) * merge.count;
            // SAFETY: the step only reads its input, and each task has its own rows of the output.
            let (x, out) = unsafe { (self.view(x).matrix(square), self.view(out).row_mut(row)) };
            let factor = match merge.merging {
                Merging::SideBySide => {
                    out.chunks_mut(x.width).enumerate().for_each(|(patch, out)| out.copy_from_slice(x.row(patch)));
                    merge.factor
                }
                Merging::Mean => {
                    out.fill(0.0);
                    (0..x.rows).for_each(|patch| add(out, x.row(patch)));
                    merge.factor / x.rows as f32
                }
            };
            out.iter_mut().for_each(|number| *number *= factor);
            if let Some([mean, gain]) = standard {
                out.iter_mut().zip(mean.iter().zip(gain)).for_each(|(x, (mean, gain))| *x = (*x - mean) * gain);
            }
        })
    }
}
