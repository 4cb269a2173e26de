//! How a family writes its equations.
//!
//! These panic on mismatched widths, which are faults in a family's code. A family checks the user's config first.

use std::ops::Range;

use super::{Graph, ModelEnd, Node, Op, Scope, WeightRole, WeightSpec};
use crate::encoder::{Axes, Clips, Key, Merging, Nonlinearity, Patching, Pooling};
use crate::{
    Activation, AttentionOptions, AttentionSpec, EXPERT_GRAIN, Heads, KvLayer, KvLayerId, MAX_CHOSEN, MAX_EXPERTS,
    MAX_HEAD_DIM, MAX_RECURRENT_DIM, MAX_TAPS, Recurrence, RecurrenceId, Rotary, RotaryId, Routing, Value, WeightId,
};

impl Graph {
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
