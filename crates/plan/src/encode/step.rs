//! An encoder's steps, and what each touches. Kernels must keep to that, and the verifier trusts it.

use soliton_graph::blocks::{Projection, RmsNorm};
use soliton_graph::encoder::{Axes, Merge, Nonlinearity, Norm, Patching, Pooling, SampleAttention, Table};
use soliton_graph::{Activation, RotaryId, WeightId};

use crate::View;
use crate::whole::Touched;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// Whether it writes a row for each of the samples' results, and not for each token or patch.
    pub pooled: bool,
    pub op: Op,
}

/// The residual's width, and that of every linear step's input, is a multiple of
/// [`COLUMN_GROUP`](crate::COLUMN_GROUP).
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `out` is the residual.
    Embed {
        tables: Vec<Table>,
        out: View,
    },
    Norm(Normalise),
    Linear(Linear),
    /// RMSNorm of each head if there is a `norm`, then RoPE if there is a `rotary`, in place.
    Heads {
        x: View,
        head_dim: usize,
        norm: Option<RmsNorm>,
        rotary: Option<RotaryId>,
    },
    Attend {
        spec: SampleAttention,
        qkv: [View; 3],
        out: View,
    },
    Glu {
        activation: Activation,
        gate: View,
        up: View,
        out: View,
    },
    /// `x` is the residual, with a row for each token.
    Pool {
        pooling: Pooling,
        x: View,
        out: View,
    },
    Patches {
        patching: Patching,
        out: View,
    },
    /// RoPE by each patch's row and column, in place.
    TurnAxes {
        x: View,
        head_dim: usize,
        rotary: RotaryId,
        axes: Axes,
    },
    /// `out` is `x`, or is in another buffer of the same element.
    Clamp {
        x: View,
        bounds: [f32; 2],
        out: View,
    },
    /// Adds an f32 branch to the residual.
    Add {
        x: View,
        residual: View,
    },
    /// `x` is the residual, with a row for each patch.
    Merge {
        merge: Merge,
        x: View,
        out: View,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalise {
    pub residual: View,
    /// Added to the residual first. It is the bias of the product before, which so needs no pass of its own.
    pub pending_bias: Option<WeightId>,
    pub norm: Norm,
    /// Whether the result replaces the residual.
    pub in_place: bool,
    /// Takes the result as activations.
    pub out: Option<View>,
}

/// Several weights applied to one input.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub x: View,
    pub parts: Vec<Part>,
    pub epilogue: Epilogue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub projection: Projection,
    /// A step's parts lie side by side in one buffer.
    pub out: View,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// After the bias, and then any function.
    Store(Option<Nonlinearity>),
    /// Adds to the residual. There is no bias: see [`Normalise::pending_bias`].
    Residual,
}

impl Op {
    pub(super) fn touched(&self) -> Touched {
        let (reads, writes) = match *self {
            Self::Embed { out, .. } | Self::Patches { out, .. } => (vec![], vec![out]),
            Self::Norm(Normalise { residual, out, .. }) => {
                (vec![residual], out.into_iter().chain([residual]).collect())
            }
            Self::Linear(Linear { x, ref parts, epilogue }) => {
                let outs: Vec<_> = parts.iter().map(|part| part.out).collect();
                match epilogue {
                    Epilogue::Store(_) => (vec![x], outs),
                    Epilogue::Residual => ([&[x], &outs[..]].concat(), outs),
                }
            }
            Self::Heads { x, .. } | Self::TurnAxes { x, .. } => (vec![x], vec![x]),
            Self::Attend { qkv, out, .. } => (qkv.into(), vec![out]),
            Self::Glu { gate, up, out, .. } => (vec![gate, up], vec![out]),
            Self::Pool { x, out, .. } | Self::Clamp { x, out, .. } | Self::Merge { x, out, .. } => (vec![x], vec![out]),
            Self::Add { x, residual } => (vec![x, residual], vec![residual]),
        };
        Touched { reads, writes }
    }
}
