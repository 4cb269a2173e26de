//! The scalar evaluator: one token at a time, f32 values, f64 sums, no tricks.

use std::sync::Arc;

use crate::recurrent::State;
use crate::{
    Activation, AttentionSpec, CacheFormat, Choice, Graph, Lora, Op, Pictures, Placed, Rotary, SourceError, Tensor,
    TensorSource, TokenId, Value, WeightId,
};

/// Where a back end rounds, so that the evaluator can round there too. By default nothing is rounded.
pub trait Rounding {
    /// What the op of `reader` sees in place of `input`. `values` has the exact result of every node before `reader`.
    fn operand(&self, _reader: Value, _input: Value, _values: &[Vec<f32>]) -> Option<Vec<f32>> {
        None
    }

    /// What is held in place of a matrix.
    fn matrix(&self, _weight: WeightId) -> Option<&Tensor> {
        None
    }

    /// The weights of the values that a head attends to. The scores are of the positions from `_first` on.
    fn softmax(&self, _first: usize, scores: &[f64]) -> Vec<f64> {
        softmax(scores)
    }
}

pub struct Exact;

impl Rounding for Exact {}

/// Runs one sequence through a graph.
#[derive(Clone)]
pub struct Evaluator<'g> {
    graph: &'g Graph,
    weights: Vec<Tensor>,
    caches: Vec<Vec<Cached>>,
    states: Vec<State>,
    /// See [`Op::Hidden`].
    hidden: Vec<f32>,
    position: usize,
    /// Those of the whole sequence.
    pub pictures: Vec<Placed>,
    pub lora: Option<Arc<Lora>>,
}

/// One position of one layer's cache.
#[derive(Clone)]
struct Cached {
    key: Vec<f32>,
    value: Vec<f32>,
}

impl<'g> Evaluator<'g> {
    pub fn new(graph: &'g Graph, source: &dyn TensorSource) -> Result<Self, SourceError> {
        let weights = graph.weights().iter().map(|spec| source.tensor(spec)).collect::<Result<_, _>>()?;
        let states = graph.recurrences().iter().copied().map(State::new).collect();
        let caches = vec![Vec::new(); graph.kv_layers().len()];
        let hidden = vec![0.0; graph.hidden_width()];
        Ok(Self { graph, weights, states, caches, hidden, position: 0, pictures: Vec::new(), lora: None })
    }

    /// Appends `token`, and returns the logits of the token after it.
    pub fn step(&mut self, token: TokenId) -> Vec<f32> {
        self.step_rounded(token, &Exact)
    }

    /// As [`Self::step`], rounding where a back end does.
    pub fn step_rounded(&mut self, token: TokenId, rounding: &dyn Rounding) -> Vec<f32> {
        self.step_together(&[token], rounding)
    }

    /// Appends rows that may see each other, and returns the logits after the last.
    pub fn step_together(&mut self, rows: &[TokenId], rounding: &dyn Rounding) -> Vec<f32> {
        assert!(rows.len() == 1 || !self.graph.has_mtp(), "a hidden state passes from each row to the next");
        let mut values = self.evaluate(rows, 0, rounding);
        if self.graph.has_mtp() {
            self.keep_hidden(self.graph.head(), &values);
        }
        values.swap_remove(self.graph.logits().index())
    }

    /// Appends `token` to the MTP layer alone, and returns its guess at the logits. Only more guesses may follow.
    pub fn guess(&mut self, token: TokenId, rounding: &dyn Rounding) -> Vec<f32> {
        let logits = self.graph.mtp_logits().expect("the graph has an MTP layer");
        let mut values = self.evaluate(&[token], self.graph.model_nodes().len(), rounding);
        self.keep_hidden(logits, &values);
        values.swap_remove(logits.index())
    }

    fn keep_hidden(&mut self, head: Value, values: &[Vec<f32>]) {
        self.hidden.clone_from(&values[self.graph.op(head).inputs()[0].index()]);
    }

    /// The values of the nodes at the last of the next positions. Those before `first` are empty.
    fn evaluate(&mut self, rows: &[TokenId], first: usize, rounding: &dyn Rounding) -> Vec<Vec<f32>> {
        let mut all = vec![vec![Vec::new(); first]; rows.len()];
        for node in (first..self.graph.nodes().len()).map(Value::from_index) {
            if let Op::Attention { append: Some(appended), spec, .. } = *self.graph.op(node) {
                for values in &all {
                    let operand =
                        |x: Value| rounding.operand(node, x, values).unwrap_or_else(|| values[x.index()].clone());
                    let [key, value] = appended.map(|x| stored(&operand(x), spec.heads.dim, self.graph.cache_format()));
                    self.caches[spec.layer.index()].push(Cached { key, value });
                }
            }
            for (position, (values, &token)) in (self.position..).zip(all.iter_mut().zip(rows)) {
                let value = self
                    .picture_row(node, position)
                    .unwrap_or_else(|| self.value(node, position, token, values, rounding));
                values.push(value);
            }
        }
        self.position += rows.len();
        all.pop().expect("there is a row")
    }

