//! The steps that bring an MTP layer the hidden state of the position before.

use soliton_graph::blocks::RmsNorm;
use soliton_plan::{Carry, Pair};

use super::norm::rms_norm;
use super::run::{Task, Workspace};
use crate::simd::{LANES, Simd};

fn normalise<S: Simd>(s: S, task: &Task<'_>, x: &[f32], norm: RmsNorm, out: &mut [f32]) {
    rms_norm(s, x, task.weights.vector(norm.gain), norm.eps, out);
}

pub(super) fn pair<S: Simd>(s: S, task: &Task<'_>, pair: &Pair, workspace: &mut Workspace) {
    let embedded = task.buffer(pair.embedded);
    let width = embedded.width();
    for row in task.rows.clone() {
        // SAFETY: the task alone writes its half of its rows.
        let out = unsafe { task.buffer(pair.out).write(row, task.part * width..(task.part + 1) * width) };
        let input = &task.inputs[row];
        let follows = if task.plan.target.decode { input.before.is_some() } else { row > 0 };
        if task.part == 0 {
            // SAFETY: it reads its rows.
            normalise(s, task, unsafe { embedded.row(row) }, pair.embedding_norm, out);
        } else if input.position == 0 {
            out.fill(0.0);
        } else if let Some(model) = pair.model.filter(|_| follows) {
            let hidden = &mut bytemuck::cast_slice_mut(workspace.sums.take(width.div_ceil(LANES)))[..width];
            // SAFETY: it reads the row before each of its own.
            normalise(s, task, unsafe { task.buffer(model.residual).row(row - 1) }, model.norm, hidden);
            normalise(s, task, hidden, pair.hidden_norm, out);
        } else {
            // SAFETY: only the first of a sequence's rows reads its state, and the step that writes it comes later.
            let hidden = unsafe { task.cache.states.hidden(pair.model.is_none()).of(input.state) };
            normalise(s, task, &hidden[..width], pair.hidden_norm, out);
        }
    }
}

pub(super) fn carry<S: Simd>(s: S, task: &Task<'_>, Carry { residual, norm }: Carry) {
    let (target, states) = (&task.plan.target, &task.cache.states);
    let states_of = |row: usize| {
        let own = (target.decode || row + 1 == task.inputs.len()).then_some(task.inputs[row].state);
        own.into_iter().chain(task.inputs[row].snapshot).map(move |state| (row, state))
    };
    for (row, state) in task.rows.clone().flat_map(states_of) {
        // SAFETY: the task reads its rows, and no other row that is carried has this state.
        let (x, guesses) = unsafe { (task.buffer(residual).row(row), states.hidden(true).of(state)) };
        normalise(s, task, x, norm, guesses);
        if target.draft.is_none() {
            // SAFETY: as above.
            unsafe { &mut states.hidden(false).of(state)[..x.len()] }.copy_from_slice(&guesses[..x.len()]);
        }
    }
}
