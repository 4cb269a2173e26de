//! Attention within each sample. A task is a block of one head's queries.

use soliton_graph::encoder::SampleAttention;
use soliton_plan::{Error, View};

use super::Run;
use crate::memory::Buffer;
use crate::simd::{LANES, Simd};
use crate::train::product::Product;
use crate::train::vector::softmax;
use crate::train::workers::Workspace;
use crate::train::{BLOCK, pitch};

impl<S: Simd> Run<'_, S> {
    pub(super) fn attend(&self, spec: SampleAttention, qkv: [View; 3], out: View) -> Result<(), Error> {
        let (s, SampleAttention { heads, scale, causal }) = (self.s, spec);
        let starts = self.samples.iter().flat_map(|sample| sample.clone().step_by(BLOCK).map(move |row| (sample, row)));
        let blocks: Vec<_> = starts.collect();
        let cost = self.samples.iter().map(|sample| 2 * sample.len().pow(2) * out.width).sum();
        self.workers.each(blocks.len() * heads.query, cost, &|task, Workspace { packing, temporary }| {
            let ((sample, first), head) = (blocks[task / heads.query], task % heads.query);
            let rows = first..sample.end.min(first + BLOCK);
            let keys = sample.start..if causal { rows.end } else { sample.end };
            let of_head = |view, head: usize| self.view(view).columns(head * heads.dim..(head + 1) * heads.dim);
            let [q, out] = [qkv[0], out].map(|view| of_head(view, head).rows(rows.clone()));
            let [k, v] = [qkv[1], qkv[2]].map(|view| of_head(view, head / heads.group()).rows(keys.clone()));
            let pitch = pitch(keys.len());
            let padded = Buffer::over(temporary.floats(rows.len() * pitch), pitch, pitch);
            let scores = padded.columns(0..keys.len());
            // SAFETY: the step only reads its inputs, and the scores are the worker's.
            unsafe { Product::new(q.all(), k.all(), scores).transposed().scaled(scale).compute(s, packing) };
            s.enter(
                #[inline(always)]
                || {
                    for (index, row) in rows.clone().enumerate() {
                        // SAFETY: the scores are the worker's.
                        let scores = unsafe { padded.row_mut(index) };
                        let seen = if causal { row + 1 - keys.start } else { keys.len() };
                        // Whole vectors are quicker than a ragged end.
                        let whole = &mut scores[..seen.next_multiple_of(LANES)];
                        whole[seen..].fill(f32::NEG_INFINITY);
                        softmax(s, whole, 1.0);
                        scores[seen..keys.len()].fill(0.0);
                    }
                },
            );
            // SAFETY: the task has its rows of its head's output.
            unsafe { Product::new(scores.all(), v.all(), out).compute(s, packing) };
        })
    }
}
