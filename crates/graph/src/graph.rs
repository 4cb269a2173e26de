//! A model's equations. Row counts are symbolic: every value has one row for each token.
//!
//! The builder panics on mismatched widths, which are faults in a family's code. A family checks
//! the user's config before it builds.

use std::collections::HashMap;
use std::ops::Range;

use crate::encoder::{Axes, Clips, Key, Merging, Nonlinearity, Patching, Pooling};
use crate::placement::Placement;
use crate::{
    Activation, AttentionOptions, AttentionSpec, CacheFormat, CacheGroup, EXPERT_GRAIN, Heads, KvLayer, KvLayerId,
    MAX_CHOSEN, MAX_EXPERTS, MAX_HEAD_DIM, MAX_RECURRENT_DIM, MAX_TAPS, Pairing, Recurrence, RecurrenceId, Rotary,
    RotaryId, Routing, Value, WeightId, cache,
};

/// A path in a checkpoint's tree of tensor names.
#[derive(Clone, Debug, Default)]
pub struct Scope(String);

impl Scope {
    pub fn root() -> Self {
        Self::default()
    }

    /// The child `name`, such as `self_attn` or a layer's number.
    pub fn get(&self, name: impl std::fmt::Display) -> Self {
        Self(if self.0.is_empty() { name.to_string() } else { format!("{}.{name}", self.0) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightRole {
    /// A linear map, or an embedding table.
    Matrix,
    /// A norm's multipliers.
    Gain,
    /// A bias, or any other vector that is centred on zero.
    Bias,
}

/// A named slot for a weight. A vector has one row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightSpec {
    pub name: String,
    pub role: WeightRole,
    pub rows: usize,
    pub columns: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The table's row for each token.
    Embedding {
        table: WeightId,
    },
    /// `x · weightᵀ + bias`.
    Linear {
        x: Value,
        weight: WeightId,
        bias: Option<WeightId>,
    },
    /// Normalises each run of as many columns as `gain` has: the whole row, or each head.
    RmsNorm {
        x: Value,
        gain: WeightId,
        eps: f32,
    },
    /// RMSNorm of each head, with no gain.
    GainlessNorm {
        x: Value,
        head_dim: usize,
        eps: f32,
    },
    Rope {
        x: Value,
        head_dim: usize,
        rotary: RotaryId,
    },
    /// Appends a key and a value to the cache, if it has them, and then attends.
    Attention {
        q: Value,
        append: Option<[Value; 2]>,
        spec: AttentionSpec,
    },
    /// SiLU of a causal convolution of each column over the last few positions. `taps` is `[column][tap]`,
    /// the oldest position first.
    Conv {
        x: Value,
        taps: WeightId,
        recurrence: RecurrenceId,
    },
    /// The gated delta rule. See [`Recurrence`].
    Delta {
        qkv: Value,
        a: Value,
        b: Value,
        log_rate: WeightId,
        step_bias: WeightId,
        recurrence: RecurrenceId,
    },
    /// A gated linear unit. See [`Activation::apply`].
    Glu {
        gate: Value,
        up: Value,
        activation: Activation,
    },
    /// Chooses experts. Its value is an expert's number and then its weight, for each choice.
    Route {
        logits: Value,
        routing: Routing,
        expert_scales: Option<WeightId>,
    },
    /// A linear op for each choice of `route`, side by side, with that expert's rows of `weight` and `bias`. All the
    /// choices take the whole of `x`, or each takes its own part.
    RoutedLinear {
        x: Value,
        route: Value,
        weight: WeightId,
        bias: Option<WeightId>,
    },
    /// The sum of each choice's part of `x` times its weight, in the order of the choices.
    Combine {
        x: Value,
        route: Value,
    },
    /// `x` times the sigmoid of `gate`, which is one number.
    GateRow {
        x: Value,
        gate: Value,
    },
    Scale {
        x: Value,
        factor: f32,
    },
    /// Multiplies by a weight of one number.
    ScaleBy {
        x: Value,
        factor: WeightId,
    },
    /// `cap * tanh(x / cap)`.
    SoftCap {
        x: Value,
        cap: f32,
    },
    /// As many columns as the node has, from `start` on.
    Columns {
        x: Value,
        start: usize,
    },
    Add {
        a: Value,
        b: Value,
    },
    /// The columns of `a`, and then those of `b`.
    Concat {
        a: Value,
        b: Value,
    },
    /// What a head read at the position before: the model's, or after a guess the MTP layer's. At 0 it is zeros.
    Hidden,
    // Only encoders have the rest.
    /// The table's row for each token's key.
    Lookup {
        table: WeightId,
        key: Key,
    },
    LayerNorm {
        x: Value,
        gain: WeightId,
        bias: WeightId,
        eps: f32,
    },
    Activate {
        x: Value,
        function: Nonlinearity,
    },
    /// Each query sees every position of its sample, and nothing is cached.
    BidirectionalAttention {
        qkv: [Value; 3],
        heads: Heads,
        scale: f32,
    },
    /// From here on, a value has one row for each sample.
    Pool {
        x: Value,
        pooling: Pooling,
    },
    /// A row for each patch of a picture.
    Patches(Patching),
    ClippedLinear {
        x: Value,
        weight: WeightId,
        clips: Clips,
    },
    AxialRope {
        x: Value,
        head_dim: usize,
        rotary: RotaryId,
        axes: Axes,
    },
    /// From here on, a value has one row for each `count` patches.
    Merge {
        x: Value,
        merging: Merging,
        count: usize,
    },
    /// `(x - mean) * gain`.
    Standardise {
        x: Value,
        mean: WeightId,
        gain: WeightId,
    },
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embedding { .. } | Self::Lookup { .. } | Self::Patches(_) | Self::Hidden => vec![],
            Self::Linear { x, .. }
            | Self::RmsNorm { x, .. }
            | Self::GainlessNorm { x, .. }
            | Self::Rope { x, .. }
            | Self::Conv { x, .. }
            | Self::Scale { x, .. }
            | Self::ScaleBy { x, .. }
            | Self::SoftCap { x, .. }
            | Self::LayerNorm { x, .. }
            | Self::Activate { x, .. }
            | Self::Pool { x, .. }
            | Self::ClippedLinear { x, .. }
            | Self::AxialRope { x, .. }
            | Self::Merge { x, .. }
            | Self::Standardise { x, .. }
            | Self::Columns { x, .. } => vec![x],
            Self::BidirectionalAttention { qkv, .. } => qkv.into(),
            Self::Route { logits, .. } => vec![logits],
            Self::RoutedLinear { x, route, .. } | Self::Combine { x, route } => vec![x, route],
            Self::GateRow { x, gate } => vec![x, gate],
            Self::Delta { qkv, a, b, .. } => vec![qkv, a, b],
            Self::Attention { q, append, .. } => [q].into_iter().chain(append.into_iter().flatten()).collect(),
            Self::Glu { gate: a, up: b, .. } | Self::Add { a, b } | Self::Concat { a, b } => vec![a, b],
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub width: usize,
}

/// How much of a graph is the model itself, where an MTP layer follows it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct ModelEnd {
    nodes: usize,
    weights: usize,
    kv_layers: usize,
}

/// Nodes in topological order: the model's, which end with its logits, and then likewise those of any MTP layer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    weights: Vec<WeightSpec>,
    by_name: HashMap<String, WeightId>,
    rotaries: Vec<Rotary>,
    kv_layers: Vec<KvLayer>,
    cache_format: CacheFormat,
    recurrences: Vec<Recurrence>,
    pub(crate) placement: Placement,
    before_mtp: Option<ModelEnd>,
    /// In training, each labelled row adds this times its sample's load-balancing loss: the number of experts, times the
    /// sum over them of how often each is chosen times its mean probability. Both are means over all rows and layers.
    pub router_loss: f32,
}

impl Graph {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn op(&self, value: Value) -> &Op {
        &self.nodes[value.index()].op
    }

