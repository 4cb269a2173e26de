//! Prefill's form: matrix products over blocks of tokens, which end on the grid of pages.
//!
//! If `S` is the state before a block, `g[t]` the share of it left at token `t`, and `d[t][j]` the share of token
//! `j`'s change `u[j]` that is left then:
//!
//! ```text
//! u[t]   = strength[t] (v[t] - g[t] Sᵀk[t] - Σ j<t  d[t][j] (k[t]·k[j]) u[j])
//! out[t] =                     g[t] Sᵀq[t] + Σ j≤t  d[t][j] (q[t]·k[j]) u[j]
//! S      = g[last] S + Σ j  d[last][j] k[j] u[j]ᵀ
//! ```
//!
//! Shares are running products of decays, never quotients or differences of logarithms, so no decay is too fast.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use soliton_plan::PAGE_POSITIONS;

use super::{Head, Update, flush};
use crate::kernels::formats::Block;
use crate::kernels::matmul::{Matrix, Panel, Sums, multiply};
use crate::memory::Lines;
use crate::simd::{LANES, Line, Simd};

const BLOCK: usize = PAGE_POSITIONS;
const BLOCK_LINES: usize = BLOCK / LANES;

/// A task's temporaries. Those with two rows a token have the key's first, then the query's.
struct Work<'a> {
    key_dim: usize,
    /// Lines in a row of the task's value dimensions.
    strips: usize,
    /// `[key dimension][value dimension]`.
    state: &'a mut [Line],
    /// `[token][2][key dimension]`: the normalised keys and queries.
    probes: &'a mut [Line],
    /// `[key dimension][token]`.
    keys: &'a mut [Line],
    /// `[token][2][token]`: each probe times each key.
    scores: &'a mut [Line],
    /// `[token][2][value dimension]`: what each probe reads from the state.
    recalled: &'a mut [Line],
    /// `[token][value dimension]`.
    changes: &'a mut [Line],
}

pub(super) fn run<S: Simd>(s: S, head: &Head<'_>, room: &mut Lines) {
    let (task, key_dim) = (head.task, head.delta.shape.key_dim);
    let strips = task.span.len().div_ceil(LANES);
    let sizes = [
        key_dim * strips,
        2 * BLOCK * key_dim.div_ceil(LANES),
        key_dim * BLOCK_LINES,
        2 * BLOCK * BLOCK_LINES,
        2 * BLOCK * strips,
        BLOCK * strips,
    ];
    let mut room = room.take(sizes.iter().sum());
    let [state, probes, keys, scores, recalled, changes] =
        sizes.map(|size| room.split_off_mut(..size).expect("there is room for all"));
    let mut work = Work { key_dim, strips, state, probes, keys, scores, recalled, changes };

    // SAFETY: the task has all of the sequence's rows, for its dimensions.
    let memory = unsafe { head.memory.open(&task.inputs[task.rows.start]) };
    let place = |index: usize| index % key_dim * strips + index / key_dim;
    memory.iter().enumerate().for_each(|(index, line)| work.state[place(index)] = *line);
    let mut first = task.rows.start;
    while first < task.rows.end {
        let end = task.rows.end.min(first + BLOCK - task.inputs[first].position % BLOCK);
        work.probe(s, head, first..end);
        work.advance(s, head, first..end);
        if let Some(snapshot) = task.inputs[end - 1].snapshot {
            // SAFETY: no other task has these dimensions, in any state.
            let copy = unsafe { head.memory.of(snapshot) }.as_chunks_mut().0;
            copy.iter_mut().enumerate().for_each(|(index, line)| *line = work.state[place(index)].0);
        }
        first = end;
    }
    memory.iter_mut().enumerate().for_each(|(index, line)| *line = work.state[place(index)]);
}

impl Work<'_> {
    /// The products that wait for no token's change: `scores` and `recalled`.
    fn probe<S: Simd>(&mut self, s: S, head: &Head<'_>, rows: Range<usize>) {
        let (tokens, pitch) = (rows.len(), self.key_dim.next_multiple_of(LANES));
        let (probes, keys): (&mut [f32], &mut [f32]) = (cast_slice_mut(self.probes), cast_slice_mut(self.keys));
        for (token, (row, pair)) in rows.zip(probes.chunks_mut(2 * pitch)).enumerate() {
            let (key, query) = pair.split_at_mut(pitch);
            head.normalise(s, row, key, query);
            keys.chunks_exact_mut(BLOCK).zip(&*key).for_each(|(column, &key)| column[token] = key);
        }
        let probes = Matrix { values: probes, rows: 2 * tokens, width: self.key_dim, pitch };
        for (right, lines, strips) in
            [(&*self.keys, &mut *self.scores, BLOCK_LINES), (&*self.state, &mut *self.recalled, self.strips)]
        {
            multiply(s, probes, Panel { blocks: right, strips }, Sums { lines, pitch: strips, resume: false });
        }
    }

    /// Solves for the changes in order, writes the outputs, and brings the state to the block's end.
    fn advance<S: Simd>(&mut self, s: S, head: &Head<'_>, rows: Range<usize>) {
        let (tokens, strips) = (rows.len(), self.strips);
        let (mut state_share, mut shares) = (1.0, [0.0; BLOCK]);
        let pairs = self.scores.chunks_mut(2 * BLOCK_LINES).zip(self.recalled.chunks_mut(2 * strips));
        for (token, (row, (scores, recalled))) in rows.zip(pairs).enumerate() {
            let (Update { decay, strength }, scores) = (head.update(row), cast_slice_mut::<_, f32>(scores));
            state_share = flush(state_share * decay);
            scale(s, recalled, state_share);
            s.enter(
                #[inline(always)]
                || {
                    shares.iter_mut().for_each(|share| *share = flush(*share * decay));
                    shares[token] = 1.0;
                    for scores in scores.chunks_exact_mut(BLOCK) {
                        scores.iter_mut().zip(&shares).for_each(|(score, share)| *score *= share);
                    }
                },
            );
            if token > 0 {
                let earlier = Matrix { values: scores, rows: 2, width: token, pitch: BLOCK };
                let sums = Sums { lines: recalled, pitch: strips, resume: true };
                multiply(s, earlier, Panel { blocks: &*self.changes, strips }, sums);
            }
            // SAFETY: each of the task's rows is in one block.
            let (values, out) = unsafe { head.row(row) };
            let (changes, own_score) = (&mut self.changes[token * strips..], scores[BLOCK + token]);
            s.enter(
                #[inline(always)]
                || {
                    for (strip, (values, out)) in values.chunks(LANES).zip(out.chunks_mut(LANES)).enumerate() {
                        let change = s.mul(s.splat(strength), s.sub(s.load_or(values, 0.0), recalled[strip].load(s)));
                        changes[strip].0 = s.to_array(change);
                        s.store(s.mul_add(s.splat(own_score), change, recalled[strips + strip].load(s)), out);
                    }
                },
            );
        }

        scale(s, self.state, state_share);
        self.changes.chunks_mut(strips).zip(&shares[..tokens]).for_each(|(change, &share)| scale(s, change, share));
        let keys = Matrix { values: cast_slice(self.keys), rows: self.key_dim, width: tokens, pitch: BLOCK };
        let sums = Sums { lines: self.state, pitch: strips, resume: true };
        multiply(s, keys, Panel { blocks: &*self.changes, strips }, sums);
    }
}

fn scale<S: Simd>(s: S, lines: &mut [Line], by: f32) {
    s.enter(
        #[inline(always)]
        || {
            for line in lines {
                line.0 = s.to_array(s.mul(line.load(s), s.splat(by)));
            }
        },
    );
}
