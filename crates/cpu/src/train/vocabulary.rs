//! The two ends of a model: the embedding, and the output layer with its loss.

use std::sync::atomic::{AtomicU32, Ordering};

use soliton_graph::WeightId;
use soliton_plan::Error;
use soliton_plan::train::{Arena, Loss, Operand};

use super::product::Product;
use super::vector::{add, softmax};
use super::{COLUMN_SPAN, ROW_SPAN, Run, cap, tokens};
use crate::memory::Buffer;
use crate::simd::Simd;

pub fn embed<S: Simd>(run: &Run<'_, S>, table: WeightId, out: Operand) -> Result<(), Error> {
    let added = run.store.token_rows(Arena::Weights, table);
    let (table, out) = (run.store.matrix(table), run.value(out));
    run.workers.spans((run.rows(), ROW_SPAN), out.width(), &|rows, _| {
        for row in rows {
            // SAFETY: each task has its own rows.
            let (token, out) = (run.batch.tokens[row], unsafe { out.row_mut(row) });
            table.decode_row(token.index(), out);
            if let Some((added, index)) = added.zip(run.plan.token_row(token)) {
                // SAFETY: no step writes weights.
                add(out, unsafe { added.row(index) });
            }
        }
    })
}

pub fn embed_backward<S: Simd>(run: &Run<'_, S>, table: WeightId, out: Operand) -> Result<(), Error> {
    let (whole, dy) = (run.store.gradient(table), run.gradient(out));
    let gradient = whole.or(run.store.token_rows(Arena::Gradients, table)).expect("some of the table is trained");
    run.workers.spans((dy.width(), COLUMN_SPAN), run.rows(), &|columns, _| {
        for (row, &token) in run.batch.tokens.iter().enumerate() {
            let Some(index) = whole.map_or(run.plan.token_row(token), |_| Some(token.index())) else { continue };
            // SAFETY: each task has its own columns of the table's gradient, and the step only reads its output's.
            unsafe { add(gradient.write(index, columns.clone()), dy.read(row, columns.clone())) };
        }
    })
}

/// Gathers some rows of the input at the start of the shared temporary, and computes their logits. Returns both.
pub fn logits<'a, S: Simd>(run: &Run<'a, S>, loss: &Loss, rows: &[usize]) -> Result<[Buffer<'a>; 2], Error> {
    let (x, vocabulary) = (run.value(loss.x), run.plan.graph.weights()[loss.weight.index()].rows);
    let gathered = run.temporary(rows.len(), x.width());
    let logits = run.scratch.buffer(run.plan.buffer(loss.logits)).rows(0..rows.len()).columns(0..vocabulary);
    // SAFETY: the step only reads its input, and has the temporary and the logits.
    unsafe {
        rows.iter().enumerate().for_each(|(index, &row)| gathered.row_mut(index).copy_from_slice(x.row(row)));
        run.multiply(Product::new(gathered.all(), run.store.matrix(loss.weight), logits).transposed())?;
        tokens::add_logits(run, loss.weight, gathered.all(), logits)?;
        cap::apply(run, loss.cap, logits, rows.len())?;
    }
    Ok([gathered, logits])
}

/// Returns the summed loss. With a `scale`, it is the backward step.
pub fn loss<S: Simd>(run: &Run<'_, S>, loss: &Loss, scale: Option<f32>) -> Result<f64, Error> {
    Ok(row_losses(run, loss, scale)?.into_iter().map(f64::from).sum())
}

/// The same, with the loss of each row that has a label.
pub fn row_losses<S: Simd>(run: &Run<'_, S>, loss: &Loss, scale: Option<f32>) -> Result<Vec<f32>, Error> {
    let (s, labels) = (run.s, &run.batch.labels);
    let (labelled, unlabelled): (Vec<_>, Vec<_>) = (0..run.rows()).partition(|&row| labels[row].is_some());
    // Equal chunks, since each reads all of the weight.
    let each = labelled.len().div_ceil(labelled.len().div_ceil(run.plan.target.loss_rows).max(1)).max(1);
    let mut found = Vec::with_capacity(labelled.len());
    for (rows, weights) in labelled.chunks(each).zip(run.batch.label_weights().chunks(each)) {
        let [gathered, logits] = logits(run, loss, rows)?;
        let losses: Vec<_> = rows.iter().map(|_| AtomicU32::new(0)).collect();
        run.workers.spans((rows.len(), 1), logits.width(), &|span, workspace| {
            let label = labels[rows[span.start]].expect("the row is labelled").index();
            let scale = scale.unwrap_or(1.0) * weights[span.start];
            // SAFETY: each task has its own row.
            let logits = unsafe { logits.row_mut(span.start) };
            let right = logits[label];
            let slopes = cap::slopes(loss.cap, logits, &mut workspace.temporary);
            let all = s.enter(
                #[inline(always)]
                || softmax(s, logits, scale),
            );
            logits[label] -= scale;
            logits.iter_mut().zip(slopes).for_each(|(gradient, slope)| *gradient *= slope);
            losses[span.start].store((all - right).to_bits(), Ordering::Relaxed);
        })?;
        found.extend(losses.into_iter().map(|bits| f32::from_bits(bits.into_inner())));
        if scale.is_none() {
            continue;
        }
        if let Some(gradient) = run.store.gradient(loss.weight) {
            // SAFETY: the logits' gradient is complete, and the step has the weight's.
            unsafe { run.correlate(logits.all(), gathered.all(), 1.0, gradient)? };
        }
        // SAFETY: the logits' gradient is complete.
        unsafe { tokens::rows_backward(run, loss.weight, gathered.all(), logits.all())? };
        let dx = run.gradient(loss.x);
        // SAFETY: the gathered input is no longer read, and the step has its input's gradient.
        unsafe {
            run.multiply(Product::new(logits.all(), run.store.matrix(loss.weight), gathered))?;
            tokens::input_backward(run, loss.weight, logits.all(), gathered)?;
            rows.iter().enumerate().for_each(|(index, &row)| dx.row_mut(row).copy_from_slice(gathered.row(index)));
        }
    }
    if scale.is_some() {
        // SAFETY: the step has its input's gradient.
        unlabelled.into_iter().for_each(|row| unsafe { run.gradient(loss.x).row_mut(row) }.fill(0.0));
    }
    Ok(found)
}
