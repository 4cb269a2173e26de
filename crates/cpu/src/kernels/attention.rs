//! Causal attention, a page at a time, with an online softmax.
//!
//! A position that a query cannot see gets a weight of exactly 0, and a page that it cannot see rescales
//! its sums by exactly 1. So its bits do not depend on which queries share its block.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use soliton_graph::{AttentionSpec, CacheFormat, Pictures};
use soliton_plan::{Attend, BufferId, PAGE_POSITIONS};

use super::formats::{Bf16, Block};
use super::matmul::{Matrix, Panel, Sums, multiply};
use super::run::{Task, Workspace};
use crate::input::Input;
use crate::memory::Lines;
use crate::simd::math::exp;
use crate::simd::{LANES, Line, Simd};

/// The lines that one query's scores for a page take.
const PAGE_LINES: usize = PAGE_POSITIONS / LANES;

/// How many queries meet a page at once. Their scores stay in L1 beside it.
const BLOCK: usize = 24;

/// The most rows of a chunk that share one pass over the cache.
pub const PASS_ROWS: usize = 64;

/// One query's softmax so far.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Softmax {
    /// The largest score, in every lane.
    max: Line,
    /// Partial sums of `e^(score - max)`.
    total: Line,
}

/// Queries that read the same keys: some heads of one group, in consecutive rows of one sequence.
/// They are numbered by row, then by head.
struct Pass<'a> {
    heads: usize,
    spec: AttentionSpec,
    /// Of the first row.
    position: usize,
    /// Those that let their rows see further in this layer.
    pictures: Pictures<'a>,
    /// Scaled, with whole lines for each query, as in `sums`.
    queries: &'a mut [Line],
    sums: &'a mut [Line],
    softmaxes: &'a mut [Softmax],
    /// Room for one block.
    scores: &'a mut [Line],
}

pub(super) fn run<S: Simd>(
    s: S,
    task: &Task<'_>,
    attend: &Attend,
    [queries, out]: [BufferId; 2],
    workspace: &mut Workspace,
) {
    let spec = attend.spec;
    let (group, dim) = (spec.heads.group(), spec.heads.dim);
    let together = if task.plan.target.decode { 1 } else { PASS_ROWS };
    for kv_head in task.span.start / group..task.span.end.div_ceil(group) {
        let heads = task.span.start.max(kv_head * group)..task.span.end.min((kv_head + 1) * group);
        for first in task.rows.clone().step_by(together) {
            let (rows, input) = (first..task.rows.end.min(first + together), &task.inputs[first]);
            let places =
                rows.clone().flat_map(|row| heads.clone().map(move |head| (row, head * dim..(head + 1) * dim)));
            let mut pass = Pass::new(rows.len(), heads.len(), spec, input, &mut workspace.sums);
            // SAFETY: the task reads the queries of its own rows and heads.
            let inputs = places.clone().map(|(row, columns)| unsafe { task.buffer(queries).read(row, columns) });
            pass.load(inputs);

            let first_page = spec.first_visible(input.position) / PAGE_POSITIONS;
            for index in first_page..pass.pictures.horizon(input.position + rows.len() - 1).div_ceil(PAGE_POSITIONS) {
                let head = task.cache.head(input.pages, index, spec.layer, kv_head);
                if head.format == CacheFormat::Q8 {
                    let lines = workspace.panel.take(head.lines());
                    // SAFETY: every append to this head of this layer is ordered before or after the task.
                    let (keys, values) = s.enter(
                        #[inline(always)]
                        || unsafe { head.dequantise(lines) },
                    );
                    pass.meet(s, index, keys, values);
                    continue;
                }
                // SAFETY: likewise.
                let (keys, values) = unsafe { head.read() };
                if pass.softmaxes.len() > BLOCK {
                    // Widening is exact, so doing it once for all the blocks changes no bit.
                    let wide = workspace.panel.take(keys.len() + values.len()).split_at_mut(keys.len());
                    pass.meet(s, index, widen(s, keys, wide.0), widen(s, values, wide.1));
                } else {
                    pass.meet(s, index, keys, values);
                }
            }
            if let Some(sinks) = spec.sinks {
                pass.add_sinks(&task.weights.vector(sinks)[heads.clone()]);
            }
            // SAFETY: the task alone writes the outputs of its rows and heads.
            pass.store(s, places.map(|(row, columns)| unsafe { task.buffer(out).write(row, columns) }));
        }
    }
}

fn widen<'a, S: Simd>(s: S, blocks: &[Bf16], lines: &'a mut [Line]) -> &'a [Line] {
    s.enter(
        #[inline(always)]
        || {
            for (line, block) in lines.iter_mut().zip(blocks) {
                line.0 = s.to_array(block.load(s));
            }
        },
    );
    lines
}

impl<'a> Pass<'a> {
    fn new(rows: usize, heads: usize, spec: AttentionSpec, first: &Input<'a>, memory: &'a mut Lines) -> Self {
        let (count, strips) = (rows * heads, spec.heads.dim.div_ceil(LANES));
        let lines = memory.take(BLOCK * PAGE_LINES + count * (2 * strips + size_of::<Softmax>() / size_of::<Line>()));
        let (scores, lines) = lines.split_at_mut(BLOCK * PAGE_LINES);
        let (queries, lines) = lines.split_at_mut(count * strips);
        let (sums, softmaxes) = lines.split_at_mut(count * strips);
        let softmaxes = bytemuck::cast_slice_mut(softmaxes);
        sums.fill(Line::zeroed());
        softmaxes.fill(Softmax { max: Line([f32::MIN; LANES]), total: Line::zeroed() });
        let pictures = if spec.window.is_some() { first.pictures } else { Pictures::default() };
        Self { heads, spec, position: first.position, pictures, queries, sums, softmaxes, scores }
    }

