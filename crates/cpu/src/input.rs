//! A row of a run.

use soliton_graph::{Pictures, RopePosition, TokenId};
use soliton_plan::{PageId, StateId};

use crate::kernels::lora::Adapter;

/// One row of a run.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub token: TokenId,
    pub position: usize,
    /// A prompt's row has its sequence's pictures, and a decoded one only their [lag](Pictures::rope_lag).
    pub pictures: Pictures<'a>,
    pub rope_lag: usize,
    pub lora: Option<&'a Adapter>,
    pub pages: &'a [PageId],
    pub state: StateId,
    /// The state that it goes on from, if that is not its own.
    pub before: Option<StateId>,
    /// Where it leaves a copy of its state.
    pub snapshot: Option<StateId>,
}

impl<'a> Input<'a> {
    pub fn new(token: TokenId, position: usize, pages: &'a [PageId], state: StateId) -> Self {
        Self {
            token,
            position,
            pictures: Pictures::default(),
            rope_lag: 0,
            lora: None,
            pages,
            state,
            before: None,
            snapshot: None,
        }
    }

    pub fn rope_position(&self) -> RopePosition {
        self.pictures.rope_position(self.position - self.rope_lag)
    }
}
