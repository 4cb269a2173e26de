//! What trained tokens' rows add to a frozen embedding and head.

use soliton_graph::WeightId;
use soliton_plan::Error;
use soliton_plan::train::Arena;

use super::vector::{add_scaled, dot};
use super::{COLUMN_SPAN, ROW_SPAN, Run};
use crate::kernels::matmul::Matrix;
use crate::memory::Buffer;
use crate::simd::Simd;

/// # Safety
/// The caller has `logits`.
pub unsafe fn add_logits<S: Simd>(
    run: &Run<'_, S>,
    head: WeightId,
    x: Matrix<'_>,
    logits: Buffer<'_>,
) -> Result<(), Error> {
    let Some(added) = run.store.token_rows(Arena::Weights, head) else { return Ok(()) };
    let (s, tokens) = (run.s, run.plan.trained_tokens());
    run.workers.spans((x.rows, ROW_SPAN), tokens.len() * x.width, &|rows, _| {
        for row in rows {
            for (index, token) in tokens.iter().enumerate() {
                // SAFETY: no step writes weights, and each task has its own rows of the logits.
                let (added, logits) = unsafe { (added.row(index), logits.row_mut(row)) };
                logits[token.index()] += s.enter(
                    #[inline(always)]
                    || dot(s, x.row(row), added),
                );
            }
        }
    })
}

/// Adds to the rows' gradient, from that of the logits of `x`.
pub fn rows_backward<S: Simd>(run: &Run<'_, S>, head: WeightId, x: Matrix<'_>, dy: Matrix<'_>) -> Result<(), Error> {
    let Some(gradient) = run.store.token_rows(Arena::Gradients, head) else { return Ok(()) };
    let tokens = run.plan.trained_tokens();
    run.workers.spans((x.width, COLUMN_SPAN), tokens.len() * x.rows, &|columns, _| {
        for (index, token) in tokens.iter().enumerate() {
            // SAFETY: a step has its parameters' gradients, and each task its own columns.
            let gradient = unsafe { gradient.write(index, columns.clone()) };
            (0..x.rows).for_each(|row| add_scaled(gradient, dy.row(row)[token.index()], &x.row(row)[columns.clone()]));
        }
    })
}

/// Adds the rows' share to the gradient of the head's input.
///
/// # Safety
/// The caller has `dx`.
pub unsafe fn input_backward<S: Simd>(
    run: &Run<'_, S>,
    head: WeightId,
    dy: Matrix<'_>,
    dx: Buffer<'_>,
) -> Result<(), Error> {
    let Some(added) = run.store.token_rows(Arena::Weights, head) else { return Ok(()) };
    let tokens = run.plan.trained_tokens();
    run.workers.spans((dy.rows, ROW_SPAN), tokens.len() * dx.width(), &|rows, _| {
        for row in rows {
            for (index, token) in tokens.iter().enumerate() {
                // SAFETY: no step writes weights, and each task has its own rows.
                unsafe { add_scaled(dx.row_mut(row), dy.row(row)[token.index()], added.row(index)) };
            }
        }
    })
}
