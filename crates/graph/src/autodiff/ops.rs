//! The ops that take each row by itself. Each returns its result and its pullback, in which `dx` is the gradient of `x`.

use std::f64::consts::PI;
use std::ops::Range;

use super::{Matrix, Normalised, Parameters, Pullback, add, dot, sigmoid, silu, zeros_like};
use crate::{Activation, Rotary, TokenId, WeightId};

pub(super) fn embedding<'a>(
    tokens: &'a [TokenId],
    parameters: &Parameters,
    table: WeightId,
    width: usize,
) -> (Matrix, Pullback<'a>) {
    let row = |token: &TokenId| parameters.weights[table.index()][token.index() * width..][..width].to_vec();
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        for (token, dy) in tokens.iter().zip(dy) {
            add(&mut total.weights[table.index()][token.index() * width..], 1.0, dy);
        }
        vec![]
    };
    (tokens.iter().map(row).collect(), Box::new(pullback))
}

/// `x · wᵀ`.
fn product(x: &Matrix, w: &[f64]) -> Matrix {
    x.iter().map(|x| w.chunks(x.len()).map(|w| dot(x, w)).collect()).collect()
}

/// Adds `scale` times the gradients of a [`product`] to `dx` and `dw`.
fn pull_back_product((x, dx): (&Matrix, &mut Matrix), (w, dw): (&[f64], &mut [f64]), dy: &Matrix, scale: f64) {
    for ((x, dx), dy) in x.iter().zip(dx).zip(dy) {
        for ((w, dw), dy) in w.chunks(x.len()).zip(dw.chunks_mut(x.len())).zip(dy) {
            add(dx, scale * dy, w);
            add(dw, scale * dy, x);
        }
    }
}

pub(super) fn linear(
    x: Matrix,
    parameters: &Parameters,
    weight: WeightId,
    bias: Option<WeightId>,
) -> (Matrix, Pullback<'_>) {
    let w = &parameters.weights[weight.index()];
    let mut y = product(&x, w);
    if let Some(bias) = bias {
        y.iter_mut().for_each(|y| add(y, 1.0, &parameters.weights[bias.index()]));
    }
    let adapter = parameters.adapters.get(&weight).map(|lora| (lora, product(&x, &lora.a)));
    if let Some((lora, low)) = &adapter {
        y.iter_mut().zip(product(low, &lora.b)).for_each(|(y, term)| add(y, lora.scale, &term));
    }
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let mut dx = zeros_like(&x);
        pull_back_product((&x, &mut dx), (w, &mut total.weights[weight.index()]), dy, 1.0);
        if let Some(bias) = bias {
            dy.iter().for_each(|dy| add(&mut total.weights[bias.index()], 1.0, dy));
        }
        if let Some(((lora, low), total)) = adapter.zip(total.adapters.get_mut(&weight)) {
            let mut dlow = zeros_like(&low);
            pull_back_product((&low, &mut dlow), (&lora.b, &mut total.b), dy, lora.scale);
            pull_back_product((&x, &mut dx), (&lora.a, &mut total.a), &dlow, 1.0);
        }
        vec![dx]
    };
    (y, Box::new(pullback))
}

fn times(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

pub(super) fn rms_norm(x: Matrix, parameters: &Parameters, id: WeightId, eps: f64) -> (Matrix, Pullback<'_>) {
    let gain = &parameters.weights[id.index()];
    let n = gain.len();
    let row = |x: &Vec<f64>| x.chunks(n).flat_map(|run| times(&Normalised::new(run, n, eps).value, gain)).collect();
    let y = x.iter().map(row).collect();
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let mut dx = zeros_like(&x);
        for ((x, dx), dy) in x.iter().zip(&mut dx).zip(dy) {
            for ((x, dx), dy) in x.chunks(n).zip(dx.chunks_mut(n)).zip(dy.chunks(n)) {
                let unit = Normalised::new(x, n, eps);
                add(&mut total.weights[id.index()], 1.0, &times(dy, &unit.value));
                unit.pull_back(&times(dy, gain), dx);
            }
        }
        vec![dx]
    };
    (y, Box::new(pullback))
}

pub(super) fn gainless_norm<'a>(x: Matrix, n: usize, eps: f64) -> (Matrix, Pullback<'a>) {
    let y = x.iter().map(|x| x.chunks(n).flat_map(|run| Normalised::new(run, n, eps).value).collect()).collect();
    let pullback = move |dy: &Matrix, _: &mut Parameters| {
        let mut dx = zeros_like(&x);
        for ((x, dx), dy) in x.iter().zip(&mut dx).zip(dy) {
            for ((x, dx), dy) in x.chunks(n).zip(dx.chunks_mut(n)).zip(dy.chunks(n)) {
                Normalised::new(x, n, eps).pull_back(dy, dx);
            }
        }
        vec![dx]
    };
    (y, Box::new(pullback))
}

