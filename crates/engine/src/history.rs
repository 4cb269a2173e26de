//! A sequence's tokens, pictures and adapter, which are all that it takes to compute its bits again.

use std::ops::Range;

use soliton_graph::{Pictures, Placed, TokenId};
use soliton_plan::PAGE_POSITIONS;

use crate::Adapter;
use crate::prefix::Block;

/// Which kernels compute a token's row. The two differ in their last bits, so a token keeps its own for life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    Prefill,
    Decode,
}

/// Tokens, each with its arithmetic.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    tokens: Vec<TokenId>,
    arithmetic: Vec<Arithmetic>,
    pictures: Vec<Placed>,
    pub adapter: Option<Adapter>,
}

impl History {
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    pub fn pictures(&self) -> Pictures<'_> {
        Pictures(&self.pictures)
    }

    fn adapter_id(&self) -> Option<u64> {
        self.adapter.as_ref().map(Adapter::id)
    }

    /// All that the rows of a full page depend on, besides the pages before it.
    pub fn block(&self, index: usize) -> Block {
        let positions = index * PAGE_POSITIONS..(index + 1) * PAGE_POSITIONS;
        let pictures = self.pictures().among(positions.clone()).iter().map(|placed| (placed.start, placed.picture.key));
        Block {
            adapter: self.adapter_id(),
            pictures: pictures.collect(),
            tokens: self.tokens[positions].try_into().expect("the range is a page"),
        }
    }

    /// The full pages before `end`.
    pub fn blocks(&self, end: usize) -> impl Iterator<Item = Block> {
        (0..end / PAGE_POSITIONS).map(|index| self.block(index))
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn arithmetic(&self, position: usize) -> Arithmetic {
        self.arithmetic[position]
    }

    /// How many of the first tokens of `range` have this arithmetic.
    pub fn run_of(&self, arithmetic: Arithmetic, range: Range<usize>) -> usize {
        self.arithmetic[range].iter().take_while(|&&other| other == arithmetic).count()
    }

    pub fn extend(&mut self, tokens: &[TokenId], arithmetic: Arithmetic) {
        self.tokens.extend(tokens);
        self.arithmetic.resize(self.tokens.len(), arithmetic);
    }

    /// Their tokens are here already, and come after those of any other picture.
    pub fn add_pictures(&mut self, pictures: impl IntoIterator<Item = Placed>) {
        self.pictures.extend(pictures);
    }

    pub fn prefill_last(&mut self) {
        self.arithmetic[self.tokens.len() - 1] = Arithmetic::Prefill;
    }

    /// `len` is not inside a picture.
    pub fn truncate(&mut self, len: usize) {
        self.pictures.retain(|placed| placed.start < len);
        self.tokens.truncate(len);
        self.arithmetic.truncate(len);
    }

    /// Whether a run may start at `position` and give the bits of one that started at 0. A stretch of prefill can
    /// be cut only on the grid.
    pub fn can_cut(&self, position: usize, grid: usize) -> bool {
        position.is_multiple_of(grid) || self.arithmetic[position - 1..=position].contains(&Arithmetic::Decode)
    }

    pub fn common_prefix(&self, other: &Self) -> usize {
        if self.adapter_id() != other.adapter_id() {
            return 0;
        }
        let same = |&at: &usize| self.tokens[at] == other.tokens[at] && self.arithmetic[at] == other.arithmetic[at];
        let shared = self.pictures.iter().zip(&other.pictures).take_while(|(ours, theirs)| ours == theirs).count();
        let next_picture = |history: &Self| history.pictures.get(shared).map_or(history.len(), |placed| placed.start);
        (0..next_picture(self).min(next_picture(other))).take_while(same).count()
    }
}
