//! Which prompt goes next, for how long, and one chunk of it.
//!
//! A back end may pause a chunk between two steps, for a launch or for a shorter prompt, and go on with it later.
//! Chunks so stay whole, which is what makes them quick, and nobody waits for a whole one.

use std::time::{Duration, Instant};

use soliton_plan::{Backend, Outputs, PAGE_POSITIONS, Pause, Progress};

use super::{Scheduler, deliver};
use crate::history::Arithmetic;
use crate::slot::Paused;
use crate::states::States;
use crate::{Error, Settings};

/// After a launch that is longer than this, prompts' turn is longer in proportion, so that they keep their share.
const USUAL_LAUNCH: Duration = Duration::from_millis(12);

/// A chunk that takes less than this share of a turn is not worth pausing.
const PAUSED_SHARE: f64 = 1.0 / 3.0;

/// What prompts may have between two launches, and what they have had.
pub(super) struct Turn {
    /// See [`Settings::prefill_first`].
    is_endless: bool,
    most_rows: usize,
    most_time: Option<Duration>,
    rows: usize,
    time: Duration,
    latest_launch: Duration,
    /// Whether a sequence that has just passed others waits for its second token.
    is_cut_short: bool,
}

impl Turn {
    pub fn new(settings: &Settings, chunk: usize) -> Self {
        let (most_rows, most_time) = if settings.prefill_first {
            (usize::MAX, None)
        } else {
            (settings.rows_between_launches.max(PAGE_POSITIONS).min(chunk), settings.time_between_launches)
        };
        let (is_endless, zero) = (settings.prefill_first, Duration::ZERO);
        Self { is_endless, most_rows, most_time, rows: 0, time: zero, latest_launch: zero, is_cut_short: false }
    }

    /// After a launch that took `time`.
    pub fn restart(&mut self, time: Duration) {
        *self = Self { rows: 0, time: Duration::ZERO, latest_launch: time, is_cut_short: false, ..*self };
    }

    fn length(&self) -> Option<Duration> {
        self.most_time.map(|time| time.mul_f64(self.latest_launch.div_duration_f64(USUAL_LAUNCH).max(1.0)))
    }

    pub fn is_over(&self) -> bool {
        self.is_cut_short || self.rows >= self.most_rows || self.length().is_some_and(|length| self.time > length)
    }
}

impl<B: Backend> Scheduler<B> {
    fn prompts(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.running.len()).filter(|&index| self.running[index].next() == Some(Arithmetic::Prefill))
    }

    /// The last to start is the shortest, and goes first. But the first has a chunk after each chunk's worth of others.
    pub(super) fn next_prompt(&self) -> Option<usize> {
        if self.passed < self.fit.chunk { self.prompts().next_back() } else { self.prompts().next() }
    }

    /// Runs a chunk to its end, or until `has_command`, or until the turn ends if a sequence `decodes`.
    ///
    /// The sequence has had its global pages since it was admitted. It gets windowed ones a chunk at a time.
    pub(super) fn prefill(&mut self, index: usize, decodes: bool, has_command: &dyn Fn() -> bool) {
        let start = Instant::now();
        let (index, chunk) = self.chunk_for(index, decodes);
        let is_first = self.prompts().next() == Some(index);
        if chunk.at == 0 {
            self.turn.rows += chunk.rows;
        }
        if !self.provide(index, self.running[index].cached + chunk.rows) {
            return;
        }
        let left = self.turn.length().filter(|_| decodes).map(|length| length.saturating_sub(self.turn.time));
        let is_wanted = || has_command() || left.is_some_and(|left| start.elapsed() >= left);
        let is_long = |turn: Duration| self.runner.chunk_time(chunk.rows) >= turn.mul_f64(PAUSED_SHARE);
        let may_pause = chunk.at > 0 || self.turn.most_time.is_some_and(is_long);
        let pause = may_pause.then_some(Pause { from: chunk.at, is_wanted: &is_wanted });
        if let Err(error) = self.run_chunk(index, chunk.rows, pause) {
            let error = self.judge(error);
            self.running[index].fail(error);
        }
        self.turn.time += start.elapsed();
        if self.running[index].paused.is_none() {
            self.passed = if is_first { 0 } else { self.passed + chunk.rows };
            let has_passed = !is_first && self.running[index].next() == Some(Arithmetic::Decode);
            self.turn.is_cut_short |= has_passed && !self.turn.is_endless && self.prompts().count() == 1;
        }
    }

    /// A sequence's next chunk. If another's is paused in the program that it needs, that one comes first.
    fn chunk_for(&self, index: usize, decodes: bool) -> (usize, Paused) {
        let slot = &self.running[index];
        let most = if decodes { self.turn.most_rows.min(self.fit.chunk) } else { self.fit.chunk };
        let own = slot.paused.unwrap_or_else(|| Paused { rows: slot.chunk_rows(most), at: 0 });
        let class = self.runner.chunk_target(own.rows);
        let mut paused = self.prompts().filter_map(|index| Some((index, self.running[index].paused?)));
        paused.find(|(_, chunk)| self.runner.chunk_target(chunk.rows) == class).unwrap_or((index, own))
    }

    fn run_chunk(&mut self, index: usize, rows: usize, pause: Option<Pause<'_>>) -> Result<(), Error> {
        let (slot, runner) = (&mut self.running[index], &mut self.runner);
        slot.paused = None;
        slot.update_processors(runner.graph.vocab());
        if !slot.reap() {
            return Ok(());
        }
        let (end, prompt, scoring) = (slot.cached + rows, slot.prompt_len(), slot.is_scoring());
        let tile = runner.chunk_target(rows).output_rows;
        if pause.is_none_or(|pause| pause.from == 0) {
            self.memory.plan_snapshots(runner, slot, end);
        }
        slot.state_reached(None);
        let chunk = slot.chunk(rows, tile);
        let later = if let Outputs::Later(rows) = chunk.outputs { rows } else { 0 };
        let results = match runner.prefill_until(&chunk, slot.states.as_ref().and_then(States::backup), pause)? {
            Progress::Done(results) => results,
            Progress::Paused(at) => {
                slot.paused = Some(Paused { rows, at });
                return Ok(());
            }
        };
        slot.state_reached(Some(end));
        slot.cached += rows - results.len() - later;
        deliver(runner, slot, 0, &results)?;
        for first in (rows - later..rows).step_by(tile) {
            if slot.reap() {
                let following = &slot.history.tokens()[slot.cached + 1..][..tile.min(rows - first)];
                let results = runner.score(first, following)?;
                deliver(runner, slot, 0, &results)?;
            }
        }
        if scoring || slot.poisoned {
            self.memory.free_states(slot.states.as_mut().map(States::drop_due).unwrap_or_default());
            return Ok(());
        }
        self.memory.share(slot, prompt);
        self.memory.keep_snapshots(runner, slot, end)
    }
}