pub(super) fn rope(x: Matrix, head_dim: usize, rotary: &Rotary) -> (Matrix, Pullback<'_>) {
    let (half, scale) = (rotary.frequencies.len(), f64::from(rotary.scale));
    let turn = move |mut x: Matrix, direction: f64| {
        for (position, row) in x.iter_mut().enumerate() {
            for (i, frequency) in rotary.frequencies.iter().enumerate() {
                let (sin, cos) = (direction * f64::from(position as f32 * frequency)).sin_cos();
                for head in row.chunks_mut(head_dim) {
                    let (a, b) = (head[i] * scale, head[i + half] * scale);
                    (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
        }
        x
    };
    (turn(x, 1.0), Box::new(move |dy, _| vec![turn(dy.clone(), -1.0)]))
}

/// `f` gives a result, and its slope in each argument.
pub(super) fn pointwise<'a>(a: Matrix, b: Matrix, f: impl Fn(f64, f64) -> (f64, [f64; 2])) -> (Matrix, Pullback<'a>) {
    let each = |pick: &dyn Fn((f64, [f64; 2])) -> f64| -> Matrix {
        a.iter().zip(&b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| pick(f(a, b))).collect()).collect()
    };
    let slopes = [0, 1].map(|argument| each(&|(_, slopes)| slopes[argument]));
    let pullback = move |dy: &Matrix, _: &mut Parameters| {
        slopes.map(|slopes| slopes.iter().zip(dy).map(|(slopes, dy)| times(slopes, dy)).collect()).into()
    };
    (each(&|(value, _)| value), Box::new(pullback))
}

pub(super) fn glu<'a>(gate: Matrix, up: Matrix, activation: Activation) -> (Matrix, Pullback<'a>) {
    let [limit, alpha] = [Activation::LIMIT, Activation::ALPHA].map(f64::from);
    pointwise(gate, up, |gate, up| {
        // Each factor, with its slope.
        let (open, up) = match activation {
            Activation::Sigmoid => ((sigmoid(gate), sigmoid(gate) * sigmoid(-gate)), (up, 1.0)),
            Activation::Silu => (silu(gate), (up, 1.0)),
            Activation::GeluTanh => {
                let root = (2.0 / PI).sqrt();
                let tanh = (root * (gate + 0.044715 * gate.powi(3))).tanh();
                let tanh_slope = (1.0 - tanh * tanh) * root * (1.0 + 3.0 * 0.044715 * gate * gate);
                ((0.5 * gate * (1.0 + tanh), 0.5 * (1.0 + tanh + gate * tanh_slope)), (up, 1.0))
            }
            Activation::ClampedSwiglu => {
                let (value, slope) = silu(alpha * gate.min(limit));
                let open = (value / alpha, slope * f64::from(gate <= limit));
                (open, (up.clamp(-limit, limit) + 1.0, f64::from(up.abs() <= limit)))
            }
        };
        (open.0 * up.0, [open.1 * up.0, open.0 * up.1])
    })
}

/// `f` gives a result and its slope.
fn map<'a>(x: Matrix, f: impl Fn(f64) -> (f64, f64)) -> (Matrix, Pullback<'a>) {
    let (y, slopes): (Matrix, Matrix) = x.iter().map(|x| x.iter().map(|&x| f(x)).unzip()).unzip();
    (y, Box::new(move |dy, _| vec![slopes.iter().zip(dy).map(|(slopes, dy)| times(slopes, dy)).collect()]))
}

pub(super) fn scale<'a>(x: Matrix, factor: f64) -> (Matrix, Pullback<'a>) {
    map(x, |x| (factor * x, factor))
}

pub(super) fn soft_cap<'a>(x: Matrix, cap: f64) -> (Matrix, Pullback<'a>) {
    map(x, |x| (cap * (x / cap).tanh(), (x / cap).cosh().powi(-2)))
}

pub(super) fn gate_row<'a>(x: Matrix, gate: Matrix) -> (Matrix, Pullback<'a>) {
    let spread = gate.iter().map(|gate| vec![gate[0]; x[0].len()]).collect();
    let (y, pullback) = glu(spread, x, Activation::Sigmoid);
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let mut both = pullback(dy, total);
        vec![both.remove(1), both[0].iter().map(|dspread| vec![dspread.iter().sum()]).collect()]
    };
    (y, Box::new(pullback))
}

pub(super) fn columns<'a>(x: Matrix, columns: Range<usize>) -> (Matrix, Pullback<'a>) {
    let y = x.iter().map(|x| x[columns.clone()].to_vec()).collect();
    let pullback = move |dy: &Matrix, _: &mut Parameters| {
        let mut dx = zeros_like(&x);
        dx.iter_mut().zip(dy).for_each(|(dx, dy)| add(&mut dx[columns.start..], 1.0, dy));
        vec![dx]
    };
    (y, Box::new(pullback))
}
