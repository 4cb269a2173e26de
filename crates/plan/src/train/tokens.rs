//! Training a few tokens' rows of a frozen embedding and head, as LoRA must for tokens that the base never learnt.
//!
//! The parameter is a row for each token, which starts at zero and is added to the frozen one.

use soliton_graph::{Op, TokenId, Value, WeightId};

use super::{Parameter, Plan, Role, Tuning};
use crate::PlanError;

impl Plan {
    /// The tokens whose rows are trained, in the order of those rows.
    pub fn trained_tokens(&self) -> &[TokenId] {
        match &self.target.tuning {
            Tuning::Full => &[],
            Tuning::Lora { tokens, .. } => tokens,
        }
    }

    /// The row that `token` has in [`Self::token_rows`].
    pub fn token_row(&self, token: TokenId) -> Option<usize> {
        self.trained_tokens().binary_search(&token).ok()
    }

    /// What is added to the rows of the embedding's table or of the head, if anything is.
    pub fn token_rows(&self, weight: WeightId) -> Option<&Parameter> {
        let mut leading = self.parameters.iter().take_while(|parameter| matches!(parameter.role, Role::TokenRows(_)));
        leading.find(|parameter| parameter.role == Role::TokenRows(weight))
    }
}

/// These parameters come first in the arenas, since the table's gradient is the last to be complete.
pub(super) fn lay_out(plan: &mut Plan) -> Result<(), PlanError> {
    let (graph, tokens) = (plan.graph.clone(), plan.trained_tokens());
    let Some(last) = tokens.last() else { return Ok(()) };
    if !tokens.is_sorted_by(|a, b| a < b) || last.index() >= graph.vocab() {
        return Err(PlanError::Unsupported("trained tokens must be distinct, in order, and in the vocabulary".into()));
    }
    let rows = tokens.len();
    for value in [Value(0), graph.head()] {
        if let Op::Embedding { table: weight, .. } | Op::Linear { weight, .. } = *graph.op(value)
            && plan.token_rows(weight).is_none()
        {
            let (columns, offset) = (graph.weight(weight).columns, plan.arena_len());
            plan.parameters.push(Parameter { role: Role::TokenRows(weight), rows, columns, offset, decays: true });
        }
    }
    Ok(())
}
