//! The scalar reference for encoders: one sample at a time, f32 values, f64 sums, no tricks.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use super::{Key, Nonlinearity, Pooling, Sample, SampleAttention};
use crate::eval::{dot, glu, linear, rms_norm, rope, softmax};
use crate::{Activation, AttentionSpec, Graph, Op, SourceError, TensorSource, Value, WeightId};

/// A row for each token, or after the pooling only one.
type Rows = Vec<Vec<f32>>;

/// The vector of each sample.
///
/// # Panics
///
/// If the graph has an op that no [encoder](Graph::encoder) has.
pub fn encode(graph: &Graph, source: &dyn TensorSource, samples: &[Sample]) -> Result<Vec<Vec<f32>>, SourceError> {
    let weights: Vec<_> = graph.weights().iter().map(|spec| source.tensor(spec)).collect::<Result<_, _>>()?;
    let weight = |id: WeightId| &weights[id.index()];
    let vector = |id| weight(id).decode_row(0);
    let encode_one = |sample: &Sample| {
        let mut values: Vec<Rows> = Vec::new();
        for node in graph.nodes() {
            let of = |value: Value| &values[value.index()];
            let rows = |x, function: &dyn Fn(&[f32]) -> Vec<f32>| of(x).iter().map(|row| function(row)).collect();
            let look_up = |table, key: Key| key.rows(sample).map(|row| weight(table).decode_row(row)).collect();
            let result = match node.op {
                Op::Embedding { table } => look_up(table, Key::Token),
                Op::Lookup { table, key } => look_up(table, key),
                Op::Linear { x, weight: matrix, bias } => rows(x, &|x| linear(x, weight(matrix), bias.map(weight))),
                Op::RmsNorm { x, gain, eps } => rows(x, &|x| rms_norm(x, &vector(gain), eps)),
                Op::LayerNorm { x, gain, bias, eps } => rows(x, &|x| layer_norm(x, &vector(gain), &vector(bias), eps)),
                Op::Activate { x, function } => rows(x, &|x| x.iter().map(|&x| function.apply(x)).collect()),
                Op::Rope { x, head_dim, rotary } => {
                    let rotary = &graph.rotaries()[rotary.index()];
                    of(x).iter().enumerate().map(|(position, x)| rope(x, head_dim, rotary, |_| position)).collect()
                }
                Op::Attention {
                    q,
                    append: Some([k, v]),
                    spec: AttentionSpec { heads, scale, window: None, sinks: None, .. },
                } => attention([q, k, v].map(of), SampleAttention { heads, scale, causal: true }),
                Op::BidirectionalAttention { qkv, heads, scale } => {
                    attention(qkv.map(of), SampleAttention { heads, scale, causal: false })
                }
                Op::Glu { gate, up, activation } => {
                    of(gate).iter().zip(of(up)).map(|(gate, up)| glu(activation, gate, up)).collect()
                }
                Op::Add { a, b } => of(a).iter().zip(of(b)).map(|(a, b)| add(a, b)).collect(),
                Op::Pool { x, pooling } => vec![pool(&of(x)[pooling.rows(sample)], pooling)],
                ref other => panic!("{other:?} has no place in an encoder"),
            };
            values.push(result);
        }
        values.swap_remove(graph.logits().index()).swap_remove(0)
    };
    Ok(samples.iter().map(encode_one).collect())
}

impl Nonlinearity {
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Gelu => (0.5 * f64::from(x) * (1.0 + erf(f64::from(x) / SQRT_2))) as f32,
            Self::GeluTanh => Activation::GeluTanh.apply(x, 1.0),
            Self::Tanh => x.tanh(),
        }
    }
}

/// By the series whose terms all have one sign. Past 6, it is 1 to the last bit.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let later_terms = (1..128).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * (x + later_terms.sum::<f64>())
}

fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn mean(numbers: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = numbers.len() as f64;
    (numbers.map(f64::from).sum::<f64>() / count) as f32
}

fn layer_norm(x: &[f32], gain: &[f32], bias: &[f32], eps: f32) -> Vec<f32> {
    let centre = mean(x.iter().copied());
    add(&rms_norm(&x.iter().map(|x| x - centre).collect::<Vec<_>>(), gain, eps), bias)
}

fn attention([q, k, v]: [&Rows; 3], SampleAttention { heads, scale, causal }: SampleAttention) -> Rows {
    let attend = |(position, queries): (usize, &Vec<f32>)| {
        let keys = if causal { &k[..=position] } else { k };
        let mut out = Vec::new();
        for (head, query) in queries.chunks(heads.dim).enumerate() {
            let start = head / heads.group() * heads.dim;
            let scores: Vec<_> = keys.iter().map(|key| dot(query, &key[start..]) * f64::from(scale)).collect();
            let weights = softmax(&scores);
            out.extend((start..start + heads.dim).map(|column| {
                weights.iter().zip(v).map(|(weight, value)| weight * f64::from(value[column])).sum::<f64>() as f32
            }));
        }
        out
    };
    q.iter().enumerate().map(attend).collect()
}

fn pool(rows: &[Vec<f32>], pooling: Pooling) -> Vec<f32> {
    let pooled = |column: usize| {
        let numbers = rows.iter().map(|row| row[column]);
        if pooling == Pooling::Max { numbers.fold(f32::NEG_INFINITY, f32::max) } else { mean(numbers) }
    };
    (0..rows[0].len()).map(pooled).collect()
}

#[cfg(test)]
mod tests {
    use super::Nonlinearity;

    /// PyTorch's `gelu`, in f64.
    #[test]
    fn gelu_gives_pytorchs_values() {
        for (x, expected) in [(-3.0, -0.004049694), (-0.5, -0.1542688), (2.0, 1.9545), (8.0, 8.0), (30.0, 30.0)] {
            assert!((Nonlinearity::Gelu.apply(x) / expected - 1.0).abs() < 1e-6, "{x}");
        }
    }
}
