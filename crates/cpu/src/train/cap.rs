//! The soft cap of the logits.

use soliton_plan::Error;

use super::Run;
use crate::memory::{Buffer, Lines};
use crate::simd::math::soft_cap;
use crate::simd::{LANES, Simd};

/// # Safety
/// The caller has these rows of `logits`.
pub unsafe fn apply<S: Simd>(run: &Run<'_, S>, cap: Option<f32>, logits: Buffer<'_>, rows: usize) -> Result<(), Error> {
    let (s, Some(cap)) = (run.s, cap) else { return Ok(()) };
    run.workers.spans((rows, 1), logits.width(), &|span, _| {
        // SAFETY: each task has its own row.
        let row = unsafe { logits.row_mut(span.start) };
        s.enter(
            #[inline(always)]
            || {
                for logits in row.chunks_mut(LANES) {
                    s.store(soft_cap(s, s.load_or(logits, 0.0), cap), logits);
                }
            },
        );
    })
}

/// The cap's slope at each of a row's capped logits. With no cap there are none.
pub fn slopes<'a>(cap: Option<f32>, logits: &[f32], room: &'a mut Lines) -> &'a [f32] {
    let Some(inverse) = cap.map(f32::recip) else { return &[] };
    let slopes = room.floats(logits.len());
    slopes.iter_mut().zip(logits).for_each(|(slope, logit)| *slope = 1.0 - (logit * inverse).powi(2));
    slopes
}
