//! The scalar reference for encoders: one sample at a time, f32 values, f64 sums, no tricks.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use super::{Axes, Clips, Key, Merging, Nonlinearity, Pooling, Sample, SampleAttention};
use crate::eval::{dot, glu, linear, rms_norm, rope, softmax};
use crate::{Activation, AttentionSpec, Graph, Op, Rotary, SourceError, TensorSource, Value, WeightId};

/// A row for each token, or after the pooling only one.
type Rows = Vec<Vec<f32>>;

/// The vector of each sample, or its merged rows end to end.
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
            let look_up = |table, key: Key| {
                let shares = key.rows(sample).zip(key.shares(sample));
                shares.map(|(row, share)| scaled(&weight(table).decode_row(row), share)).collect()
            };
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
                Op::Patches(patching) => {
                    let pixels = sample.pixels.as_ref().expect("a tower's sample has pixels");
                    let mut patches = vec![vec![0.0; node.width]; sample.rows()];
                    patches.iter_mut().enumerate().for_each(|(patch, row)| patching.fill(pixels, patch, row));
                    patches
                }
                Op::ClippedLinear { x, weight: matrix, clips: Clips { input, output } } => {
                    rows(x, &|x| clamp(&linear(&clamp(x, input), weight(matrix), None), output))
                }
                Op::AxialRope { x, head_dim, rotary, axes } => {
                    let rotary = &graph.rotaries()[rotary.index()];
                    let turn =
                        |(patch, x): (_, &Vec<_>)| axial_rope(x, head_dim, rotary, axes, sample.grid().place(patch));
                    of(x).iter().enumerate().map(turn).collect()
                }
                Op::Merge { x, merging: Merging::SideBySide, count } => {
                    of(x).chunks(count).map(<[_]>::concat).collect()
                }
                Op::Merge { x, merging: Merging::Mean, count } => {
                    of(x).chunks(count).map(|square| pool(square, Pooling::Mean)).collect()
                }
                Op::Scale { x, factor } => rows(x, &|x| scaled(x, factor)),
                Op::Standardise { x, mean, gain } => rows(x, &|x| {
                    x.iter().zip(vector(mean)).zip(vector(gain)).map(|((x, mean), gain)| (x - mean) * gain).collect()
                }),
                ref other => panic!("{other:?} has no place in an encoder"),
            };
            values.push(result);
        }
        values.swap_remove(graph.logits().index()).concat()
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

fn scaled(x: &[f32], factor: f32) -> Vec<f32> {
    x.iter().map(|x| x * factor).collect()
}

fn clamp(x: &[f32], [least, most]: [f32; 2]) -> Vec<f32> {
    x.iter().map(|x| x.clamp(least, most)).collect()
}

fn axial_rope(x: &[f32], head_dim: usize, rotary: &Rotary, axes: Axes, place: [usize; 2]) -> Vec<f32> {
    let (mut out, (starts, gap)) = (x.to_vec(), axes.layout(head_dim));
    for head in out.chunks_mut(head_dim) {
        for (start, position) in starts.into_iter().zip(place) {
            for (i, frequency) in (start..).zip(&rotary.frequencies) {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                let (a, b) = (head[i], head[i + gap]);
                head[i] = (a * cos - b * sin) * rotary.scale;
                head[i + gap] = (b * cos + a * sin) * rotary.scale;
            }
        }
    }
    out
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
