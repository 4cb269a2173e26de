//! Plans for training: the forward and backward steps of a graph, and the layout of what is trained.

mod access;
mod allocate;
mod backward;
mod batch;
mod display;
mod experts;
mod forward;
mod fuser;
mod learner;
mod ranks;
mod step;
mod tokens;
mod verify;

use std::ops::{Deref, Range};
use std::sync::Arc;

use soliton_graph::{Graph, TokenId, WeightId, id_type};

pub use experts::{Grouping, balance_slopes};
pub use fuser::MAX_HEAD_DIM;
pub use learner::{AdamW, Arena, Batch, Learner, Trainer};
pub use ranks::{Bucket, Ranks};
pub use step::{
    Adapter, Branch, Choices, Delta, Linear, Loss, Norm, Normalise, Op, Operand, Part, Pass, Route, Step, Sum, Term,
};

pub use crate::View;

use crate::{Buffer, BufferId, COLUMN_GROUP, Element, PlanError};

id_type!(
    /// A parameter's place in its plan.
    ParameterId
);

/// What is trained.
#[derive(Clone, Debug, PartialEq)]
pub enum Tuning {
    Full,
    /// An adapter on each of `targets`, whose term is scaled by `alpha / rank`. All the model's own weights are frozen.
    Lora {
        rank: usize,
        alpha: f32,
        targets: Vec<WeightId>,
        /// In order. Their rows of the embedding's table and of the head are trained too: see [`Plan::token_rows`].
        tokens: Vec<TokenId>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub tuning: Tuning,
    /// The most rows in a [`Batch`]. Buffers have this many rounded up to [`Target::ROW_GROUP`].
    pub rows: usize,
    /// The most rows in one sample.
    pub sample_rows: usize,
    /// The rows of logits that exist at once: a multiple of [`Target::ROW_GROUP`].
    pub loss_rows: usize,
    pub activations: Element,
    /// Keeps only a layer's input, and runs its forward steps again before its backward ones. It changes no bit.
    pub recompute: bool,
}

impl Target {
    pub const ROW_GROUP: usize = 128;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Weight(WeightId),
    /// The two factors of the adapter on a weight. See [`Adapter`].
    LoraA(WeightId),
    LoraB(WeightId),
    /// What is added to the rows that [`Plan::trained_tokens`] have in a frozen weight.
    TokenRows(WeightId),
}

/// A matrix or a vector in the arenas. Its padding is zero in all of them, and stays so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub role: Role,
    /// 1 for a vector.
    pub rows: usize,
    pub columns: usize,
    /// Its first element: a multiple of [`COLUMN_GROUP`].
    pub offset: usize,
    /// Matrices decay, and vectors do not.
    pub decays: bool,
}

impl Parameter {
    /// Elements from one row to the next.
    pub fn pitch(&self) -> usize {
        self.columns.next_multiple_of(COLUMN_GROUP)
    }

    /// Its elements with their padding, which for a matrix includes rows up to a multiple of [`COLUMN_GROUP`].
    pub fn range(&self) -> Range<usize> {
        let rows = if self.decays { self.rows.next_multiple_of(COLUMN_GROUP) } else { self.rows };
        self.offset..self.offset + rows * self.pitch()
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub graph: Arc<Graph>,
    pub target: Target,
    /// Indexed by [`ParameterId`], in the order of their first use, with no gaps between their ranges.
    pub parameters: Vec<Parameter>,
    /// Indexed by [`WeightId`].
    trained: Vec<Option<ParameterId>>,
    /// Forward steps, then backward ones.
    pub learn: Vec<Step>,
    /// Forward steps alone, of which the last is the loss.
    pub evaluate: Vec<Step>,
    /// Those of both lists, which share one scratch. Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    pub scratch_bytes: usize,
}

impl Plan {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.index()]
    }

    /// The rows that a view has for each of a batch's: 1, or between a dispatch and a combine one for each choice.
    pub fn copies(&self, view: View) -> usize {
        self.buffer(view.buffer).rows / self.target.rows.next_multiple_of(Target::ROW_GROUP)
    }

    /// Where a weight lies in the arenas, unless it is frozen.
    pub fn parameter(&self, weight: WeightId) -> Option<&Parameter> {
        self.trained[weight.index()].map(|id| &self.parameters[id.index()])
    }

    /// The embedding's.
    pub fn table(&self) -> WeightId {
        let Some(Step { op: Op::Embed { table, .. }, .. }) = self.evaluate.first() else {
            unreachable!("the first step embeds the tokens")
        };
        *table
    }

    pub fn loss(&self) -> &Loss {
        let Some(Step { op: Op::Loss(loss), .. }) = self.evaluate.last() else {
            unreachable!("the last step is the loss")
        };
        loss
    }

    /// The elements of each arena.
    pub fn arena_len(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.range().end)
    }
}

/// A training plan that passed the verifier. Back ends run nothing else.
#[derive(Clone, Debug)]
pub struct Verified(Arc<Plan>);

impl Deref for Verified {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.0
    }
}

/// Differentiates `graph`, and verifies the result.
pub fn compile(graph: &Arc<Graph>, target: Target) -> Result<Verified, PlanError> {
    assert!(target.rows > 0 && target.loss_rows > 0 && target.loss_rows.is_multiple_of(Target::ROW_GROUP));
    if matches!(&target.tuning, Tuning::Lora { rank, targets, .. } if *rank == 0 || targets.is_empty()) {
        return Err(PlanError::Unsupported("LoRA needs a rank of at least 1, and a projection to adapt".into()));
    }
    let mut plan = Plan {
        graph: Arc::clone(graph),
        target,
        parameters: Vec::new(),
        trained: vec![None; graph.weights().len()],
        learn: Vec::new(),
        evaluate: Vec::new(),
        buffers: Vec::new(),
        scratch_bytes: 0,
    };
    tokens::lay_out(&mut plan)?;
    let outline = forward::fuse(&mut plan)?;
    backward::differentiate(&mut plan, &outline);
    allocate::place_buffers(&mut plan);
    plan.verify()?;
    Ok(Verified(Arc::new(plan)))
}
