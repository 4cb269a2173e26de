//! The short causal convolution. Prefill and decode share it, one row at a time.

use soliton_graph::{MAX_TAPS, Recurrence, RecurrenceId, WeightId};
use soliton_plan::BufferId;

use super::formats::Block;
use super::run::{Task, Workspace};
use crate::simd::math::silu;
use crate::simd::{LANES, Line, Simd};
use crate::state::HISTORY;

pub(super) fn run<S: Simd>(
    s: S,
    task: &Task<'_>,
    (recurrence, shape): (RecurrenceId, Recurrence),
    taps: WeightId,
    buffers: [BufferId; 2],
    workspace: &mut Workspace,
) {
    let ([input, out], span) = (buffers.map(|id| task.buffer(id)), &task.span);
    let filters = workspace.panel.take(span.len().div_ceil(LANES) * MAX_TAPS).as_chunks_mut().0;
    gather(&task.weights.vector(taps)[span.start * shape.taps..span.end * shape.taps], shape.taps, filters);
    let history = task.cache.states.history(recurrence, span);
    for row in task.rows.clone() {
        // SAFETY: the task reads its channels, and alone has their outputs and this sequence's history of them.
        let (x, out, lines) =
            unsafe { (input.read(row, span.clone()), out.write(row, span.clone()), history.open(&task.inputs[row])) };
        convolve(s, x, filters, lines.as_chunks_mut().0, out);
        if let Some(snapshot) = task.inputs[row].snapshot {
            // SAFETY: no other task has these channels, in any state.
            unsafe { history.of(snapshot) }.copy_from_slice(bytemuck::cast_slice(lines));
        }
    }
}

/// Turns `[channel][tap]` into a line for each tap. A short filter starts with zeros.
pub fn gather(weights: &[f32], taps: usize, filters: &mut [[Line; MAX_TAPS]]) {
    for (filter, channels) in filters.iter_mut().zip(weights.chunks(LANES * taps)) {
        bytemuck::fill_zeroes(filter);
        for (lane, channel) in (0..LANES).zip(channels.chunks_exact(taps)) {
            filter[MAX_TAPS - taps..].iter_mut().zip(channel).for_each(|(line, &tap)| line.0[lane] = tap);
        }
    }
}

fn convolve<S: Simd>(s: S, x: &[f32], filters: &[[Line; MAX_TAPS]], history: &mut [[Line; HISTORY]], out: &mut [f32]) {
    s.enter(
        #[inline(always)]
        || {
            for ((x, out), (filter, history)) in
                x.chunks(LANES).zip(out.chunks_mut(LANES)).zip(filters.iter().zip(history))
            {
                let mut newer = s.load_or(x, 0.0);
                let mut sum = s.mul(filter[HISTORY].load(s), newer);
                for (tap, kept) in filter.iter().zip(history).rev() {
                    let older = kept.load(s);
                    sum = s.mul_add(tap.load(s), older, sum);
                    (kept.0, newer) = (s.to_array(newer), older);
                }
                s.store(silu(s, sum), out);
            }
        },
    );
}
