//! The register-blocked matrix product behind prefill's linear steps and attention.
//!
//! Each output is one chain of multiply-adds in order of depth, so its bits do not depend on how rows,
//! columns or depth are cut.

use std::array::from_fn;
use std::ops::Range;

use super::formats::Block;
use crate::simd::{Level, Line, Simd, prefetch};

/// Rows of f32 values, `pitch` apart.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    pub width: usize,
    pub pitch: usize,
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.pitch..][..self.width]
    }

    pub fn columns(&self, columns: Range<usize>) -> Self {
        Self { values: &self.values[columns.start..], width: columns.len(), ..*self }
    }
}

/// The right-hand side: for each step of depth, a block for each strip. A strip is one vector wide.
#[derive(Clone, Copy)]
pub struct Panel<'a, B> {
    pub blocks: &'a [B],
    pub strips: usize,
}

/// The result: a line for each strip, in rows that are `pitch` lines apart.
pub struct Sums<'a> {
    pub lines: &'a mut [Line],
    pub pitch: usize,
    /// Whether the chains go on from what is there, or start at zero.
    pub resume: bool,
}

/// How far ahead a panel is prefetched, in bytes.
const AHEAD: usize = 2048;

/// `c = a · b`, to the depth of `a.width`.
pub fn multiply<S: Simd, B: Block>(s: S, a: Matrix<'_>, b: Panel<'_, B>, mut c: Sums<'_>) {
    let mut row = 0;
    while row < a.rows {
        row += match a.rows - row {
            6.. if S::REGISTERS >= 8 => band::<S, B, 6>(s, &a, &b, &mut c, row),
            4.. if S::REGISTERS >= 8 => band::<S, B, 4>(s, &a, &b, &mut c, row),
            3 if S::REGISTERS >= 8 => band::<S, B, 3>(s, &a, &b, &mut c, row),
            2.. => band::<S, B, 2>(s, &a, &b, &mut c, row),
            _ => band::<S, B, 1>(s, &a, &b, &mut c, row),
        };
    }
}

/// Computes `M` rows, and returns `M`.
fn band<S: Simd, B: Block, const M: usize>(s: S, a: &Matrix, b: &Panel<B>, c: &mut Sums, row: usize) -> usize {
    let mut strip = 0;
    while strip < b.strips {
        strip += match b.strips - strip {
            4.. if S::REGISTERS > 4 * (M + 1) => block::<S, B, M, 4>(s, a, b, c, (row, strip)),
            2.. if S::REGISTERS >= 32 && M == 6 => block::<S, B, M, 2>(s, a, b, c, (row, strip)),
            _ => block::<S, B, M, 1>(s, a, b, c, (row, strip)),
        };
    }
    M
}

/// Computes `M` rows of `N` strips in registers, and returns `N`.
fn block<S: Simd, B: Block, const M: usize, const N: usize>(
    s: S,
    a: &Matrix,
    b: &Panel<B>,
    c: &mut Sums,
    (row, strip): (usize, usize),
) -> usize {
    let (depth, step, pitch, resume) = (a.width, b.strips, c.pitch, c.resume);
    let rows: [&[f32]; M] = from_fn(|m| a.row(row + m));
    let blocks = &b.blocks[strip..][..(depth - 1) * step + N];
    let out = &mut c.lines[row * pitch + strip..][..(M - 1) * pitch + N];
    s.enter(
        #[inline(always)]
        move || {
            let mut sums = [[s.splat(0.0); N]; M];
            if resume {
                for (m, sums) in sums.iter_mut().enumerate() {
                    for (sum, line) in sums.iter_mut().zip(&out[m * pitch..][..N]) {
                        *sum = line.load(s);
                    }
                }
            }
            for k in 0..depth {
                let mut right = [s.splat(0.0); N];
                // SAFETY: the blocks were sliced to reach the last step's.
                let blocks = unsafe { blocks.get_unchecked(k * step..k * step + N) };
                for (right, block) in right.iter_mut().zip(blocks) {
                    *right = block.load(s);
                    prefetch(std::ptr::from_ref(block).cast::<u8>().wrapping_add(AHEAD), Level::L1);
                }
                for (sums, row) in sums.iter_mut().zip(&rows) {
                    // SAFETY: each row is `depth` long.
                    let left = s.splat(unsafe { *row.get_unchecked(k) });
                    for (sum, &right) in sums.iter_mut().zip(&right) {
                        *sum = s.mul_add(left, right, *sum);
                    }
                }
            }
            for (m, sums) in sums.iter().enumerate() {
                for (&sum, line) in sums.iter().zip(&mut out[m * pitch..][..N]) {
                    line.0 = s.to_array(sum);
                }
            }
        },
    );
    N
}
