//! The add to the residual, and the RMSNorm after it; and the RMSNorm of any other value.
//!
//! A gain's gradient is summed within each span of rows, and then over the spans in order.

use soliton_plan::Error;
use soliton_plan::train::{Norm, Normalise};

use super::vector::{add, dot};
use super::{ROW_SPAN, Run};
use crate::kernels::norm::rms_norm;
use crate::simd::Simd;

pub fn forward<S: Simd>(run: &Run<'_, S>, norm: &Norm) -> Result<(), Error> {
    let (residual, out, gain) = (run.value(norm.residual), run.value(norm.out), run.store.vector(norm.gain));
    let branch = norm.branch.map(|branch| (run.value(branch.x), run.view(branch.sum)));
    run.workers.spans((run.rows(), ROW_SPAN), gain.len(), &|rows, _| {
        for row in rows {
            // SAFETY: each task has its own rows, and the buffers are distinct.
            let (mut x, out) = unsafe { (residual.row(row), out.row_mut(row)) };
            if let Some((branch, sum)) = branch {
                // SAFETY: as above.
                let (branch, sum) = unsafe { (branch.row(row), sum.row_mut(row)) };
                sum.iter_mut().zip(x).zip(branch).for_each(|((sum, x), branch)| *sum = x + branch);
                x = sum;
            }
            rms_norm(run.s, x, gain, norm.eps, out);
        }
    })
}

pub fn backward<S: Simd>(run: &Run<'_, S>, norm: &Norm) -> Result<(), Error> {
    let x = run.view(norm.branch.map_or(norm.residual.value, |branch| branch.sum));
    let (total, dy, gain) = (run.gradient(norm.residual), run.gradient(norm.out), run.store.vector(norm.gain));
    let branch = norm.branch.and_then(|branch| run.wanted(branch.x));
    let partial = run.temporary(run.rows().div_ceil(ROW_SPAN), gain.len());
    run.workers.spans((run.rows(), ROW_SPAN), gain.len(), &|rows, workspace| {
        // SAFETY: each task has its own row of partial sums.
        let (dgain, dx) = (unsafe { partial.row_mut(rows.start / ROW_SPAN) }, workspace.temporary.floats(gain.len()));
        dgain.fill(0.0);
        for row in rows {
            // SAFETY: each task has its own rows, and the buffers are distinct.
            let (x, dy, total) = unsafe { (x.row(row), dy.row(row), total.row_mut(row)) };
            dx.copy_from_slice(dy);
            through_norm(run.s, x, (gain, norm.eps), dx, dgain);
            if norm.last {
                total.copy_from_slice(dx)
            } else {
                add(total, dx)
            }
            if let Some(branch) = branch {
                // SAFETY: as above.
                unsafe { branch.row_mut(row) }.copy_from_slice(total);
            }
        }
    })?;
    // SAFETY: the partial sums are complete.
    run.add_rows(unsafe { partial.all() }, norm.gain)
}

fn gain<S: Simd>(run: &Run<'_, S>, norm: &Normalise) -> Vec<f32> {
    norm.gain.map_or_else(|| vec![1.0; norm.run], |gain| run.store.vector(gain).into())
}

pub fn normalise<S: Simd>(run: &Run<'_, S>, norm: &Normalise) -> Result<(), Error> {
    let (x, out, gain) = (run.value(norm.x), run.value(norm.out), gain(run, norm));
    run.workers.spans((run.rows(), ROW_SPAN), x.width(), &|rows, _| {
        for row in rows {
            // SAFETY: each task has its own rows, and the buffers are distinct.
            let (x, out) = unsafe { (x.row(row), out.row_mut(row)) };
            for (x, out) in x.chunks(norm.run).zip(out.chunks_mut(norm.run)) {
                rms_norm(run.s, x, &gain, norm.eps, out);
            }
        }
    })
}

pub fn normalise_backward<S: Simd>(run: &Run<'_, S>, norm: &Normalise) -> Result<(), Error> {
    let (x, dx, dy, gain) = (run.value(norm.x), run.gradient(norm.x), run.gradient(norm.out), gain(run, norm));
    let partial = run.temporary(run.rows().div_ceil(ROW_SPAN), norm.run);
    run.workers.spans((run.rows(), ROW_SPAN), x.width(), &|rows, _| {
        // SAFETY: each task has its own row of partial sums.
        let dgain = unsafe { partial.row_mut(rows.start / ROW_SPAN) };
        dgain.fill(0.0);
        for row in rows {
            // SAFETY: each task has its own rows, and the buffers are distinct.
            let (x, dy, dx) = unsafe { (x.row(row), dy.row(row), dx.row_mut(row)) };
            dx.copy_from_slice(dy);
            for (x, dx) in x.chunks(norm.run).zip(dx.chunks_mut(norm.run)) {
                through_norm(run.s, x, (&gain, norm.eps), dx, dgain);
            }
        }
    })?;
    // SAFETY: the partial sums are complete.
    norm.gain.map_or(Ok(()), |gain| run.add_rows(unsafe { partial.all() }, gain))
}

/// Turns the gradient of a norm's output into that of its input `x`, and adds to the gain's.
pub fn through_norm<S: Simd>(s: S, x: &[f32], (gain, eps): (&[f32], f32), gradient: &mut [f32], dgain: &mut [f32]) {
    s.enter(
        #[inline(always)]
        || {
            let scale = (dot(s, x, x) / x.len() as f32 + eps).sqrt().recip();
            for ((gradient, dgain), (x, gain)) in gradient.iter_mut().zip(dgain).zip(x.iter().zip(gain)) {
                *dgain += *gradient * (x * scale);
                *gradient *= gain;
            }
            let along = dot(s, gradient, x) * scale * scale / x.len() as f32;
            for (gradient, x) in gradient.iter_mut().zip(x) {
                *gradient = (*gradient - x * along) * scale;
            }
        },
    );
}
