//! Encoders: graphs that take a whole sample at once, keep no cache, and give one vector for it, or for each square
//! of a picture's patches.

mod reference;
mod tower;

use std::ops::Range;

pub use self::reference::encode;
pub use self::tower::{Axes, Clips, Merge, Merging, PatchGrid, Patching, Pixels, Shown, Tile, Tower};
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
    /// A tower's sample has these, and no tokens.
    pub pixels: Option<Pixels>,
}

impl Sample {
    /// One text, all of which is pooled.
    pub fn new(tokens: Vec<TokenId>) -> Self {
        Self { segments: vec![0; tokens.len()], tokens, ..Self::default() }
    }

    pub fn picture(pixels: Pixels) -> Self {
        Self { pixels: Some(pixels), ..Self::default() }
    }

    /// Its tokens, or its patches.
    pub fn rows(&self) -> usize {
        self.pixels.as_ref().map_or(self.tokens.len(), |pixels| pixels.grid.patches())
    }

    /// The rows of its result.
    pub fn results(&self) -> usize {
        self.pixels.as_ref().map_or(1, |pixels| pixels.grid.squares())
    }

    fn grid(&self) -> PatchGrid {
        self.pixels.as_ref().expect("a tower's sample has pixels").grid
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
    /// A patch's.
    Row,
    Column,
    /// One of the four terms of a bilinear interpolation, in a table of `side` by `side` positions.
    Corner {
        side: usize,
        corner: usize,
    },
}

impl Key {
    pub fn rows(self, sample: &Sample) -> impl Iterator<Item = usize> {
        let mut counted = 0;
        (0..sample.rows()).map(move |position| match self {
            Self::Token => sample.tokens[position].index(),
            Self::Segment => sample.segments[position].into(),
            Self::Position => position,
            Self::PositionAfter(padding) if sample.tokens[position] == padding => padding.index(),
            Self::PositionAfter(padding) => {
                counted += 1;
                padding.index() + counted
            }
            Self::Row => sample.grid().place(position)[0],
            Self::Column => sample.grid().place(position)[1],
            Self::Corner { side, corner } => sample.grid().corner(position, side, corner).0,
        })
    }

    /// What each of [`Self::rows`] is multiplied by.
    pub fn shares(self, sample: &Sample) -> impl Iterator<Item = f32> {
        (0..sample.rows()).map(move |patch| match self {
            Self::Corner { side, corner } => sample.grid().corner(patch, side, corner).1,
            _ => 1.0,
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
    /// A tower's stream also has this projection of each patch.
    pub patches: Option<(Patching, Projection)>,
    pub blocks: Vec<Block>,
    /// Of the stream after the last block.
    pub norm: Option<Norm>,
    pub reduction: Reduction,
    /// What a reduced row then goes through: any norm, and the head.
    pub reduced_norm: Option<Norm>,
    pub head: Vec<Dense>,
    /// By the weight of each projection that has them.
    pub clips: Vec<(WeightId, Clips)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    Pool(Pooling),
    Merge(Merge),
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

/// With `h = norm(x)`, takes the stream `x` to `x + branch_norm(out(body(h)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub norm: Norm,
    /// Whether the branch is added to `h` instead. BERT's norm after each block is so the next block's norm.
    pub post_norm: bool,
    pub body: Body,
    pub out: Projection,
    pub branch_norm: Option<Norm>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Attention { spec: SampleAttention, qkv: [Turned; 3] },
    Ffn(Dense),
    GatedFfn { gate: Projection, up: Projection, activation: Activation },
}

/// Queries, keys or values: a projection, then any norm of each head, then any RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turned {
    pub projection: Projection,
    pub norm: Option<RmsNorm>,
    pub rotary: Option<RotaryId>,
    /// RoPE by a patch's row and column.
    pub axial: Option<(RotaryId, Axes)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dense {
    pub projection: Projection,
    pub function: Option<Nonlinearity>,
}
