//! Causal attention within each sample, a block of rows at a time.
//!
//! The backward step goes over blocks of queries and then over blocks of keys, and works the scores out for each. That
//! way every gradient has one writer, however few heads there are. `stats` holds each softmax's log of its sum,
//! with any sink.

use std::ops::Range;

use soliton_graph::AttentionSpec;
use soliton_plan::train::Operand;
use soliton_plan::{BufferId, Error};

use super::Run;
use super::product::{Packing, Product};
use super::vector::{dot, probability, softmax};
use super::workers::Workspace;
use crate::memory::Buffer;
use crate::simd::{LANES, Simd};

/// Rows in a task: a whole number of vectors and of register blocks.
pub const BLOCK: usize = 96;

/// The floats that a worker needs for samples of `rows`: two blocks of scores, and two rows.
pub fn workspace_floats(rows: usize) -> usize {
    (2 * BLOCK + 2) * pitch(rows)
}

/// An odd number of lines, so that rows fall in different sets of the cache.
pub fn pitch(width: usize) -> usize {
    (width.div_ceil(LANES) | 1) * LANES
}

pub struct Attend {
    pub spec: AttentionSpec,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub out: Operand,
    pub stats: BufferId,
}

/// Some rows of a sample, and one head.
struct Task {
    sample: Range<usize>,
    rows: Range<usize>,
    head: usize,
}

/// Zeroes the rest of a row, and returns the part that is `seen`.
fn mask(row: &mut [f32], seen: Range<usize>) -> &mut [f32] {
    row[..seen.start].fill(0.0);
    row[seen.end..].fill(0.0);
    &mut row[seen]
}

impl Attend {
    /// Those that the queries in `rows` see.
    fn keys_of(&self, sample: &Range<usize>, rows: &Range<usize>) -> Range<usize> {
        sample.start + self.spec.first_visible(rows.start - sample.start)..rows.end
    }

    /// Those of a block's `keys` that one of its rows sees, counted from the first.
    fn seen(&self, keys: &Range<usize>, row: usize) -> Range<usize> {
        self.spec.first_visible(row - keys.start)..row + 1 - keys.start
    }

    /// Where the queries end that see the key at `row`, if they end by `end`.
    fn reach(&self, row: usize, end: usize) -> usize {
        self.spec.window.map_or(end, |window| end.min(row + window))
    }

    fn each<S: Simd>(
        &self,
        run: &Run<'_, S>,
        heads: usize,
        work: &(dyn Fn(Task, &mut Workspace) + Sync),
    ) -> Result<(), Error> {
        let starts = run.samples.iter().flat_map(|sample| sample.clone().step_by(BLOCK).map(move |row| (sample, row)));
        let blocks: Vec<_> = starts.collect();
        let cost = run.samples.iter().map(|sample| 2 * sample.len().pow(2) * self.q.value.width).sum();
        run.workers.each(blocks.len() * heads, cost, &|index, workspace| {
            let (sample, first) = blocks[index % blocks.len()];
            let rows = first..sample.end.min(first + BLOCK);
            work(Task { sample: sample.clone(), rows, head: index / blocks.len() }, workspace);
        })
    }