    /// What a picture puts in the place of the main embedding, and of its scale.
    fn picture_row(&self, node: Value, position: usize) -> Option<Vec<f32>> {
        let placed = Pictures(&self.pictures).at(position)?;
        let unscaled = if let Op::Scale { x, .. } = *self.graph.op(node) { x } else { node };
        let is_embedding = *self.graph.op(unscaled) == Op::Embedding { table: self.graph.embedding_table() };
        is_embedding.then(|| placed.values(position..position + 1).to_vec())
    }

    /// `values` has those of the nodes before `id`. Attention's keys and values are in the cache already.
    fn value(
        &mut self,
        id: Value,
        position: usize,
        token: TokenId,
        values: &[Vec<f32>],
        rounding: &dyn Rounding,
    ) -> Vec<f32> {
        let node = &self.graph.nodes()[id.index()];
        let pictures = Pictures(&self.pictures);
        let round = |input| Some((input, rounding.operand(id, input, values)?));
        let rounded: Vec<_> = node.op.inputs().into_iter().filter_map(round).collect();
        let of = |value: Value| match rounded.iter().find(|(input, _)| *input == value) {
            Some((_, operand)) => operand.as_slice(),
            None => values[value.index()].as_slice(),
        };
        let matrix = |weight: WeightId| rounding.matrix(weight).unwrap_or(&self.weights[weight.index()]);
        match node.op {
            Op::Embedding { table } => matrix(table).decode_row(token.index()),
            Op::Linear { x, weight, bias } => {
                let mut out = linear(of(x), matrix(weight), bias.map(|bias| &self.weights[bias.index()]));
                if let Some(factors) = self.lora.as_ref().and_then(|lora| lora.0.get(&weight)) {
                    factors.add_term(&values[x.index()], &mut out);
                }
                out
            }
            Op::RmsNorm { x, gain, eps } => rms_norm(of(x), &self.weights[gain.index()].decode_row(0), eps),
            Op::Rope { x, head_dim, rotary } => rope(of(x), head_dim, &self.graph.rotaries()[rotary.index()], |pair| {
                pictures.rope_position(position).of_pair(pair)
            }),
            Op::GainlessNorm { x, head_dim, eps } => rms_norm(of(x), &vec![1.0; head_dim], eps),
            Op::Attention { q, spec, .. } => {
                let end = if spec.window.is_some() { pictures.horizon(position) } else { position + 1 };
                let (first, seen) = (spec.first_visible(position), &self.caches[spec.layer.index()][..end]);
                let sinks = spec.sinks.map(|sinks| self.weights[sinks.index()].decode_row(0));
                attention(of(q), (first, &seen[first..]), spec, sinks.as_deref(), rounding)
            }
            Op::Conv { x, taps, recurrence } => {
                self.states[recurrence.index()].convolve(of(x), &self.weights[taps.index()].decode_row(0))
            }
            Op::Delta { qkv, a, b, log_rate, step_bias, recurrence } => {
                let [log_rate, step_bias] = [log_rate, step_bias].map(|id| self.weights[id.index()].decode_row(0));
                self.states[recurrence.index()].delta(of(qkv), of(a), of(b), &log_rate, &step_bias)
            }
            Op::Glu { gate, up, activation } => glu(activation, of(gate), of(up)),
            Op::Route { logits, routing, expert_scales } => {
                let mut choices = routing.route(of(logits));
                if let Some(scales) = expert_scales {
                    let scales = self.weights[scales.index()].decode_row(0);
                    choices.iter_mut().for_each(|choice| choice.weight *= scales[choice.expert]);
                }
                Choice::to_value(&choices)
            }
            Op::RoutedLinear { x, route, weight, bias } => {
                let width = node.width / self.graph.routing(route).chosen;
                routed_linear(of(x), of(route), matrix(weight), bias.map(|bias| &self.weights[bias.index()]), width)
            }
            Op::Combine { x, route } => combine(of(x), of(route), node.width),
            Op::GateRow { x, gate } => of(x).iter().map(|&x| Activation::Sigmoid.apply(of(gate)[0], x)).collect(),
            Op::Scale { x, factor } => of(x).iter().map(|x| x * factor).collect(),
            Op::ScaleBy { x, factor } => {
                let factor = self.weights[factor.index()].decode_row(0)[0];
                of(x).iter().map(|x| x * factor).collect()
            }
            Op::SoftCap { x, cap } => of(x).iter().map(|x| cap * (x / cap).tanh()).collect(),
            Op::Columns { x, start } => of(x)[start..][..node.width].to_vec(),
            Op::Add { a, b } => of(a).iter().zip(of(b)).map(|(a, b)| a + b).collect(),
            Op::Concat { a, b } => [of(a), of(b)].concat(),
            Op::Hidden => self.hidden.clone(),
            Op::Lookup { .. }
            | Op::LayerNorm { .. }
            | Op::Activate { .. }
            | Op::BidirectionalAttention { .. }
            | Op::Patches(_)
            | Op::ClippedLinear { .. }
            | Op::AxialRope { .. }
            | Op::Merge { .. }
            | Op::Standardise { .. }
            | Op::Pool { .. } => panic!("{:?} is an encoder's, which takes a whole sample", node.op),
        }
    }
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn glu(activation: Activation, gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(&gate, &up)| activation.apply(gate, up)).collect()
}

