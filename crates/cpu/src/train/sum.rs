//! Scaled sums.

use soliton_plan::Error;
use soliton_plan::train::Sum;

use super::{ROW_SPAN, Run};
use crate::memory::Buffer;
use crate::simd::Simd;

fn scale<S: Simd>(run: &Run<'_, S>, sum: &Sum) -> f32 {
    sum.scale.map_or(1.0, |scale| run.store.vector(scale)[0])
}

pub fn forward<S: Simd>(run: &Run<'_, S>, sum: &Sum) -> Result<(), Error> {
    let terms: Vec<_> = sum.terms.iter().map(|term| (run.value(term.x), term.factor * scale(run, sum))).collect();
    write(run, &terms, run.value(sum.out))
}

pub fn backward<S: Simd>(run: &Run<'_, S>, sum: &Sum) -> Result<(), Error> {
    // The first term goes last, since its gradient may replace the output's.
    sum.terms.iter().rev().try_for_each(|term| {
        write(run, &[(run.gradient(sum.out), term.factor * scale(run, sum))], run.gradient(term.x))
    })
}

/// A row passes through a copy, since `out` may be a term.
fn write<S: Simd>(run: &Run<'_, S>, terms: &[(Buffer<'_>, f32)], out: Buffer<'_>) -> Result<(), Error> {
    run.workers.spans((run.rows(), ROW_SPAN), out.width(), &|rows, workspace| {
        let total = workspace.temporary.floats(out.width());
        for row in rows {
            total.fill(0.0);
            for &(x, factor) in terms {
                // SAFETY: each task has its own rows.
                total.iter_mut().zip(unsafe { x.row(row) }).for_each(|(total, x)| *total += factor * x);
            }
            // SAFETY: as above, and the row's terms are no longer read.
            unsafe { out.row_mut(row) }.copy_from_slice(total);
        }
    })
}