    pub fn width(&self, value: Value) -> usize {
        self.nodes[value.index()].width
    }

    /// Those of the equations, indexed by [`WeightId`]. A back end loads [`Self::slots`].
    pub fn weights(&self) -> &[WeightSpec] {
        &self.weights
    }

    pub fn weight(&self, id: WeightId) -> &WeightSpec {
        self.weights.get(id.index()).unwrap_or_else(|| &self.shards()[id.index() - self.weights.len()].spec)
    }

    /// Indexed by [`RotaryId`].
    pub fn rotaries(&self) -> &[Rotary] {
        &self.rotaries
    }

    /// Indexed by [`KvLayerId`].
    pub fn kv_layers(&self) -> &[KvLayer] {
        &self.kv_layers
    }

    /// The groups of layers that share a page table. Every page has room for the largest.
    pub fn cache_groups(&self) -> Vec<CacheGroup> {
        cache::groups(&self.kv_layers)
    }

    pub fn cache_format(&self) -> CacheFormat {
        self.cache_format
    }

    pub fn set_cache_format(&mut self, format: CacheFormat) {
        self.cache_format = format;
    }

    /// Indexed by [`RecurrenceId`].
    pub fn recurrences(&self) -> &[Recurrence] {
        &self.recurrences
    }

    /// The weights must be reordered to match.
    pub fn set_pairing(&mut self, pairing: Pairing) {
        self.recurrences.iter_mut().for_each(|shape| shape.pairing = pairing);
    }

