//! RMSNorm, of a row or of a head, and the step that adds a normalised branch to the residual.

use soliton_plan::AddBranch;

use super::run::Task;
use crate::simd::{LANES, Simd};

/// One over the root mean square. Call it inside [`Simd::enter`].
#[inline(always)]
pub fn inverse_rms<S: Simd>(s: S, x: &[f32], eps: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for x in x.chunks(LANES) {
        let x = s.load_or(x, 0.0);
        squares = s.mul_add(x, x, squares);
    }
    (s.sum(squares) / x.len() as f32 + eps).sqrt().recip()
}

pub fn rms_norm<S: Simd>(s: S, x: &[f32], gain: &[f32], eps: f32, out: &mut [f32]) {
    s.enter(
        #[inline(always)]
        || {
            let scale = inverse_rms(s, x, eps);
            for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
                *out = x * scale * gain;
            }
        },
    );
}

pub(super) fn add_branch<S: Simd>(s: S, task: &Task<'_>, add: &AddBranch) {
    let width = task.plan.run_width(add);
    let run = task.part * width..(task.part + 1) * width;
    let columns = run.start + task.span.start..run.start + task.span.end;
    let stream_scale = add.stream_scale.map_or(1.0, |scale| task.weights.vector(scale)[0]);
    let (branch, residual) = (task.buffer(add.branch), task.buffer(add.residual));
    for row in task.rows.clone() {
        // SAFETY: the task reads its span of the branch, and alone writes that of the residual.
        let (terms, sums) = unsafe { (branch.read(row, columns.clone()), residual.write(row, columns.clone())) };
        if !add.accumulate {
            sums.fill(0.0);
        }
        s.enter(
            #[inline(always)]
            || match add.norm {
                Some(norm) => {
                    // SAFETY: with a norm, it reads the whole run.
                    let scale = add.scale * inverse_rms(s, unsafe { branch.read(row, run.clone()) }, norm.eps);
                    let gains = &task.weights.vector(norm.gain)[task.span.clone()];
                    for ((sum, term), gain) in sums.iter_mut().zip(terms).zip(gains) {
                        *sum = (*sum + term * scale * gain) * stream_scale;
                    }
                }
                None => {
                    for (sum, term) in sums.iter_mut().zip(terms) {
                        *sum = (*sum + term * add.scale) * stream_scale;
                    }
                }
            },
        );
    }
}
