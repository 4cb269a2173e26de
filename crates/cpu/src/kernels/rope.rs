//! Finishes queries and keys, and appends keys and values to the cache.

use soliton_graph::blocks::RmsNorm;
use soliton_graph::{MAX_HEAD_DIM, RopePosition, Rotary};
use soliton_plan::{BufferId, PAGE_POSITIONS, Rope};

use super::norm::rms_norm;
use super::run::Task;
use crate::simd::Simd;

/// The scaled sine and cosine of each frequency at one position.
struct Angles {
    sin: [f32; MAX_HEAD_DIM / 2],
    cos: [f32; MAX_HEAD_DIM / 2],
    pairs: usize,
}

impl Angles {
    fn new(rotary: Option<&Rotary>, position: RopePosition) -> Self {
        let mut angles = Self { sin: [0.0; _], cos: [0.0; _], pairs: 0 };
        if let Some(rotary) = rotary {
            angles.pairs = rotary.frequencies.len();
            for (i, frequency) in rotary.frequencies.iter().enumerate() {
                let (sin, cos) = (position.of_pair(i) as f32 * frequency).sin_cos();
                (angles.sin[i], angles.cos[i]) = (sin * rotary.scale, cos * rotary.scale);
            }
        }
        angles
    }

    #[inline(always)]
    fn rotate(&self, head: &mut [f32]) {
        let (low, high) = head.split_at_mut(self.pairs);
        for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(self.sin.iter().zip(&self.cos)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

pub(super) fn run<S: Simd>(s: S, task: &Task<'_>, rope: &Rope, queries: BufferId) {
    let (dim, group) = (rope.heads.dim, rope.heads.group());
    let rotary = rope.rotary.map(|id| &task.plan.graph.rotaries()[id.index()]);
    let (qkv, queries) = (task.buffer(rope.qkv), task.buffer(queries));
    let key = &mut [0.0; MAX_HEAD_DIM][..dim];
    let normed_value = &mut [0.0; MAX_HEAD_DIM][..dim];
    for row in task.rows.clone() {
        let input = &task.inputs[row];
        let angles = Angles::new(rotary, input.rope_position());
        // SAFETY: the task reads the projections of its own rows and heads.
        let head_at =
            |column: usize, head: usize| unsafe { qkv.read(row, column + head * dim..column + (head + 1) * dim) };
        let finish = |head: &[f32], norm: Option<RmsNorm>, out: &mut [f32]| {
            match norm {
                Some(RmsNorm { gain, eps }) => rms_norm(s, head, task.weights.vector(gain), eps, out),
                None => out.copy_from_slice(head),
            }
            s.enter(
                #[inline(always)]
                || angles.rotate(out),
            );
        };
        for head in task.span.start * group..task.span.end * group {
            // SAFETY: the task alone writes the queries of its rows and heads.
            let out = unsafe { queries.write(row, head * dim..(head + 1) * dim) };
            finish(head_at(0, head), rope.query_norm, out);
        }
        let Some(append) = rope.append else { continue };
        for head in task.span.clone() {
            finish(head_at(append.key_column, head), append.key_norm, key);
            let page = task.cache.head(input.pages, input.position / PAGE_POSITIONS, append.layer, head);
            let mut value = head_at(append.value_column, head);
            if let Some(eps) = append.value_norm {
                rms_norm(s, value, &[1.0; MAX_HEAD_DIM], eps, normed_value);
                value = normed_value;
            }
            s.enter(
                #[inline(always)]
                // SAFETY: no other row has this position of this page, and the layer's readers wait for this task.
                || unsafe { page.append(input.position % PAGE_POSITIONS, key, value) },
            );
        }
    }
}
