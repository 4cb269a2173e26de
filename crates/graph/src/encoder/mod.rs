//! Encoders: graphs that take a whole sample at once, keep no cache, and give one vector for it.

mod reference;

use std::ops::Range;

pub use self::reference::encode;
use crate::blocks::{Projection, RmsNorm};
use crate::{Activation, Heads, RotaryId, TokenId, WeightId};

/// One input. No sample sees another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub tokens: Vec<TokenId>,
    /// For each token, which text of a pair it is in: BERT's token type.
    pub segments: Vec<u8>,
    /// How many of the first tokens are left out of the pooling, as a prompt may be.
    pub unpooled: usize,
}

impl Sample {
    /// One text, all of which is pooled.
    pub fn new(tokens: Vec<TokenId>) -> Self {
        Self { segments: vec![0; tokens.len()], tokens, unpooled: 0 }
    }
}

/// What chooses a token's row of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Token,
    Segment,
    Position,
    /// RoBERTa's: positions start after the padding token's id. That token is at its id, and is not counted.
    PositionAfter(TokenId),
}

impl Key {
    pub fn rows(self, sample: &Sample) -> impl Iterator<Item = usize> {
        let mut counted = 0;
        sample.tokens.iter().enumerate().map(move |(position, &token)| match self {
            Self::Token => token.index(),
            Self::Segment => sample.segments[position].into(),
            Self::Position => position,
            Self::PositionAfter(padding) if token == padding => padding.index(),
            Self::PositionAfter(padding) => {
                counted += 1;
                padding.index() + counted
            }
        })
    }
}

/// An activation with no gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Nonlinearity {
    Gelu,
    /// GELU, in its approximation by `tanh`.
    GeluTanh,
    Tanh,
}

/// How a sample's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Mean,
    Max,
}

impl Pooling {
    /// The rows that count. Their maximum is taken for [`Self::Max`], and otherwise their mean.
    pub fn rows(self, sample: &Sample) -> Range<usize> {
        let (first, end) = (sample.unpooled, sample.tokens.len());
        match self {
            Self::First => first..first + 1,
            Self::Last => end - 1..end,
            Self::Mean | Self::Max => first..end,
        }
    }
}

/// Attention within a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SampleAttention {
    pub heads: Heads,
    /// What the dot product of a query and a key is multiplied by.
    pub scale: f32,
    /// Whether a query sees no later position.
    pub causal: bool,
}

/// What an encoder's graph is made of. The fuser reads this, and never the nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoder {
    /// The residual stream's.
    pub width: usize,
    /// The stream starts as the sum of a row of each, in this order.
    pub tables: Vec<Table>,
    pub blocks: Vec<Block>,
    /// Of the stream after the last block.
    pub norm: Norm,
    pub pooling: Pooling,
    /// What the pooled row then goes through.
    pub head: Vec<Dense>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    pub weight: WeightId,
    pub key: Key,
}

/// LayerNorm if it has a bias, and otherwise RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub gain: WeightId,
    pub bias: Option<WeightId>,
    pub eps: f32,
}

/// With `h = norm(x)`, takes the stream `x` to `x + out(body(h))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub norm: Norm,
    /// Whether the branch is added to `h` instead. BERT's norm after each block is so the next block's norm.
    pub post_norm: bool,
    pub body: Body,
    pub out: Projection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Attention { spec: SampleAttention, query: Turned, key: Turned, value: Projection },
    Ffn(Dense),
    GatedFfn { gate: Projection, up: Projection, activation: Activation },
}

/// Queries or keys: a projection, then any norm of each head, then any RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turned {
    pub projection: Projection,
    pub norm: Option<RmsNorm>,
    pub rotary: Option<RotaryId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dense {
    pub projection: Projection,
    pub function: Option<Nonlinearity>,
}
