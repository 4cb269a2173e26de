//! What a graph is made of: an embedding, blocks that each add to the residual stream, and a head.
//!
//! Both fusers, placement and the quantisation recipes read this, and never the graph's nodes.

use crate::{Activation, AttentionSpec, Recurrence, RecurrenceId, RotaryId, Routing, WeightId};

#[derive(Clone, Debug, PartialEq)]
pub struct Decoder {
    /// The residual stream's.
    pub width: usize,
    pub embedding: Embedding,
    pub layer_inputs: Option<LayerInputs>,
    pub blocks: Vec<Block>,
    pub head: Head,
    pub mtp: Option<Mtp>,
}

/// A layer for multi-token prediction. Its stream starts as `projection` of two norms side by side: of the token's
/// embedding, and of [`Op::Hidden`](crate::Op::Hidden).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mtp {
    pub embedding: Embedding,
    pub embedding_norm: RmsNorm,
    pub hidden_norm: RmsNorm,
    pub projection: Projection,
    /// Attention, and then an FFN or a mixture.
    pub blocks: [Block; 2],
    pub head: Head,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embedding {
    pub table: WeightId,
    pub scale: f32,
}

/// `x · weightᵀ + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
}

/// RMSNorm of each run of as many columns as `gain` has: the whole row, or each head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RmsNorm {
    pub gain: WeightId,
    pub eps: f32,
}

/// Per-layer embeddings, side by side: `embedding + scale * norm(projection_scale * projection(x))`, where `x` is
/// the start of the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputs {
    pub embedding: Embedding,
    pub projection: Projection,
    pub projection_scale: f32,
    pub norm: RmsNorm,
    pub scale: f32,
}

/// Takes the stream `x` to `(x + scale * post_norm(out(body(pre_norm(x))))) * stream_scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub pre_norm: Option<RmsNorm>,
    pub body: Body,
    pub out: Projection,
    pub post_norm: Option<RmsNorm>,
    pub scale: f32,
    /// A weight of one number.
    pub stream_scale: Option<WeightId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Attention(Attention),
    Delta(GatedDelta),
    /// `activation(gate(x)) * up(x)`.
    Ffn {
        gate: Projection,
        up: Projection,
        activation: Activation,
    },
    /// The block's `out` is the experts' stacked down projections, whose results are weighted and summed.
    Experts(Experts),
    /// `activation(gate(x))`, times the [`LayerInputs`] from `column` on.
    LayerInput {
        gate: Projection,
        activation: Activation,
        column: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub spec: AttentionSpec,
    pub query: Projection,
    pub query_norm: Option<RmsNorm>,
    /// Turns queries and keys, after their norms.
    pub rotary: Option<RotaryId>,
    /// `None` if the block reads what an earlier one appended.
    pub append: Option<KeyValue>,
    /// Gates the result.
    pub gate: Option<(Projection, Activation)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyValue {
    pub key: Projection,
    pub key_norm: Option<RmsNorm>,
    /// `None` if values come from the key's projection.
    pub value: Option<Projection>,
    /// The epsilon of a norm of each value head, which has no gain.
    pub value_norm: Option<f32>,
}

/// A convolution, the delta rule, and a norm of each head that is gated by the SiLU of `gate`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedDelta {
    pub recurrence: RecurrenceId,
    pub shape: Recurrence,
    pub qkv: Projection,
    pub gate: Projection,
    pub a: Projection,
    pub b: Projection,
    pub taps: WeightId,
    pub log_rate: WeightId,
    pub step_bias: WeightId,
    pub norm: RmsNorm,
}

/// An FFN for each expert. A projection has all the experts' rows, one expert after another, as does its bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub router: Router,
    pub gate: Projection,
    pub up: Projection,
    pub activation: Activation,
    pub shared: Option<SharedExpert>,
}

/// Chooses by the logits `scale * projection(pre_norm(x))`, where `x` is the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub pre_norm: Option<RmsNorm>,
    pub projection: Projection,
    pub scale: f32,
    pub routing: Routing,
    /// A number for each expert, which multiplies its weight.
    pub expert_scales: Option<WeightId>,
}

/// An FFN that every token takes, beside its chosen experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    /// Of the residual stream.
    pub pre_norm: Option<RmsNorm>,
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
    pub activation: Activation,
    pub mixing: Mixing,
}

/// How a shared expert's output is added to the routed experts' sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mixing {
    Plain,
    /// Times the sigmoid of a projection of its input, which has one row.
    Gated(Projection),
    /// Each of the two after a norm of its own.
    Normed {
        routed: RmsNorm,
        shared: RmsNorm,
    },
}

/// The logits are `cap * tanh(y / cap)`, of `y = scale * projection(norm(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    pub norm: RmsNorm,
    pub projection: Projection,
    pub scale: f32,
    pub cap: Option<f32>,
}

impl Body {
    /// The projections of the block's input that every token takes, in the order in which fusers lay them side by side.
    pub fn projections(&self) -> Vec<Projection> {
        match *self {
            Self::Attention(Attention { query, append, gate, .. }) => {
                let key = append.map(|append| append.key);
                let value = append.and_then(|append| append.value);
                [Some(query), key, value, gate.map(|gate| gate.0)].into_iter().flatten().collect()
            }
            Self::Delta(GatedDelta { qkv, gate, a, b, .. }) => vec![qkv, gate, a, b],
            Self::Ffn { gate, up, .. } => vec![gate, up],
            Self::Experts(Experts { shared, .. }) => {
                shared.iter().flat_map(|shared| [shared.gate, shared.up]).collect()
            }
            Self::LayerInput { gate, .. } => vec![gate],
        }
    }
}
