//! The scalar reference for training: one sample's loss and gradients, in f64, with no tricks.

mod experts;
mod mixers;
mod ops;

use std::collections::BTreeMap;

use self::experts::Router;
use crate::{Graph, Node, Op, SourceError, TensorSource, TokenId, Value, WeightId};

/// All that a graph's result depends on, or a gradient for each of those numbers. Matrices are row-major.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    /// Indexed by [`WeightId`].
    pub weights: Vec<Vec<f64>>,
    pub adapters: BTreeMap<WeightId, Lora>,
}

/// Adds `scale * b · a` to a projection's matrix. In a stack, each expert has its own columns of `a` and rows of `b`.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub a: Vec<f64>,
    pub b: Vec<f64>,
    pub scale: f64,
}

impl Parameters {
    /// The source's weights, with no adapters.
    pub fn load(graph: &Graph, source: &dyn TensorSource) -> Result<Self, SourceError> {
        let decode = |spec| {
            let tensor = source.tensor(spec)?;
            Ok((0..tensor.rows).flat_map(|row| tensor.decode_row(row)).map(f64::from).collect())
        };
        Ok(Self { weights: graph.weights().iter().map(decode).collect::<Result<_, _>>()?, adapters: BTreeMap::new() })
    }

    /// Every weight, and then each adapter's two factors.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Vec<f64>> {
        self.weights.iter_mut().chain(self.adapters.values_mut().flat_map(|lora| [&mut lora.a, &mut lora.b]))
    }

    /// Zeros of the same shapes, to which gradients can be added.
    pub fn zeros(&self) -> Self {
        let mut zeros = self.clone();
        zeros.tensors_mut().for_each(|tensor| tensor.fill(0.0));
        zeros
    }
}

/// A row for each token.
type Matrix = Vec<Vec<f64>>;

/// Takes the gradient of an op's result, adds to those of its parameters, and returns those of its inputs.
type Pullback<'a> = Box<dyn FnOnce(&Matrix, &mut Parameters) -> Vec<Matrix> + 'a>;

/// One sample's forward pass, which can be run backwards.
pub struct Tape<'a> {
    graph: &'a Graph,
    logits: Matrix,
    /// Indexed by [`Value`], each with its op's inputs.
    pullbacks: Vec<(Vec<Value>, Pullback<'a>)>,
    routers: Vec<Router>,
}

impl<'a> Tape<'a> {
    /// # Panics
    ///
    /// If the graph has an encoder's op, or an MTP layer.
    pub fn record(graph: &'a Graph, parameters: &'a Parameters, tokens: &'a [TokenId]) -> Self {
        let (mut values, mut pullbacks) = (Vec::<Matrix>::new(), Vec::new());
        let (mut appended, mut routers) = (Vec::new(), Vec::new());
        for &Node { ref op, width } in graph.nodes() {
            let mut inputs = op.inputs();
            let of = |value: Value| values[value.index()].clone();
            let (value, pullback) = match *op {
                Op::Embedding { table } => ops::embedding(tokens, parameters, table, width),
                Op::Linear { x, weight, bias } => ops::linear(of(x), parameters, weight, bias),
                Op::RmsNorm { x, gain, eps } => ops::rms_norm(of(x), parameters, gain, eps.into()),
                Op::Rope { x, head_dim, rotary } => ops::rope(of(x), head_dim, &graph.rotaries()[rotary.index()]),
                Op::GainlessNorm { x, head_dim, eps } => ops::gainless_norm(of(x), head_dim, eps.into()),
                Op::Attention { q, append, spec } => {
                    appended.extend(append);
                    let [k, v] = appended[spec.layer.index()];
                    inputs = vec![q, k, v];
                    mixers::attention([q, k, v].map(of), parameters, spec)
                }
                Op::Conv { x, taps, .. } => mixers::convolution(of(x), parameters, taps),
                Op::Delta { qkv, a, b, log_rate, step_bias, recurrence } => {
                    let shape = graph.recurrences()[recurrence.index()];
                    mixers::delta([qkv, a, b].map(of), parameters, [log_rate, step_bias], shape)
                }
                Op::Glu { gate, up, activation } => ops::glu(of(gate), of(up), activation),
                Op::Route { logits, routing, expert_scales } => {
                    routers.push(Router { value: logits, logits: of(logits), chosen: routing.chosen });
                    experts::route(of(logits), parameters, routing, expert_scales)
                }
                Op::RoutedLinear { x, route, weight, bias } => {
                    let routing = graph.routing(route);
                    let sizes = [routing.experts, width / routing.chosen];
                    experts::routed_linear([x, route].map(of), parameters, (weight, bias), sizes)
                }
                Op::Combine { x, route } => experts::combine([x, route].map(of), width),
                Op::GateRow { x, gate } => ops::gate_row(of(x), of(gate)),
                Op::Scale { x, factor } => ops::scale(of(x), factor.into()),
                // As in transformers, where it is a buffer, the factor is given no gradient.
                Op::ScaleBy { x, factor } => ops::scale(of(x), parameters.weights[factor.index()][0]),
                Op::SoftCap { x, cap } => ops::soft_cap(of(x), cap.into()),
                Op::Columns { x, start } => ops::columns(of(x), start..start + width),
                Op::Concat { .. }
                | Op::Hidden
                | Op::Lookup { .. }
                | Op::LayerNorm { .. }
                | Op::Activate { .. }
                | Op::BidirectionalAttention { .. }
                | Op::Patches(_)
                | Op::ClippedLinear { .. }
                | Op::AxialRope { .. }
                | Op::Merge { .. }
                | Op::Standardise { .. }
                | Op::Pool { .. } => panic!("{op:?} has no gradient"),
                Op::Add { a, b } => ops::pointwise(of(a), of(b), |a, b| (a + b, [1.0, 1.0])),
            };
            values.push(value);
            pullbacks.push((inputs, pullback));
        }
        Self { graph, logits: values.swap_remove(graph.logits().index()), pullbacks, routers }
    }

