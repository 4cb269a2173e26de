//! Sums and softmax over one row, each in a fixed order. They must be called inside [`Simd::enter`].

use crate::simd::math::exp;
use crate::simd::{LANES, Simd};

#[inline(always)]
pub fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sum = s.mul_add(s.load_or(a, 0.0), s.load_or(b, 0.0), sum);
    }
    s.sum(sum)
}

/// `out += x`.
#[inline(always)]
pub fn add(out: &mut [f32], x: &[f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out += x;
    }
}

/// `out += scale * x`.
pub fn add_scaled(out: &mut [f32], scale: f32, x: &[f32]) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out += scale * x);
}

#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.div(s.splat(1.0), s.add(s.splat(1.0), probability(s, s.sub(s.splat(0.0), x))))
}

/// The derivative of SiLU at `x`, whose sigmoid is `open`.
#[inline(always)]
pub fn silu_slope<S: Simd>(s: S, x: S::Vector, open: S::Vector) -> S::Vector {
    s.mul(open, s.mul_add(x, s.sub(s.splat(1.0), open), s.splat(1.0)))
}

/// `e^x`, but no less than `e^-40`. No f32 sum sees the difference, and products of smaller numbers would be
/// subnormal, which is very slow.
#[inline(always)]
pub fn probability<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    exp(s, s.max(s.splat(-40.0), x))
}

/// Turns scores into `scale` times their softmax, and returns the log of the sum of their exponentials.
#[inline(always)]
pub fn softmax<S: Simd>(s: S, scores: &mut [f32], scale: f32) -> f32 {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for scores in scores.chunks(LANES) {
        largest = s.max(largest, s.load_or(scores, f32::NEG_INFINITY));
    }
    let (largest, mut total) = (s.largest(largest), 0.0);
    // A vocabulary is too long for one f32 sum.
    for run in scores.chunks_mut(64 * LANES) {
        let mut sum = s.splat(0.0);
        for scores in run.chunks_mut(LANES) {
            let share = probability(s, s.sub(s.load_or(scores, f32::NEG_INFINITY), s.splat(largest)));
            s.store(share, scores);
            sum = s.add(sum, share);
        }
        total += f64::from(s.sum(sum));
    }
    let factor = scale / total as f32;
    for score in scores {
        *score *= factor;
    }
    (f64::from(largest) + total.ln()) as f32
}
