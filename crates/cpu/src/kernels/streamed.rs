//! Decode's products: the weights stream past once, as they lie in memory, and every row shares that pass.
//!
//! Each output has one vector of partial sums, added up at the end, whatever the block's shape.

use std::array::from_fn;

use super::formats::Block;
use super::product::Product;
use crate::simd::{LANES, Level, Line, Simd, prefetch};

/// The most outputs in a product. Each product starts its streams cold, so they should be long.
pub const COLUMNS: usize = 1024;

/// How far ahead each stream is prefetched, in bytes.
const AHEAD: usize = 1024;

pub fn product<S: Simd, B: Block>(s: S, mut product: Product<'_>) {
    if S::REGISTERS >= 32 || (S::REGISTERS >= 8 && product.input.rows == 1) {
        sweep::<S, B, 4>(s, &mut product);
    } else {
        sweep::<S, B, 2>(s, &mut product);
    }
}

/// Cuts the weight's rows into `N` streams, and takes a row of each at a time. Those stay in L1 while the
/// input's rows go by. Streams that lie apart engage more of the hardware's prefetchers than one does.
fn sweep<S: Simd, B: Block, const N: usize>(s: S, product: &mut Product<'_>) {
    let Product { input, weight, outputs, sums } = product;
    let sums: &mut [f32] = bytemuck::cast_slice_mut::<Line, _>(sums);
    let (pitch, length) = (outputs.len().next_multiple_of(LANES), outputs.len().div_ceil(N));
    for index in 0..length {
        let columns: [usize; N] = from_fn(|n| (n * length + index).min(outputs.len() - 1));
        let weights = columns.map(|column| weight.row(outputs.start + column));
        let mut row = 0;
        while row < input.rows {
            let input_row = |m| input.row(row + m);
            let mut store = |dots: &[[f32; N]]| {
                for (m, dots) in dots.iter().enumerate() {
                    columns.iter().zip(dots).for_each(|(column, &dot)| sums[(row + m) * pitch + column] = dot);
                }
                dots.len()
            };
            row += match input.rows - row {
                4.. if S::REGISTERS >= 32 => store(&dots::<S, B, 4, N>(s, from_fn(input_row), weights)),
                2.. if S::REGISTERS >= 8 => store(&dots::<S, B, 2, N>(s, from_fn(input_row), weights)),
                _ => store(&dots::<S, B, 1, N>(s, from_fn(input_row), weights)),
            };
        }
    }
}

/// The dot products of `M` inputs with `N` weights.
#[inline(always)]
fn dots<S: Simd, B: Block, const M: usize, const N: usize>(
    s: S,
    inputs: [&[f32]; M],
    weights: [&[u8]; N],
) -> [[f32; N]; M] {
    let whole = inputs[0].len() / LANES;
    let left: [&[[f32; LANES]]; M] = from_fn(|m| &inputs[m].as_chunks().0[..whole]);
    let right: [&[B]; N] = from_fn(|n| &B::split(weights[n]).0[..whole / B::VECTORS]);
    s.enter(
        #[inline(always)]
        move || {
            let mut sums = [[s.splat(0.0); N]; M];
            let (mut x, mut w) = ([s.splat(0.0); M], [s.splat(0.0); N]);
            for k in 0..whole / B::VECTORS {
                for vector in 0..B::VECTORS {
                    for (x, left) in x.iter_mut().zip(&left) {
                        // SAFETY: it was sliced to `whole` vectors.
                        *x = s.load(unsafe { left.get_unchecked(k * B::VECTORS + vector) });
                    }
                    for (w, right) in w.iter_mut().zip(&right) {
                        // SAFETY: it was sliced to the blocks of `whole` vectors.
                        let block = unsafe { right.get_unchecked(k) };
                        if vector == 0 {
                            prefetch(std::ptr::from_ref(block).cast::<u8>().wrapping_add(AHEAD), Level::L1);
                        }
                        *w = block.load_nth(s, vector);
                    }
                    add_products(s, &x, &w, &mut sums);
                }
            }
            if whole * LANES < inputs[0].len() {
                for (x, input) in x.iter_mut().zip(&inputs) {
                    *x = s.load_or(&input[whole * LANES..], 0.0);
                }
                for (w, weight) in w.iter_mut().zip(&weights) {
                    *w = B::load_padded(s, B::split(weight).1);
                }
                add_products(s, &x, &w, &mut sums);
            }
            let mut dots = [[0.0; N]; M];
            for (dots, sums) in dots.iter_mut().zip(&sums) {
                for (dot, &sum) in dots.iter_mut().zip(sums) {
                    *dot = s.sum(sum);
                }
            }
            dots
        },
    )
}

#[inline(always)]
fn add_products<S: Simd, const M: usize, const N: usize>(
    s: S,
    x: &[S::Vector; M],
    w: &[S::Vector; N],
    sums: &mut [[S::Vector; N]; M],
) {
    for (sums, &x) in sums.iter_mut().zip(x) {
        for (sum, &w) in sums.iter_mut().zip(w) {
            *sum = s.mul_add(x, w, *sum);
        }
    }
}
