//! The ops that equations are written in.

use crate::encoder::{Axes, Clips, Key, Merging, Nonlinearity, Patching, Pooling};
use crate::{Activation, AttentionSpec, Heads, RecurrenceId, RotaryId, Routing, Value, WeightId};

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