    /// That of an [`Op::Route`].
    pub fn routing(&self, route: Value) -> Routing {
        let Op::Route { routing, .. } = *self.op(route) else { panic!("node {} is not a route", route.0) };
        routing
    }

    /// Each of the model's matrices that holds a stack of experts, with their routing.
    pub fn expert_stacks(&self) -> impl Iterator<Item = (WeightId, Routing)> {
        self.model_nodes().iter().filter_map(|node| match node.op {
            Op::RoutedLinear { weight, route, .. } => Some((weight, self.routing(route))),
            _ => None,
        })
    }

    /// The table of the first node, whose rows start the residual.
    pub fn embedding_table(&self) -> WeightId {
        let Op::Embedding { table } = self.nodes[0].op else { panic!("a decoder starts with its embedding") };
        table
    }

    pub fn logits(&self) -> Value {
        Value::from_index(self.model_nodes().len().checked_sub(1).expect("the graph has a node"))
    }

    /// Those before any MTP layer's.
    pub fn model_nodes(&self) -> &[Node] {
        &self.nodes[..self.before_mtp.map_or(self.nodes.len(), |end| end.nodes)]
    }

    /// The MTP layer's guess at [`Self::logits`], if there is such a layer.
    pub fn mtp_logits(&self) -> Option<Value> {
        self.before_mtp.map(|_| Value::from_index(self.nodes.len() - 1))
    }

    pub fn has_mtp(&self) -> bool {
        self.before_mtp.is_some()
    }

    /// The last of [`Self::weights`], which only the MTP layer reads.
    pub fn mtp_weights(&self) -> &[WeightSpec] {
        &self.weights[self.before_mtp.map_or(self.weights.len(), |end| end.weights)..]
    }

    /// The model alone. It must have no shards yet.
    pub fn without_mtp(&self) -> Self {
        let mut model = self.clone();
        if let Some(end) = model.before_mtp.take() {
            assert!(self.shards().is_empty(), "shards are numbered after the last weight");
            model.nodes.truncate(end.nodes);
            model.weights.truncate(end.weights);
            model.by_name.retain(|_, weight| weight.index() < end.weights);
            model.kv_layers.truncate(end.kv_layers);
        }
        model
    }

