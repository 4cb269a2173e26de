//! Each row's own adapter: `a · x` in a step of its own, and `b` times that in the linear step.

use std::collections::HashMap;
use std::ops::Range;

use soliton_graph::{Format, Lora, LowRank, Tensor, WeightId};
use soliton_plan::{BufferId, Error, SHRUNK_WORDS, Shrink};

use super::formats::F32;
use super::matmul::{Panel, Sums, multiply};
use super::product::Product;
use super::run::{Task, Workspace};
use super::streamed;
use crate::simd::{LANES, Line, Simd};

pub struct Adapter(HashMap<WeightId, Factors>);

struct Factors {
    a: Tensor,
    /// For each strip of outputs, a line for each rank.
    b: Vec<Line>,
}

impl Adapter {
    pub fn bytes(lora: &Lora) -> usize {
        let numbers = |factors: &LowRank| factors.rank * (factors.columns() + factors.rows().next_multiple_of(LANES));
        lora.0.values().map(numbers).sum::<usize>() * size_of::<f32>()
    }

    pub fn new(lora: &Lora) -> Result<Self, Error> {
        let mut all = HashMap::new();
        for (&weight, factors @ &LowRank { rank, .. }) in &lora.0 {
            let a = Tensor::from_rows(Format::F32, rank, factors.columns(), |row, values, bytes| {
                Format::F32.encode(&factors.a[row * values.len()..][..values.len()], bytes);
                Ok(())
            })?;
            let mut b = vec![Line([0.0; LANES]); factors.rows().div_ceil(LANES) * rank];
            for (index, &value) in factors.b.iter().enumerate() {
                let row = index / rank;
                b[row / LANES * rank + index % rank].0[row % LANES] = value;
            }
            all.insert(weight, Factors { a, b });
        }
        Ok(Self(all))
    }
}

/// The task's rows that have factors for `weight`, in runs that have the same.
fn runs<'a>(task: &'a Task<'_>, weight: WeightId) -> impl Iterator<Item = (Range<usize>, &'a Factors)> {
    let mut end = task.rows.start;
    let runs = task.inputs[task.rows.clone()]
        .chunk_by(|a, b| a.lora.map(std::ptr::from_ref) == b.lora.map(std::ptr::from_ref));
    runs.filter_map(move |run| {
        end += run.len();
        Some((end - run.len()..end, run[0].lora?.0.get(&weight)?))
    })
}

pub(super) fn shrink<S: Simd>(s: S, task: &Task<'_>, shrink: &Shrink, workspace: &mut Workspace) {
    for (rows, Factors { a, .. }) in runs(task, shrink.weights[task.part]) {
        // SAFETY: the task reads all of its rows of the input.
        let input = unsafe { task.buffer(shrink.input).matrix(rows.clone()) };
        let pitch = a.rows.div_ceil(LANES);
        let sums = workspace.sums.take(rows.len() * pitch);
        streamed::product::<S, F32>(s, Product { input, weight: a, outputs: 0..a.rows, sums });
        let first = task.part * SHRUNK_WORDS;
        for (row, sums) in rows.zip(sums.chunks(pitch)) {
            // SAFETY: it alone writes its part of its rows.
            let out = unsafe { task.buffer(shrink.out).write(row, first..first + a.rows) };
            out.copy_from_slice(&bytemuck::cast_slice(sums)[..a.rows]);
        }
    }
}

/// Adds the terms of the `part`th weight's `outputs` to `sums`, which has whole lines for each of the task's rows.
pub(super) fn expand<S: Simd>(
    s: S,
    task: &Task<'_>,
    shrunk: BufferId,
    (part, weight): (usize, WeightId),
    outputs: &Range<usize>,
    sums: &mut [Line],
) {
    assert!(outputs.start.is_multiple_of(LANES), "tiles start on whole strips");
    let pitch = outputs.len().div_ceil(LANES);
    for (rows, Factors { a, b }) in runs(task, weight) {
        let (rank, sums) = (a.rows, &mut sums[(rows.start - task.rows.start) * pitch..]);
        // SAFETY: the task reads all of its rows.
        let input =
            unsafe { task.buffer(shrunk).matrix(rows) }.columns(part * SHRUNK_WORDS..part * SHRUNK_WORDS + rank);
        for (strip, blocks) in b.chunks(rank).skip(outputs.start / LANES).take(pitch).enumerate() {
            multiply(s, input, Panel { blocks, strips: 1 }, Sums { lines: &mut sums[strip..], pitch, resume: true });
        }
    }
}