    fn head<'a>(&self, buffer: Buffer<'a>, rows: &Range<usize>, head: usize) -> Buffer<'a> {
        buffer.rows(rows.clone()).columns(head * self.spec.heads.dim..(head + 1) * self.spec.heads.dim)
    }

    pub fn forward<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        let [q, k, v, out] = [self.q, self.k, self.v, self.out].map(|operand| run.value(operand));
        let (s, stats) = (run.s, run.scratch.buffer(run.plan.buffer(self.stats)));
        self.each(run, self.spec.heads.query, &|Task { sample, rows, head }, Workspace { packing, temporary }| {
            let (keys, shared) = (self.keys_of(&sample, &rows), head / self.spec.heads.group());
            let scores = Buffer::over(temporary.floats(BLOCK * pitch(keys.len())), keys.len(), pitch(keys.len()));
            let scores = scores.rows(0..rows.len());
            // SAFETY: the step only reads its inputs, and the scores are the worker's.
            unsafe {
                let product = Product::new(self.head(q, &rows, head).all(), self.head(k, &keys, shared).all(), scores);
                product.transposed().scaled(self.spec.scale).compute(s, packing);
            }
            for (index, row) in rows.clone().enumerate() {
                // SAFETY: the task has its rows of its head's statistics.
                let (scores, stat) = unsafe { (scores.row_mut(index), stats.write(row, head..head + 1)) };
                let seen = mask(scores, self.seen(&keys, row));
                stat[0] = s.enter(
                    #[inline(always)]
                    || softmax(s, seen, 1.0),
                );
                if let Some(sink) = self.spec.sinks.map(|sinks| run.store.vector(sinks)[head]) {
                    let total = stat[0].max(sink) + (-(stat[0] - sink).abs()).exp().ln_1p();
                    let kept = (stat[0] - total).exp();
                    seen.iter_mut().for_each(|share| *share *= kept);
                    stat[0] = total;
                }
            }
            // SAFETY: the task has its rows of its head's output.
            unsafe {
                Product::new(scores.all(), self.head(v, &keys, shared).all(), self.head(out, &rows, head))
                    .compute(s, packing);
            }
        })
    }

    pub fn backward<S: Simd>(&self, run: &Run<'_, S>) -> Result<(), Error> {
        // For each row and head, the mean of the probabilities' gradients, weighted by the probabilities.
        let means = run.temporary(run.rows(), self.spec.heads.query);
        self.each(run, self.spec.heads.query, &|task, workspace| self.queries(run, means, task, workspace))?;
        self.each(run, self.spec.heads.kv, &|task, workspace| self.keys(run, means, task, workspace))?;
        let Some(id) = self.spec.sinks.filter(|&id| run.plan.parameter(id).is_some()) else { return Ok(()) };
        let stats = run.scratch.buffer(run.plan.buffer(self.stats));
        for row in 0..run.rows() {
            // SAFETY: no task is running.
            let (means, stats) = unsafe { (means.row_mut(row), stats.row(row)) };
            for ((mean, stat), sink) in means.iter_mut().zip(stats).zip(run.store.vector(id)) {
                *mean *= -(sink - stat).exp();
            }
        }
        // SAFETY: the means are now each row's share of the sinks' gradient.
        run.add_rows(unsafe { means.all() }, id)
    }

    /// Writes the means, and the gradients of the queries.
    fn queries<S: Simd>(
        &self,
        run: &Run<'_, S>,
        means: Buffer<'_>,
        Task { sample, rows, head }: Task,
        workspace: &mut Workspace,
    ) {
        let (s, stats, keys) = (run.s, run.scratch.buffer(run.plan.buffer(self.stats)), self.keys_of(&sample, &rows));
        let [q, out, dq, dy] = [run.value(self.q), run.value(self.out), run.gradient(self.q), run.gradient(self.out)]
            .map(|buffer| self.head(buffer, &rows, head));
        let [k, v] =
            [self.k, self.v].map(|operand| self.head(run.value(operand), &keys, head / self.spec.heads.group()));
        let room =
            Buffer::over(workspace.temporary.floats(workspace_floats(keys.len())), keys.len(), pitch(keys.len()));
        // SAFETY: the step only reads these, and the room is the worker's.
        let [scores, slopes] = unsafe { self.pairs(s, [[q, k], [dy, v]], room, &mut workspace.packing) };
        for (index, row) in rows.enumerate() {
            // SAFETY: as above, and the task has its rows of its head's means.
            let ([scores, out, dy], slopes, stat, mean) = unsafe {
                let read = [scores, out, dy].map(|buffer| buffer.row(index));
                (read, slopes.row_mut(index), stats.row(row)[head], &mut means.write(row, head..head + 1)[0])
            };
            let (seen, scores) = (mask(slopes, self.seen(&keys, row)), &scores[self.seen(&keys, row)]);
            s.enter(
                #[inline(always)]
                || {
                    *mean = dot(s, out, dy);
                    for (slopes, scores) in seen.chunks_mut(LANES).zip(scores.chunks(LANES)) {
                        let share = probability(s, s.sub(s.load_or(scores, 0.0), s.splat(stat)));
                        s.store(s.mul(share, s.sub(s.load_or(slopes, 0.0), s.splat(*mean))), slopes);
                    }
                },
            );
        }
        // SAFETY: the task has its rows of its head's gradient.
        unsafe { Product::new(slopes.all(), k.all(), dq).scaled(self.spec.scale).compute(s, &mut workspace.packing) };
    }

    /// Writes the gradients of the keys and the values. The scores have a row for each key.
    fn keys<S: Simd>(
        &self,
        run: &Run<'_, S>,
        means: Buffer<'_>,
        Task { sample, rows, head }: Task,
        workspace: &mut Workspace,
    ) {
        let (s, stats) = (run.s, run.scratch.buffer(run.plan.buffer(self.stats)));
        let queries = rows.start..self.reach(rows.end - 1, sample.end);
        let [k, v, dk, dv] = [run.value(self.k), run.value(self.v), run.gradient(self.k), run.gradient(self.v)]
            .map(|buffer| self.head(buffer, &rows, head));
        let room = Buffer::over(
            workspace.temporary.floats(workspace_floats(queries.len())),
            queries.len(),
            pitch(queries.len()),
        );
        for member in 0..self.spec.heads.group() {
            let head = head * self.spec.heads.group() + member;
            let [q, dy] = [run.value(self.q), run.gradient(self.out)].map(|buffer| self.head(buffer, &queries, head));
            // SAFETY: the step only reads these, and the room is the worker's.
            let [scores, slopes] = unsafe { self.pairs(s, [[k, q], [v, dy]], room, &mut workspace.packing) };
            let [stats, means] = [(2 * BLOCK, stats), (2 * BLOCK + 1, means)].map(|(line, columns)| {
                // SAFETY: the scores leave these rows of the room free, and the means are complete.
                let (line, columns) = unsafe { (room.row_mut(line), columns.rows(queries.clone()).all()) };
                line.iter_mut().enumerate().for_each(|(index, value)| *value = columns.row(index)[head]);
                &*line
            });
            for index in 0..rows.len() {
                let seen = index..self.reach(index, queries.len());
                // SAFETY: the room is the worker's.
                let [scores, slopes] =
                    [scores, slopes].map(|buffer| mask(unsafe { buffer.row_mut(index) }, seen.clone()));
                let (stats, means) = (&stats[seen.clone()], &means[seen]);
                s.enter(
                    #[inline(always)]
                    || {
                        for at in (0..scores.len()).step_by(LANES) {
                            let (stats, means) = (s.load_or(&stats[at..], 0.0), s.load_or(&means[at..], 0.0));
                            let share = probability(s, s.sub(s.load_or(&scores[at..], 0.0), stats));
                            s.store(share, &mut scores[at..]);
                            s.store(s.mul(share, s.sub(s.load_or(&slopes[at..], 0.0), means)), &mut slopes[at..]);
                        }
                    },
                );
            }
            // SAFETY: the task has its rows of its head's gradients.
            unsafe {
                Product::new(scores.all(), dy.all(), dv).adding(member > 0).compute(s, &mut workspace.packing);
                let product = Product::new(slopes.all(), q.all(), dk).scaled(self.spec.scale);
                product.adding(member > 0).compute(s, &mut workspace.packing);
            }
        }
    }

    /// The scores and the gradients of their probabilities, each of which is `a · bᵀ`, in the first two blocks of `room`.
    ///
    /// # Safety
    ///
    /// Nothing writes the factors, and nothing else uses those blocks.
    unsafe fn pairs<'a, S: Simd>(
        &self,
        s: S,
        factors: [[Buffer<'_>; 2]; 2],
        room: Buffer<'a>,
        packing: &mut Packing,
    ) -> [Buffer<'a>; 2] {
        [(0, self.spec.scale), (1, 1.0)].map(|(index, scale)| {
            // SAFETY: the caller rules out writers.
            let [a, b] = factors[index].map(|buffer| unsafe { buffer.all() });
            let out = room.rows(index * BLOCK..index * BLOCK + a.rows);
            // SAFETY: the caller has the room.
            unsafe { Product::new(a, b, out).transposed().scaled(scale).compute(s, packing) };
            out
        })
    }
}