    /// A row for each token.
    pub fn logits(&self) -> &[Vec<f64>] {
        &self.logits
    }

    /// The cross-entropy, summed over the rows that have a label.
    pub fn loss(&self, labels: &[Option<TokenId>]) -> f64 {
        let row = |(logits, label): (&Vec<f64>, &Option<TokenId>)| Some(-softmax(logits)[(*label)?.index()].ln());
        self.logits.iter().zip(labels).filter_map(row).sum()
    }

    /// See [`Graph::router_loss`].
    pub fn router_loss(&self, labels: &[Option<TokenId>]) -> f64 {
        self.balance(labels).0
    }

    fn balance(&self, labels: &[Option<TokenId>]) -> (f64, Vec<Matrix>) {
        experts::balance(&self.routers, f64::from(self.graph.router_loss) * labels.iter().flatten().count() as f64)
    }

    /// The least change to a router's logit that would give this row other experts.
    pub fn routing_margin(&self, row: usize) -> f64 {
        self.routers.iter().map(|router| router.margin(row)).fold(f64::INFINITY, f64::min)
    }

    /// Adds the gradients of [`Self::loss`] and [`Self::router_loss`] to `total`.
    pub fn backward(self, labels: &[Option<TokenId>], total: &mut Parameters) {
        let nodes = self.graph.nodes();
        let mut gradients: Vec<Matrix> = nodes.iter().map(|node| vec![vec![0.0; node.width]; labels.len()]).collect();
        for ((row, logits), label) in gradients[nodes.len() - 1].iter_mut().zip(&self.logits).zip(labels) {
            if let Some(label) = label {
                *row = softmax(logits);
                row[label.index()] -= 1.0;
            }
        }
        for (router, gradient) in self.routers.iter().zip(self.balance(labels).1) {
            gradients[router.value.index()] = gradient;
        }
        for (index, (inputs, pullback)) in self.pullbacks.into_iter().enumerate().rev() {
            for (input, share) in inputs.into_iter().zip(pullback(&gradients[index], total)) {
                gradients[input.index()].iter_mut().zip(&share).for_each(|(row, share)| add(row, 1.0, share));
            }
        }
    }
}

fn zeros_like(x: &Matrix) -> Matrix {
    vec![vec![0.0; x[0].len()]; x.len()]
}

/// Over the shorter of the two.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `to += scale * x`, over the shorter of the two.
fn add(to: &mut [f64], scale: f64, x: &[f64]) {
    to.iter_mut().zip(x).for_each(|(to, x)| *to += scale * x);
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The value and the slope.
fn silu(x: f64) -> (f64, f64) {
    let open = sigmoid(x);
    (x * open, open * (1.0 + x * (1.0 - open)))
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / total).collect()
}

/// `x / sqrt(x·x / count + eps)`.
struct Normalised {
    value: Vec<f64>,
    scale: f64,
    count: f64,
}

impl Normalised {
    fn new(x: &[f64], count: usize, eps: f64) -> Self {
        let scale = (dot(x, x) / count as f64 + eps).sqrt().recip();
        Self { value: x.iter().map(|x| x * scale).collect(), scale, count: count as f64 }
    }

    /// Adds to the start of `dx`.
    fn pull_back(&self, dy: &[f64], dx: &mut [f64]) {
        add(dx, self.scale, dy);
        add(dx, -self.scale * dot(dy, &self.value) / self.count, &self.value);
    }
}