    /// The last linear op, which gives the logits before any scale or cap.
    pub fn head(&self) -> Value {
        let last = self.model_nodes().iter().rposition(|node| matches!(node.op, Op::Linear { .. }));
        Value::from_index(last.expect("the graph has a head"))
    }

    pub fn vocab(&self) -> usize {
        self.width(self.logits())
    }

    pub fn embedding(&mut self, w: Scope, vocab: usize, width: usize) -> Value {
        let table = self.slot(w.get("weight"), WeightRole::Matrix, vocab, width);
        self.push(Op::Embedding { table }, width)
    }

    pub fn lookup(&mut self, w: Scope, key: Key, rows: usize, width: usize) -> Value {
        let table = self.slot(w.get("weight"), WeightRole::Matrix, rows, width);
        self.push(Op::Lookup { table, key }, width)
    }

    pub fn layer_norm(&mut self, x: Value, w: Scope, eps: f32) -> Value {
        let gain = self.slot(w.get("weight"), WeightRole::Gain, 1, self.width(x));
        let bias = self.slot(w.get("bias"), WeightRole::Bias, 1, self.width(x));
        self.push(Op::LayerNorm { x, gain, bias, eps }, self.width(x))
    }

    pub fn activate(&mut self, x: Value, function: Nonlinearity) -> Value {
        self.push(Op::Activate { x, function }, self.width(x))
    }

    pub fn pool(&mut self, x: Value, pooling: Pooling) -> Value {
        self.push(Op::Pool { x, pooling }, self.width(x))
    }

    pub fn patches(&mut self, patching: Patching) -> Value {
        self.push(Op::Patches(patching), patching.width())
    }

    pub fn clipped_linear(&mut self, x: Value, w: Scope, width: usize, clips: Clips) -> Value {
        assert!([clips.input, clips.output].iter().all(|[least, most]| least <= most));
        let weight = self.slot(w.get("weight"), WeightRole::Matrix, width, self.width(x));
        self.push(Op::ClippedLinear { x, weight, clips }, width)
    }

    pub fn axial_rope(&mut self, x: Value, head_dim: usize, rotary: &Rotary, axes: Axes) -> Value {
        assert!(self.width(x).is_multiple_of(head_dim) && 4 * rotary.frequencies.len() == head_dim);
        let rotary = self.rotary(rotary);
        self.push(Op::AxialRope { x, head_dim, rotary, axes }, self.width(x))
    }

    pub fn merge(&mut self, x: Value, merging: Merging, count: usize) -> Value {
        let width = if merging == Merging::SideBySide { count * self.width(x) } else { self.width(x) };
        self.push(Op::Merge { x, merging, count }, width)
    }

    /// `mean` and `gain` name tensors.
    pub fn standardise(&mut self, x: Value, mean: Scope, gain: Scope) -> Value {
        let mean = self.slot(mean, WeightRole::Bias, 1, self.width(x));
        let gain = self.slot(gain, WeightRole::Gain, 1, self.width(x));
        self.push(Op::Standardise { x, mean, gain }, self.width(x))
    }

    /// Takes the head off a finished decoder, and returns the value that it read.
    pub fn remove_head(&mut self) -> Value {
        assert!(!self.has_mtp() && self.shards().is_empty());
        let head = self.head();
        let Op::Linear { x, weight, bias: None } = *self.op(head) else { panic!("a head has no bias") };
        self.nodes.truncate(head.index());
        // A tied head's weight is the embedding's, and any other is the last.
        if weight.index() + 1 == self.weights.len() {
            self.by_name.remove(&self.weights.remove(weight.index()).name);
        }
        x
    }

    /// Naming the embedding's scope here ties the two.
    pub fn linear(&mut self, x: Value, w: Scope, width: usize, bias: bool) -> Value {
        let weight = self.slot(w.get("weight"), WeightRole::Matrix, width, self.width(x));
        let bias = bias.then(|| self.slot(w.get("bias"), WeightRole::Bias, 1, width));
        self.push(Op::Linear { x, weight, bias }, width)
    }

