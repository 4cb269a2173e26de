//! Gated linear units, and a shared expert's gate.

use soliton_graph::Activation;
use soliton_plan::Error;
use soliton_plan::train::Operand;

use super::vector::{dot, sigmoid, silu_slope};
use super::{ROW_SPAN, Run};
use crate::simd::{LANES, Simd};

/// The fields of [`Op::Glu`](soliton_plan::train::Op::Glu).
pub struct Glu {
    pub activation: Activation,
    pub gate: Operand,
    pub up: Operand,
    pub out: Operand,
}

/// 1 where a clamp changed nothing, and 0 elsewhere.
#[inline(always)]
fn clamp_slope<S: Simd>(s: S, x: S::Vector, clamped: S::Vector) -> S::Vector {
    let mut slopes = s.to_array(s.sub(x, clamped));
    for slope in &mut slopes {
        *slope = f32::from(*slope == 0.0);
    }
    s.load(&slopes)
}

impl Glu {
    /// The gate's factor of the result, and its derivative.
    #[inline(always)]
    fn open<S: Simd>(&self, s: S, gate: &[f32]) -> (S::Vector, S::Vector) {
        let (gate, one) = (s.load_or(gate, 0.0), s.splat(1.0));
        match self.activation {
            Activation::Sigmoid => {
                let open = sigmoid(s, gate);
                (open, s.mul(open, s.sub(one, open)))
            }
            Activation::Silu => {
                let open = sigmoid(s, gate);
                (s.mul(gate, open), silu_slope(s, gate, open))
            }
            Activation::GeluTanh => {
                // (1 + tanh(y)) / 2 is the sigmoid of 2y, and y is √(2/π) (x + 0.044715 x³).
                const LINEAR: f32 = 1.595_769_2;
                const CUBIC: f32 = LINEAR * 0.044715;
                let square = s.mul(gate, gate);
                let open = sigmoid(s, s.mul(gate, s.mul_add(square, s.splat(CUBIC), s.splat(LINEAR))));
                let inner_slope = s.mul_add(square, s.splat(3.0 * CUBIC), s.splat(LINEAR));
                (s.mul(gate, open), silu_slope(s, s.mul(gate, inner_slope), open))
            }
            Activation::ClampedSwiglu => {
                let low = s.min(s.splat(Activation::LIMIT), gate);
                let scaled = s.mul(low, s.splat(Activation::ALPHA));
                let open = sigmoid(s, scaled);
                (s.mul(low, open), s.mul(silu_slope(s, scaled, open), clamp_slope(s, gate, low)))
            }
        }
    }

    /// The other factor, likewise.
    #[inline(always)]
    fn carried<S: Simd>(&self, s: S, up: &[f32]) -> (S::Vector, S::Vector) {
        let (up, one) = (s.load_or(up, 0.0), s.splat(1.0));
        match self.activation {
            Activation::Sigmoid | Activation::Silu | Activation::GeluTanh => (up, one),
            Activation::ClampedSwiglu => {
                let clamped = s.max(s.splat(-Activation::LIMIT), s.min(s.splat(Activation::LIMIT), up));
                (s.add(clamped, one), clamp_slope(s, up, clamped))
            }
        }
    }

    pub fn forward<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        let (s, [up, gate, out]) = (run.s, [self.up, self.gate, self.out].map(|operand| run.value(operand)));
        run.workers.spans((run.rows_of(self.out.value), ROW_SPAN), up.width(), &|rows, _| {
            for row in rows {
                // SAFETY: each task has its own rows, and the views are distinct.
                let (up, gate, out) = unsafe { (up.row(row), gate.row(row), out.row_mut(row)) };
                s.enter(
                    #[inline(always)]
                    || {
                        for (out, (up, gate)) in out.chunks_mut(LANES).zip(up.chunks(LANES).zip(gate.chunks(LANES))) {
                            s.store(s.mul(self.carried(s, up).0, self.open(s, gate).0), out);
                        }
                    },
                );
            }
        })
    }

    pub fn backward<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        let (s, up, gate) = (run.s, run.value(self.up), run.value(self.gate));
        let [dup, dgate, dy] = [self.up, self.gate, self.out].map(|operand| run.gradient(operand));
        run.workers.spans((run.rows_of(self.out.value), ROW_SPAN), up.width(), &|rows, _| {
            for row in rows {
                // SAFETY: each task has its own rows, and the views are distinct.
                let ([up, gate, dy], [dup, dgate]) =
                    unsafe { ([up, gate, dy].map(|b| b.row(row)), [dup, dgate].map(|b| b.row_mut(row))) };
                s.enter(
                    #[inline(always)]
                    || {
                        for at in (0..up.len()).step_by(LANES) {
                            let (open, open_slope) = self.open(s, &gate[at..]);
                            let (carried, carried_slope) = self.carried(s, &up[at..]);
                            let dy = s.load_or(&dy[at..], 0.0);
                            s.store(s.mul(s.mul(dy, open), carried_slope), &mut dup[at..]);
                            s.store(s.mul(s.mul(dy, carried), open_slope), &mut dgate[at..]);
                        }
                    },
                );
            }
        })
    }
}

pub fn gate_row<S: Simd>(run: &Run<'_, S>, operands: [Operand; 3]) -> Result<(), Error> {
    let [x, gate, out] = operands.map(|operand| run.value(operand));
    run.workers.spans((run.rows(), ROW_SPAN), x.width(), &|rows, _| {
        for row in rows {
            // SAFETY: each task has its own rows, and the views are distinct.
            let (x, gate, out) = unsafe { (x.row(row), gate.row(row)[0], out.row_mut(row)) };
            let open = Activation::Sigmoid.apply(gate, 1.0);
            out.iter_mut().zip(x).for_each(|(out, x)| *out = open * x);
        }
    })
}

pub fn gate_row_backward<S: Simd>(run: &Run<'_, S>, operands: [Operand; 3]) -> Result<(), Error> {
    let (s, [x, gate, _]) = (run.s, operands.map(|operand| run.value(operand)));
    let [dx, dgate, dy] = operands.map(|operand| run.gradient(operand));
    run.workers.spans((run.rows(), ROW_SPAN), x.width(), &|rows, _| {
        for row in rows {
            // SAFETY: each task has its own rows, and the views are distinct.
            let ([x, gate, dy], [dx, dgate]) =
                unsafe { ([x, gate, dy].map(|b| b.row(row)), [dx, dgate].map(|b| b.row_mut(row))) };
            let open = Activation::Sigmoid.apply(gate[0], 1.0);
            dx.iter_mut().zip(dy).for_each(|(dx, dy)| *dx = open * dy);
            dgate[0] = s.enter(
                #[inline(always)]
                || open * (1.0 - open) * dot(s, x, dy),
            );
        }
    })
}