/// Quantising the cache is part of the equations. Rounding it to bf16 is a back end's [`Rounding`].
fn stored(heads: &[f32], dim: usize, format: CacheFormat) -> Vec<f32> {
    match format {
        CacheFormat::Bf16 => heads.to_vec(),
        CacheFormat::Q8 => heads.chunks(dim).flat_map(|head| format.round(head)).collect(),
    }
}

pub fn linear(x: &[f32], weight: &Tensor, bias: Option<&Tensor>) -> Vec<f32> {
    let bias = bias.map_or_else(|| vec![0.0; weight.rows], |bias| bias.decode_row(0));
    (0..weight.rows).map(|row| dot(x, &weight.decode_row(row)) as f32 + bias[row]).collect()
}

/// `width` is one expert's.
fn routed_linear(x: &[f32], route: &[f32], weight: &Tensor, bias: Option<&Tensor>, width: usize) -> Vec<f32> {
    let bias = bias.map_or_else(|| vec![0.0; weight.rows], |bias| bias.decode_row(0));
    let mut out = Vec::new();
    for (Choice { expert, .. }, x) in Choice::from_value(route).zip(x.chunks(weight.columns).cycle()) {
        let rows = expert * width..(expert + 1) * width;
        out.extend(rows.map(|row| dot(x, &weight.decode_row(row)) as f32 + bias[row]));
    }
    out
}

fn combine(x: &[f32], route: &[f32], width: usize) -> Vec<f32> {
    let weights: Vec<f32> = Choice::from_value(route).map(|choice| choice.weight).collect();
    let terms = |column: usize| x[column..].iter().copied().step_by(width).collect::<Vec<_>>();
    (0..width).map(|column| dot(&weights, &terms(column)) as f32).collect()
}

pub(crate) fn rms_norm(x: &[f32], gain: &[f32], eps: f32) -> Vec<f32> {
    x.chunks(gain.len())
        .flat_map(|run| {
            let scale = (dot(run, run) / run.len() as f64 + f64::from(eps)).sqrt().recip() as f32;
            run.iter().zip(gain).map(move |(x, gain)| x * scale * gain)
        })
        .collect()
}

pub(crate) fn rope(x: &[f32], head_dim: usize, rotary: &Rotary, position: impl Fn(usize) -> usize) -> Vec<f32> {
    let (mut out, half) = (x.to_vec(), rotary.frequencies.len());
    for head in out.chunks_mut(head_dim) {
        for (i, frequency) in rotary.frequencies.iter().enumerate() {
            let (sin, cos) = (position(i) as f32 * frequency).sin_cos();
            let (a, b) = (head[i], head[i + half]);
            head[i] = (a * cos - b * sin) * rotary.scale;
            head[i + half] = (b * cos + a * sin) * rotary.scale;
        }
    }
    out
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

fn attention(
    q: &[f32],
    (first, cache): (usize, &[Cached]),
    spec: AttentionSpec,
    sinks: Option<&[f32]>,
    rounding: &dyn Rounding,
) -> Vec<f32> {
    let heads = spec.heads;
    let mut out = Vec::with_capacity(q.len());
    for (head, query) in q.chunks(heads.dim).enumerate() {
        let start = head / heads.group() * heads.dim;
        let scores: Vec<f64> =
            cache.iter().map(|at| dot(query, &at.key[start..][..heads.dim]) * f64::from(spec.scale)).collect();
        let mut weights = rounding.softmax(first, &scores);
        if let Some(sinks) = sinks {
            let share: f64 = softmax(&[&[sinks[head].into()], &scores[..]].concat())[1..].iter().sum();
            weights.iter_mut().for_each(|weight| *weight *= share);
        }
        out.extend((start..start + heads.dim).map(|column| {
            cache.iter().zip(&weights).map(|(at, weight)| f64::from(at.value[column]) * weight).sum::<f64>() as f32
        }));
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Heads, KvLayerId};

    /// From `eager_attention_forward` of transformers' gpt-oss, in f64.
    #[test]
    fn attention_with_sinks_gives_transformers_values() {
        let heads = Heads { query: 2, kv: 1, dim: 2 };
        let spec = AttentionSpec { heads, scale: 0.5, window: None, sinks: None, layer: KvLayerId(0) };
        let cache = [([1.0, -2.0], [3.0, 1.0]), ([0.5, 1.5], [-1.0, 2.0])];
        let cache = cache.map(|(key, value)| Cached { key: key.into(), value: value.into() });
        let got = attention(&[1.0, 2.0, -1.0, 0.5], (0, &cache), spec, Some(&[2.0, -1.0]), &Exact);
        let expected = [-0.3804363, 0.8777228, -0.01579004, 1.409474];
        assert!(got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-6), "{got:?}");
    }
}