    pub fn rms_norm(&mut self, x: Value, w: Scope, eps: f32) -> Value {
        self.head_norm(x, w, self.width(x), eps)
    }

    /// RMSNorm of each head, with one gain shared by all of them.
    pub fn head_norm(&mut self, x: Value, w: Scope, head_dim: usize, eps: f32) -> Value {
        assert_eq!(self.width(x) % head_dim, 0);
        let gain = self.slot(w.get("weight"), WeightRole::Gain, 1, head_dim);
        self.push(Op::RmsNorm { x, gain, eps }, self.width(x))
    }

    pub fn rope(&mut self, x: Value, head_dim: usize, rotary: &Rotary) -> Value {
        assert!(self.width(x).is_multiple_of(head_dim) && 2 * rotary.frequencies.len() <= head_dim);
        let rotary = self.rotary(rotary);
        self.push(Op::Rope { x, head_dim, rotary }, self.width(x))
    }

    fn rotary(&mut self, rotary: &Rotary) -> RotaryId {
        let index = self.rotaries.iter().position(|known| known == rotary).unwrap_or_else(|| {
            self.rotaries.push(rotary.clone());
            self.rotaries.len() - 1
        });
        RotaryId::from_index(index)
    }

    pub fn gainless_norm(&mut self, x: Value, head_dim: usize, eps: f32) -> Value {
        assert_eq!(self.width(x) % head_dim, 0);
        self.push(Op::GainlessNorm { x, head_dim, eps }, self.width(x))
    }

    pub fn attention(&mut self, q: Value, k: Value, v: Value, head_dim: usize) -> Value {
        self.attention_with([q, k, v], head_dim, AttentionOptions::default())
    }

    /// Attention with a new layer of the cache.
    pub fn attention_with(&mut self, [q, k, v]: [Value; 3], head_dim: usize, options: AttentionOptions) -> Value {
        assert!(options.window != Some(0));
        let heads = self.heads([q, k, v], head_dim);
        self.kv_layers.push(KvLayer { heads, window: options.window });
        self.attend(q, Some([k, v]), KvLayerId::from_index(self.kv_layers.len() - 1), options)
    }

    pub fn bidirectional_attention(&mut self, qkv: [Value; 3], head_dim: usize) -> Value {
        self.scaled_bidirectional_attention(qkv, head_dim, self.heads(qkv, head_dim).score_scale())
    }

    pub fn scaled_bidirectional_attention(&mut self, qkv: [Value; 3], head_dim: usize, scale: f32) -> Value {
        let heads = self.heads(qkv, head_dim);
        self.push(Op::BidirectionalAttention { qkv, heads, scale }, self.width(qkv[0]))
    }

    fn heads(&self, [q, k, v]: [Value; 3], head_dim: usize) -> Heads {
        let heads = Heads { query: self.width(q) / head_dim, kv: self.width(k) / head_dim, dim: head_dim };
        assert!(head_dim <= MAX_HEAD_DIM && self.width(k) == self.width(v));
        assert_eq!((self.width(q), self.width(k)), (heads.group() * heads.kv * head_dim, heads.kv * head_dim));
        heads
    }

    /// Attention over what an earlier op appends to `layer`, with that op's heads and window.
    pub fn shared_attention(&mut self, q: Value, layer: KvLayerId, scale: Option<f32>) -> Value {
        self.attend(q, None, layer, AttentionOptions { scale, ..Default::default() })
    }

    fn attend(&mut self, q: Value, append: Option<[Value; 2]>, layer: KvLayerId, options: AttentionOptions) -> Value {
        let KvLayer { heads, window } = self.kv_layers[layer.index()];
        assert_eq!(self.width(q), heads.query * heads.dim);
        let scale = options.scale.unwrap_or(heads.score_scale());
        let sinks = options.sinks.map(|w| self.slot(w, WeightRole::Bias, 1, heads.query));
        let spec = AttentionSpec { heads, scale, window, sinks, layer };
        self.push(Op::Attention { q, append, spec }, self.width(q))
    }