    /// Lines for each query.
    fn strips(&self) -> usize {
        self.spec.heads.dim.div_ceil(LANES)
    }

    fn load<'q>(&mut self, queries: impl Iterator<Item = &'q [f32]>) {
        let scale = self.spec.scale;
        for (lines, query) in self.queries.chunks_mut(self.strips()).zip(queries) {
            bytemuck::cast_slice_mut::<_, f32>(lines)
                .iter_mut()
                .zip(query)
                .for_each(|(out, value)| *out = value * scale);
        }
    }

    /// Which of a page's positions a query sees.
    fn visible(&self, query: usize, page: usize) -> Range<usize> {
        let position = self.position + query / self.heads;
        let in_page = |position: usize| position.saturating_sub(page * PAGE_POSITIONS).min(PAGE_POSITIONS);
        in_page(self.spec.first_visible(position))..in_page(self.pictures.horizon(position))
    }

    /// Adds the sequence's `page`th page to every query's sums.
    fn meet<S: Simd, B: Block>(&mut self, s: S, page: usize, keys: &[B], values: &[B]) {
        let (count, strips) = (self.softmaxes.len(), self.strips());
        for first in (0..count).step_by(BLOCK) {
            let rows = BLOCK.min(count - first);
            // Values from here on may hold anything, so they are never multiplied, even by 0.
            let (earliest, latest) = (self.visible(first, page), self.visible(first + rows - 1, page));
            let written = latest.end;
            if written == 0 || earliest.start == PAGE_POSITIONS {
                continue;
            }
            let queries = bytemuck::cast_slice(&self.queries[first * strips..]);
            let queries = Matrix { values: queries, rows, width: self.spec.heads.dim, pitch: strips * LANES };
            let scores = Sums { lines: self.scores, pitch: PAGE_LINES, resume: false };
            multiply(s, queries, Panel { blocks: keys, strips: PAGE_LINES }, scores);
            if earliest.end < PAGE_POSITIONS || latest.start > 0 {
                for row in 0..rows {
                    let visible = self.visible(first + row, page);
                    let scores = &mut bytemuck::cast_slice_mut(self.scores)[row * PAGE_POSITIONS..][..PAGE_POSITIONS];
                    scores[..visible.start].fill(f32::NEG_INFINITY);
                    scores[visible.end..].fill(f32::NEG_INFINITY);
                }
            }
            self.weigh(s, first..first + rows);
            let weights =
                Matrix { values: bytemuck::cast_slice(self.scores), rows, width: written, pitch: PAGE_POSITIONS };
            let sums = Sums { lines: &mut self.sums[first * strips..], pitch: strips, resume: true };
            multiply(s, weights, Panel { blocks: values, strips }, sums);
        }
    }

    /// Turns a block's scores into weights, and rescales its sums to match.
    fn weigh<S: Simd>(&mut self, s: S, block: Range<usize>) {
        let strips = self.strips();
        let scores = self.scores.as_chunks_mut::<PAGE_LINES>().0;
        let (sums, softmaxes) = (&mut self.sums[block.start * strips..], &mut self.softmaxes[block]);
        s.enter(
            #[inline(always)]
            move || {
                for ((softmax, scores), sums) in softmaxes.iter_mut().zip(&*scores).zip(sums.chunks_mut(strips)) {
                    let mut max = softmax.max.load(s);
                    for scores in scores {
                        max = s.max(scores.load(s), max);
                    }
                    let max = s.splat(s.largest(max));
                    let shrink = exp(s, s.sub(softmax.max.load(s), max));
                    softmax.max.0 = s.to_array(max);
                    softmax.total.0 = s.to_array(s.mul(softmax.total.load(s), shrink));
                    for sum in sums {
                        sum.0 = s.to_array(s.mul(sum.load(s), shrink));
                    }
                }
                for (softmax, scores) in softmaxes.iter_mut().zip(scores) {
                    let (max, mut total) = (softmax.max.load(s), softmax.total.load(s));
                    for scores in scores {
                        let weights = exp(s, s.sub(scores.load(s), max));
                        total = s.add(total, weights);
                        scores.0 = s.to_array(weights);
                    }
                    softmax.total.0 = s.to_array(total);
                }
            },
        );
    }

    /// A sink that is so far above the scores that its weight is infinite leaves an output of zero, as it should.
    fn add_sinks(&mut self, sinks: &[f32]) {
        for (softmax, sink) in self.softmaxes.iter_mut().zip(sinks.iter().cycle()) {
            softmax.total.0[0] += (sink - softmax.max.0[0]).exp();
        }
    }

    fn store<'o, S: Simd>(&self, s: S, outputs: impl Iterator<Item = &'o mut [f32]>) {
        s.enter(
            #[inline(always)]
            || {
                for ((sums, softmax), out) in self.sums.chunks(self.strips()).zip(&*self.softmaxes).zip(outputs) {
                    let scale = s.splat(s.sum(softmax.total.load(s)).recip());
                    for (out, sum) in out.chunks_mut(LANES).zip(sums) {
                        s.store(s.mul(sum.load(s), scale), out);
                    }
                }
            },
        );
    }
}
