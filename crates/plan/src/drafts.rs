//! A round of guesses: a launch of a draft plan, and a step of the model that checks its picks.

use std::ops::{ControlFlow, Range};

use soliton_graph::{Sampled, TokenId};

use crate::{Backend, Bindings, DecodeRow, Error, Launch};

/// The launch that gives some rows of a step their tokens.
pub struct Drafts<'a, B: Backend + ?Sized> {
    /// Of a plan with a [`Target::draft`](crate::Target::draft).
    pub program: &'a mut B::Program,
    /// Its rows have no stop tokens.
    pub launch: Launch<'a>,
    /// For each of its rows, the rows of the check that take its first picks, in order. Their own tokens do not count.
    /// Their processors act as if the picks up to their own had been pushed.
    pub checks: &'a [Range<usize>],
}

impl<B: Backend + ?Sized> Drafts<'_, B> {
    /// As [`Backend::check_drafts`], in two launches with the host between them.
    pub(crate) fn check_in_turn(
        self,
        backend: &mut B,
        bindings: Bindings<'_, B>,
        rows: &[DecodeRow<'_>],
    ) -> Result<Vec<(TokenId, Sampled)>, Error> {
        let Self { program, launch, checks } = self;
        let drafting =
            Bindings { program, weights: bindings.weights, cache: bindings.cache, mailbox: None, trace: None };
        let picks = picks_of(backend, drafting, &launch)?;
        let mut tokens: Vec<_> = rows.iter().map(|row| row.token).collect();
        let mut processors: Vec<_> = rows.iter().map(|row| row.processors.cloned()).collect();
        for (drafter, checking) in checks.iter().enumerate() {
            for (row, step) in checking.clone().zip(&picks) {
                tokens[row] = step[drafter].token;
                processors[row..checking.end].iter_mut().flatten().for_each(|later| later.push(tokens[row]));
            }
        }
        let filled = |row: usize| DecodeRow { token: tokens[row], processors: processors[row].as_ref(), ..rows[row] };
        let rows: Vec<_> = (0..rows.len()).map(filled).collect();
        let results = picks_of(backend, bindings, &Launch { rows: &rows, steps: 1 })?.concat();
        Ok(tokens.iter().copied().zip(results).collect())
    }
}

/// As `[step][row]`.
fn picks_of<B: Backend + ?Sized>(
    backend: &mut B,
    bindings: Bindings<'_, B>,
    launch: &Launch<'_>,
) -> Result<Vec<Vec<Sampled>>, Error> {
    let mut picks = Vec::new();
    backend.decode(bindings, launch, &mut |step| {
        picks.push(step.to_vec());
        ControlFlow::Continue(())
    })?;
    Ok(picks)
}
