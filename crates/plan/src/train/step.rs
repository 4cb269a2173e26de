//! The steps of training. Each is launched whole, forwards or backwards.
//!
//! A step works on the live rows of a [`Batch`](super::Batch). A backward step reads the values of its op's inputs and
//! the gradient of its output, and nothing else unless its op says so. It *overwrites* the gradients of its inputs,
//! and *adds* to those of its parameters.

use soliton_graph::blocks::RmsNorm;
use soliton_graph::{Activation, AttentionSpec, Recurrence, RotaryId, Routing, WeightId};

use super::ParameterId;
use crate::{BufferId, View};

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The phase's name in profiles, such as `qkv`.
    pub name: &'static str,
    pub pass: Pass,
    pub op: Op,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Forward,
    Backward,
}

/// A value of the graph, and in a backward step its gradient. Both are the target's activations unless the op
/// says f32. A value that the step does not read may no longer exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub value: View,
    pub gradient: Option<View>,
}

/// A weight that an op names is trained if [`Plan::parameter`](super::Plan::parameter) finds it, and is frozen if not.
/// Nothing is computed for a frozen weight's gradient.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `out` is f32. There is a backward step only if the table is trained, or some of its
    /// [rows](super::Plan::token_rows).
    Embed {
        table: WeightId,
        out: Operand,
    },
    Norm(Norm),
    Normalise(Normalise),
    Sum(Sum),
    Linear(Linear),
    /// RMSNorm of each head if there is a `norm`, then RoPE if there is a `rotary`. With no norm, `out` may be `x`
    /// itself, value and gradient alike, and the backward step reads no value.
    Heads {
        x: Operand,
        head_dim: usize,
        norm: Option<RmsNorm>,
        rotary: Option<RotaryId>,
        out: Operand,
    },
    /// Causal attention within each sample. `stats` is f32 with a column for each query head, whose meaning and
    /// order are the back end's. The backward step also reads it, and the value of `out`.
    Attend {
        spec: AttentionSpec,
        q: Operand,
        k: Operand,
        v: Operand,
        out: Operand,
        stats: BufferId,
    },
    Glu {
        activation: Activation,
        gate: Operand,
        up: Operand,
        out: Operand,
    },
    /// `x` times the sigmoid of `gate`, which is one number.
    GateRow {
        x: Operand,
        gate: Operand,
        out: Operand,
    },
    /// Each sample starts with no history.
    Conv {
        shape: Recurrence,
        taps: WeightId,
        x: Operand,
        out: Operand,
    },
    Delta(Delta),
    Route(Route),
    /// Copies each row of `x` once for each of its choices, in the order of a [`Grouping`](super::Grouping).
    Dispatch {
        choices: Choices,
        x: Operand,
        out: Operand,
    },
    /// The reverse: adds up each row's copies, times the f32 `weights`, in the order of its choices.
    Combine {
        choices: Choices,
        x: Operand,
        weights: Operand,
        out: Operand,
    },
    /// Only a backward step. From every layer's choices, it writes each row's f32 [`balance_slopes`](super::balance_slopes).
    Balance {
        layers: Vec<Choices>,
        slopes: BufferId,
    },
    Loss(Loss),
}

/// An add to the residual, and the RMSNorm that follows it.
///
/// The residual has one f32 gradient for the whole plan, which is `residual.gradient`. The backward step reads the value
/// that was normalised (`sum`, or with no branch `residual`) and no other. It adds the norm's share to that gradient, and
/// copies the total to the branch's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// f32.
    pub residual: Operand,
    pub branch: Option<Branch>,
    pub gain: WeightId,
    pub eps: f32,
    pub out: Operand,
    /// Whether this is the model's final norm, whose backward step starts the residual's gradient from zero.
    pub last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Branch {
    pub x: Operand,
    /// The f32 `residual + x`, in a buffer of its own.
    pub sum: View,
}

/// RMSNorm of each `run` columns, of any width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalise {
    pub x: Operand,
    pub run: usize,
    pub gain: Option<WeightId>,
    pub eps: f32,
    pub out: Operand,
}

/// One term or two, added, times any `scale`. Each operand may be f32. `out` may be the first term, in its value or its
/// gradient. The backward step reads no value.
#[derive(Clone, Debug, PartialEq)]
pub struct Sum {
    pub terms: Vec<Term>,
    /// A weight of one number. As in transformers, where it is a buffer, it is given no gradient.
    pub scale: Option<WeightId>,
    pub out: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub x: Operand,
    pub factor: f32,
}

/// Chooses each row's experts by `scale * logits`. The backward step also reads the choices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub logits: Operand,
    pub scale: f32,
    pub expert_scales: Option<WeightId>,
    pub choices: Choices,
    /// f32, with a column for each choice.
    pub weights: Operand,
    /// What [`Op::Balance`] wrote, in a backward step of a model with a router's loss.
    pub slopes: Option<BufferId>,
}

/// What a [`Route`] chose: four bytes for each choice of each row, whose meaning is the back end's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choices {
    pub routing: Routing,
    pub buffer: BufferId,
}

/// Several weights applied to one input. Either all the matrices are trained or none is. Trained ones are adjacent in the
/// arenas, in this order, so that together they are one matrix with a row for each column of `out`. So are the `a`s of
/// the adapters, with a row for each column of `low`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    /// The backward step reads its value only if a matrix or an adapter is trained. It has no gradient if the backward pass
    /// ends with this step. Every other operand of a backward step has one.
    pub x: Operand,
    pub parts: Vec<Part>,
    /// `x · aᵀ` for every adapter, side by side, if there is one. The forward step writes the value. The backward step
    /// reads that, and writes the gradient on its way to those of `x` and the `a`s.
    pub low: Option<Operand>,
    /// It starts at column 0 of its buffer.
    pub out: Operand,
    /// With these, the rows are a dispatch's, and each takes its expert's share of every weight, bias and factor. The
    /// parts are then not one matrix.
    pub choices: Option<Choices>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub adapter: Option<Adapter>,
    /// The weight's rows, or one expert's, which are the part's output columns.
    pub width: usize,
    /// Where those columns start in `out`.
    pub column: usize,
}

/// The LoRA term `scale * (x · aᵀ) · bᵀ`, where `a` is `rank` by the input's width, and `b` the part's width by `rank`.
/// The experts' `a`s lie side by side, and their `b`s one below another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adapter {
    pub a: ParameterId,
    pub b: ParameterId,
    pub rank: usize,
    pub scale: f32,
    /// Where its columns start in `low`.
    pub column: usize,
}

/// The delta rule, from a zero state in each sample. What its backward step keeps of the states is the back end's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delta {
    pub shape: Recurrence,
    pub qkv: Operand,
    pub a: Operand,
    pub b: Operand,
    pub log_rate: WeightId,
    pub step_bias: WeightId,
    pub out: Operand,
}

/// The output layer and the cross-entropy, a few rows at a time, so that the full logits never exist. A forward step
/// only sums the loss. A backward step does that too, so a plan that learns has no forward one. Rows with no label need
/// no logits, and their gradient is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loss {
    pub x: Operand,
    /// It has no bias and no adapter, but may have [trained rows](super::Plan::token_rows). It may be the embedding's table.
    pub weight: WeightId,
    /// The logits `y` become `cap * tanh(y / cap)`.
    pub cap: Option<f32>,
    /// Room for [`Target::loss_rows`](super::Target::loss_rows) rows of logits, as activations.
    pub logits: BufferId,
}
