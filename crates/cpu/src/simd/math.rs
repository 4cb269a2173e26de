//! Functions of vectors, built from the basic operations.

use std::f32::consts::LOG2_E;

use soliton_graph::Activation;
use soliton_graph::encoder::Nonlinearity;

use super::{LANES, Simd};

/// `e^x` within 2e-7 of its value, for `x` up to 88, where it levels off. It is exactly 1 at 0, exactly 0
/// from -88 down, and NaN for NaN.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    /// Adding this rounds to an integer, and leaves that plus the exponent's bias in the lowest bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    /// ln 2, as a part whose products with small integers are exact, and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let biased = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUND));
    let n = s.sub(biased, s.splat(ROUND));
    let r = s.mul_add(n, s.splat(-LN_2[1]), s.mul_add(n, s.splat(-LN_2[0]), x));
    let mut series = s.splat(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = s.mul_add(series, r, s.splat(1.0 / factorial));
    }
    s.mul(series, s.shift_to_exponent(biased))
}

#[inline(always)]
pub fn silu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.div(x, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

/// [`Activation::apply`].
#[inline(always)]
pub fn glu<S: Simd>(s: S, activation: Activation, gate: S::Vector, up: S::Vector) -> S::Vector {
    match activation {
        Activation::Sigmoid => s.div(up, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), gate)))),
        Activation::Silu => s.mul(silu(s, gate), up),
        Activation::GeluTanh => {
            // (1 + tanh(y)) / 2 is the sigmoid of 2y, and y is √(2/π) (x + 0.044715 x³).
            const SLOPE: f32 = -1.595_769_2;
            let exponent = s.mul(gate, s.mul_add(s.mul(gate, gate), s.splat(SLOPE * 0.044715), s.splat(SLOPE)));
            s.mul(s.div(gate, s.add(s.splat(1.0), exp(s, exponent))), up)
        }
        Activation::ClampedSwiglu => {
            let limit = s.splat(Activation::LIMIT);
            let gate = s.min(limit, gate);
            let up = s.max(s.splat(-Activation::LIMIT), s.min(limit, up));
            let open = s.div(gate, s.add(s.splat(1.0), exp(s, s.mul(gate, s.splat(-Activation::ALPHA)))));
            s.mul(open, s.add(up, s.splat(1.0)))
        }
    }
}

/// [`Nonlinearity::apply`].
#[inline(always)]
pub fn activate<S: Simd>(s: S, function: Nonlinearity, x: S::Vector) -> S::Vector {
    match function {
        Nonlinearity::Gelu => gelu(s, x),
        Nonlinearity::GeluTanh => glu(s, Activation::GeluTanh, x, s.splat(1.0)),
        Nonlinearity::Tanh => soft_cap(s, x, 1.0),
    }
}

/// `max(x, 0) - |x| Q(|x|)`, where the normal distribution's tail `Q` is Abramowitz and Stegun's 26.2.17.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let size = s.max(x, s.sub(s.splat(0.0), x));
    let t = s.div(s.splat(1.0), s.mul_add(size, s.splat(0.231_641_9), s.splat(1.0)));
    let mut series = s.splat(0.530_702_7);
    for coefficient in [-0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8] {
        series = s.mul_add(series, t, s.splat(coefficient));
    }
    // The floor keeps the result from being subnormal, which would slow the next product.
    let density = exp(s, s.max(s.splat(-40.0), s.mul(s.mul(x, x), s.splat(-0.5))));
    s.sub(s.max(s.splat(0.0), x), s.mul(s.mul(size, density), s.mul(series, t)))
}

/// `cap * tanh(x / cap)`, within about 2e-7 of `cap`.
#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, x: S::Vector, cap: f32) -> S::Vector {
    let growth = exp(s, s.mul(x, s.splat(2.0 / cap)));
    s.sub(s.splat(cap), s.div(s.splat(2.0 * cap), s.add(growth, s.splat(1.0))))
}

/// Four perfect shuffles transpose a square of 16.
#[inline(always)]
pub fn transpose<S: Simd>(s: S, rows: [S::Vector; LANES]) -> [S::Vector; LANES] {
    shuffle(s, shuffle(s, shuffle(s, shuffle(s, rows))))
}

#[inline(always)]
fn shuffle<S: Simd>(s: S, rows: [S::Vector; LANES]) -> [S::Vector; LANES] {
    let mut out = rows;
    for i in 0..LANES / 2 {
        [out[2 * i], out[2 * i + 1]] = s.zip(rows[i], rows[i + LANES / 2]);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, Routine};

    struct CheckExp;

    impl Routine for CheckExp {
        fn run<S: Simd>(self, s: S) {
            let exp = |x: f32| s.to_array(exp(s, s.splat(x)))[0];
            for x in (-8700..8800).map(|i| i as f32 / 100.0) {
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "at {x}");
            }
            assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan() && exp(f32::INFINITY).is_finite());
        }
    }

    struct CheckGates;

    impl Routine for CheckGates {
        fn run<S: Simd>(self, s: S) {
            let glu = |activation, gate, up| s.to_array(glu(s, activation, s.splat(gate), s.splat(up)))[0];
            for x in (-2000..2000).map(|i| i as f32 / 20.0) {
                for activation in Activation::ALL {
                    for up in [3.0, -9.0, 9.0] {
                        let expected = activation.apply(x, up);
                        let error = (glu(activation, x, up) - expected).abs();
                        assert!(error <= 1e-6 * (1.0 + expected.abs()), "{activation:?} {x} {up}");
                    }
                    assert!(glu(activation, f32::NAN, x).is_nan() && glu(activation, x, f32::NAN).is_nan());
                }
                for function in [Nonlinearity::Gelu, Nonlinearity::GeluTanh, Nonlinearity::Tanh] {
                    let activate = |x| s.to_array(activate(s, function, s.splat(x)))[0];
                    let expected = function.apply(x);
                    assert!((activate(x) - expected).abs() <= 1e-6 * (1.0 + expected.abs()), "{function:?} {x}");
                    assert!(activate(f32::NAN).is_nan());
                }
                assert!((s.to_array(soft_cap(s, s.splat(x), 30.0))[0] - 30.0 * (x / 30.0).tanh()).abs() < 2e-5, "{x}");
            }
            assert!(s.to_array(soft_cap(s, s.splat(f32::NAN), 30.0))[0].is_nan());
        }
    }

    #[test]
    fn gates_and_the_cap_match_their_references() {
        Isa::available().into_iter().for_each(|isa| isa.run(CheckGates));
    }

    #[test]
    fn exp_matches_the_standard_library_and_is_exact_where_masking_needs_it() {
        Isa::available().into_iter().for_each(|isa| isa.run(CheckExp));
    }
}