    /// A convolution of `qkv`, then the delta rule. The weights are `conv1d.weight`, `A_log` and `dt_bias` in `w`.
    pub fn gated_delta(&mut self, qkv: Value, a: Value, b: Value, w: &Scope, shape: Recurrence) -> Value {
        assert!(shape.key_dim.max(shape.value_dim) <= MAX_RECURRENT_DIM && (1..=MAX_TAPS).contains(&shape.taps));
        assert!(shape.value_heads.is_multiple_of(shape.key_heads));
        assert_eq!([qkv, a, b].map(|x| self.width(x)), [shape.channels(), shape.value_heads, shape.value_heads]);
        let recurrence = RecurrenceId::from_index(self.recurrences.len());
        self.recurrences.push(shape);
        let taps = self.slot(w.get("conv1d.weight"), WeightRole::Bias, 1, shape.channels() * shape.taps);
        let [log_rate, step_bias] =
            ["A_log", "dt_bias"].map(|name| self.slot(w.get(name), WeightRole::Bias, 1, shape.value_heads));
        let qkv = self.push(Op::Conv { x: qkv, taps, recurrence }, shape.channels());
        self.push(Op::Delta { qkv, a, b, log_rate, step_bias, recurrence }, shape.value_heads * shape.value_dim)
    }

    pub fn glu(&mut self, activation: Activation, gate: Value, up: Value) -> Value {
        assert_eq!(self.width(gate), self.width(up));
        self.push(Op::Glu { gate, up, activation }, self.width(gate))
    }

    /// `x * sigmoid(gate)`.
    pub fn gate(&mut self, x: Value, gate: Value) -> Value {
        self.glu(Activation::Sigmoid, gate, x)
    }

    pub fn swiglu(&mut self, gate: Value, up: Value) -> Value {
        self.glu(Activation::Silu, gate, up)
    }

    /// RMSNorm whose gain is the tensor `w` itself.
    pub fn rms_norm_by(&mut self, x: Value, w: Scope, eps: f32) -> Value {
        let gain = self.slot(w, WeightRole::Gain, 1, self.width(x));
        self.push(Op::RmsNorm { x, gain, eps }, self.width(x))
    }

    /// `expert_scales` names a tensor with a number for each expert.
    pub fn route(&mut self, logits: Value, routing: Routing, expert_scales: Option<Scope>) -> Value {
        assert!(routing.experts == self.width(logits) && routing.experts <= MAX_EXPERTS);
        assert!((1..=routing.experts.min(MAX_CHOSEN)).contains(&routing.chosen));
        let expert_scales = expert_scales.map(|w| self.slot(w, WeightRole::Gain, 1, routing.experts));
        self.push(Op::Route { logits, routing, expert_scales }, 2 * routing.chosen)
    }

    /// Each chosen expert's projection of `x`. `width` is one expert's.
    pub fn routed_linear(&mut self, x: Value, route: Value, w: Scope, width: usize, bias: bool) -> Value {
        self.stacked_linear([x, route], w, [width, self.width(x)], bias)
    }

    /// Each chosen expert's projection of its own part of `x`, times its weight, summed.
    pub fn routed_sum(&mut self, x: Value, route: Value, w: Scope, width: usize, bias: bool) -> Value {
        let depth = self.width(x) / self.routing(route).chosen;
        let x = self.stacked_linear([x, route], w, [width, depth], bias);
        self.push(Op::Combine { x, route }, width)
    }

