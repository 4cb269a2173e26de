//! A row of a run.

use soliton_graph::TokenId;
use soliton_plan::{PageId, StateId};

/// One row of a run.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub token: TokenId,
    pub position: usize,
    pub pages: &'a [PageId],
    pub state: StateId,
    /// The state that it goes on from, if that is not its own.
    pub before: Option<StateId>,
    /// Where it leaves a copy of its state.
    pub snapshot: Option<StateId>,
}