    fn stacked_linear(&mut self, [x, route]: [Value; 2], w: Scope, [width, depth]: [usize; 2], bias: bool) -> Value {
        assert!(width.is_multiple_of(EXPERT_GRAIN) && depth.is_multiple_of(EXPERT_GRAIN));
        let Routing { experts, chosen, .. } = self.routing(route);
        let weight = self.slot(w.get("weight"), WeightRole::Matrix, experts * width, depth);
        let bias = bias.then(|| self.slot(w.get("bias"), WeightRole::Bias, 1, experts * width));
        self.push(Op::RoutedLinear { x, route, weight, bias }, chosen * width)
    }

    /// `x` times the sigmoid of one number.
    pub fn gate_row(&mut self, x: Value, gate: Value) -> Value {
        assert_eq!(self.width(gate), 1);
        self.push(Op::GateRow { x, gate }, self.width(x))
    }

    /// A factor of 1 adds no node.
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        if factor == 1.0 { x } else { self.push(Op::Scale { x, factor }, self.width(x)) }
    }

    /// Multiplies by the one number of the tensor `w`.
    pub fn scale_by(&mut self, x: Value, w: Scope) -> Value {
        let factor = self.slot(w, WeightRole::Gain, 1, 1);
        self.push(Op::ScaleBy { x, factor }, self.width(x))
    }

    pub fn soft_cap(&mut self, x: Value, cap: f32) -> Value {
        self.push(Op::SoftCap { x, cap }, self.width(x))
    }

    pub fn columns(&mut self, x: Value, range: Range<usize>) -> Value {
        assert!(range.end <= self.width(x));
        self.push(Op::Columns { x, start: range.start }, range.len())
    }

    /// A residual sum has the stream first and the branch second. A shared expert comes after the routed ones.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        assert_eq!(self.width(a), self.width(b));
        self.push(Op::Add { a, b }, self.width(a))
    }

    pub fn concat(&mut self, a: Value, b: Value) -> Value {
        self.push(Op::Concat { a, b }, self.width(a) + self.width(b))
    }

    /// Adds a layer for multi-token prediction to a finished model. `layer` takes [`Op::Hidden`] to what the model's
    /// head is to read. That value lasts in the recurrent state, so the model must have one.
    pub fn add_mtp(&mut self, layer: impl FnOnce(&mut Self, Value) -> Value) {
        assert!(!self.has_mtp() && !self.recurrences.is_empty());
        let Op::Linear { x, weight, bias } = *self.op(self.head()) else { unreachable!("the head is linear") };
        self.before_mtp =
            Some(ModelEnd { nodes: self.nodes.len(), weights: self.weights.len(), kv_layers: self.kv_layers.len() });
        let hidden = self.push(Op::Hidden, self.width(x));
        let x = layer(self, hidden);
        self.push(Op::Linear { x, weight, bias }, self.vocab());
    }

    /// The width of [`Op::Hidden`], or 0 with no MTP layer.
    pub fn hidden_width(&self) -> usize {
        self.before_mtp.map_or(0, |end| self.nodes[end.nodes].width)
    }

    /// Gives the logits a matrix of their own, as the last slot.
    pub fn untie_head(&mut self, name: &str) {
        let head = self.head();
        let Op::Linear { x, bias, .. } = *self.op(head) else { unreachable!("the head is linear") };
        let weight = self.slot(Scope(name.into()), WeightRole::Matrix, self.vocab(), self.width(x));
        self.nodes[head.index()].op = Op::Linear { x, weight, bias };
    }

    fn push(&mut self, op: Op, width: usize) -> Value {
        self.nodes.push(Node { op, width });
        Value::from_index(self.nodes.len() - 1)
    }

    fn slot(&mut self, Scope(name): Scope, role: WeightRole, rows: usize, columns: usize) -> WeightId {
        assert!(self.shards().is_empty(), "shards are numbered after the last weight");
        let spec = WeightSpec { name: name.clone(), role, rows, columns };
        let id = *self.by_name.entry(name).or_insert_with(|| {
            self.weights.push(spec.clone());
            WeightId::from_index(self.weights.len() - 1)
        });
        assert_eq!(self.weight(id), &spec, "one name has one shape");
        id
    }
}
