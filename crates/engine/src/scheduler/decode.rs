//! One decode launch. Either each sequence has one row, for several steps, or there is one step, in which a
//! sequence may have several rows: tokens that it replays, or draft tokens that it verifies.

use std::ops::ControlFlow;
use std::time::Duration;

use soliton_graph::{Sampled, TokenId};
use soliton_plan::{Backend, Launch, Mode, Split, StateId};

use super::{Scheduler, deliver};
use crate::Error;
use crate::history::Arithmetic;
use crate::job::Kind;
use crate::slot::OwnedRows;
use crate::speculation::{Launched, MAX_DRAFT_TOKENS};
use crate::states::Purpose;

/// Requests join and leave between launches, so launches are short; the device idles between them,
/// so they are no shorter than this.
const LAUNCH_TIME: Duration = Duration::from_millis(50);

/// The same for a server, whose next request may need only a few milliseconds of prefill.
const SERVING_LAUNCH_TIME: Duration = Duration::from_millis(12);

/// The most rows after its first that a sequence with a recurrent state has, since each needs a state.
const MAX_SPARES: usize = 7;

/// One sequence's part in a launch.
struct Part {
    /// In `running`.
    index: usize,
    /// One for each row. Those from `known` on are draft tokens.
    tokens: Vec<TokenId>,
    known: usize,
    /// The recurrent states of the rows after the first.
    spares: Vec<StateId>,
}

impl<B: Backend> Scheduler<B> {
    pub(super) fn decode(&mut self) {
        let (mut parts, mut steps) = self.choose_parts();
        if parts.is_empty() {
            return;
        }
        let split = self.runner.split(Mode::Decode { rows: parts.iter().map(|part| part.tokens.len()).sum() }, 0);
        if split != Split::Off {
            steps = 1;
        }
        parts.retain_mut(|part| self.reserve(part, steps));
        if parts.is_empty() {
            return;
        }
        if let Err(error) = self.launch(&mut parts, steps, split) {
            let error = self.judge(error);
            parts.iter().for_each(|part| self.running[part.index].fail(error.clone()));
        }
        parts.into_iter().for_each(|part| self.memory.free_states(part.spares));
    }

    /// Also returns the most steps that the launch should have.
    fn choose_parts(&mut self) -> (Vec<Part>, usize) {
        let (vocab, mut indices) = (self.runner.graph.vocab(), Vec::new());
        for (index, slot) in self.running.iter_mut().enumerate() {
            if slot.next() == Some(Arithmetic::Decode) {
                slot.update_processors(vocab);
                indices.extend(slot.next().map(|_| index));
            }
        }
        if indices.is_empty() {
            return (Vec::new(), 0);
        }
        let (mut room, mut each) = (self.widest() - indices.len(), usize::MAX);
        if self.fit.states > 0 && self.speculator.fixed.is_none() {
            (room, each) = (room.min(MAX_DRAFT_TOKENS), MAX_SPARES);
        }
        let part = |&index: &usize| {
            let tokens = self.running[index].known_tokens(1 + room.min(each)).to_vec();
            room -= tokens.len() - 1;
            Part { index, known: tokens.len(), tokens, spares: Vec::new() }
        };
        let mut parts: Vec<_> = indices.iter().map(part).collect();

        let serving = self.running.iter().any(|slot| slot.kind == Kind::Once);
        let time = if serving { SERVING_LAUNCH_TIME } else { LAUNCH_TIME };
        let steps = parts.iter().map(|part| self.running[part.index].decode_steps()).min().unwrap_or(1);
        let mut steps = steps.min(self.runner.launch_steps(parts.len(), time));
        let is_fixed = self.speculator.fixed.is_some();
        if is_fixed || self.speculator.is_on() && !self.runner.traces_next_launch() {
            if !is_fixed {
                let rows = parts.iter().map(|part| part.known).sum();
                room = self.runner.ready_rows(rows, rows + room) - rows;
            }
            let slots = self.running.iter_mut().enumerate();
            let (wanting, mut wants): (Vec<_>, Vec<_>) =
                slots.filter_map(|(index, slot)| Some((index, slot.want(each)?))).unzip();
            steps = self.speculator.propose(&mut wants, parts.len(), room, steps);
            for (index, want) in wanting.into_iter().zip(wants) {
                let at = indices.binary_search(&index).expect("a sequence that wants draft tokens is decoding");
                parts[at].tokens.extend(want.draft_tokens);
            }
        }
        let several = parts.iter().any(|part| part.tokens.len() > 1);
        (parts, if several { 1 } else { steps })
    }

    /// Finds a part its pages and states, and says whether it can run. Nothing is preempted for a draft token.
    fn reserve(&mut self, part: &mut Part, steps: usize) -> bool {
        let Some(cached) = self.running.get(part.index).map(|slot| slot.cached) else { return false };
        if !self.provide(part.index, cached + steps.max(part.known)) {
            return false;
        }
        let (slot, runner) = (&mut self.running[part.index], &mut self.runner);
        if self.memory.extend(runner, slot, cached + part.tokens.len(), 0).is_err() {
            part.tokens.truncate(part.known);
        }
        if let Err(error) = self.memory.snapshot(runner, slot, Purpose::Reply) {
            let error = self.judge(error);
            self.running[part.index].fail(error);
            return false;
        }
        if slot.states.is_some() {
            part.spares = part.tokens[1..].iter().map_while(|_| self.memory.spare_state(runner)).collect();
            part.tokens.truncate(1 + part.spares.len());
        }
        true
    }

    fn launch(&mut self, parts: &mut [Part], steps: usize, split: Split) -> Result<(), Error> {
        let running = &mut self.running;
        let owned: Vec<_> = parts.iter().map(|p| running[p.index].decode_rows(&p.tokens, &p.spares)).collect();
        let rows: Vec<_> = owned.iter().flat_map(OwnedRows::borrow).collect();
        let backups: Vec<_> = parts.iter().filter_map(|part| running[part.index].states.as_ref()?.backup()).collect();
        parts.iter().for_each(|part| running[part.index].state_reached(None));
        let mut held = Vec::new();
        let (seen, elapsed) = self.runner.decode(&Launch { rows: &rows, steps }, split, &backups, &mut |results| {
            if steps == 1 {
                held.extend(results);
                return ControlFlow::Continue(());
            }
            let mut wanted = false;
            for (part, &result) in parts.iter().zip(results) {
                running[part.index].advance(result, Vec::new());
                wanted |= running[part.index].reap();
            }
            if wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        // After a launch that ended early, the device may have run steps that were not seen.
        if seen < steps {
            return Ok(());
        }
        let mut first = 0;
        let accepted_before = self.counts.accepted_tokens;
        for (part, owned) in parts.iter_mut().zip(&owned) {
            let taken = if steps == 1 { self.take_rows(part, first, &held[first..])? } else { steps };
            self.running[part.index].state_reached(Some(owned.settled + taken));
            first += part.tokens.len();
        }
        self.speculator.note_launch(&Launched {
            sequences: parts.len(),
            rows: rows.len(),
            steps,
            draft_tokens: parts.iter().map(|part| part.tokens.len().saturating_sub(part.known)).sum(),
            accepted: (self.counts.accepted_tokens - accepted_before) as usize,
            elapsed,
        });
        Ok(())
    }

    /// Takes a part's results, from row `first` of the launch, for as long as each row's token is the right one.
    /// Returns how many that is.
    fn take_rows(&mut self, part: &mut Part, first: usize, results: &[Sampled]) -> Result<usize, Error> {
        let (slot, mut taken) = (&mut self.running[part.index], 0);
        while part.tokens.get(taken).is_some_and(|&token| slot.expects(token)) {
            deliver(&mut self.runner, slot, first + taken, &results[taken..=taken])?;
            taken += 1;
        }
        if let (Some(states), Some(spare)) = (&mut slot.states, taken.checked_sub(2)) {
            std::mem::swap(&mut states.live, &mut part.spares[spare]);
        }
        self.counts.guessed_tokens += part.tokens.len().saturating_sub(part.known) as u64;
        self.counts.accepted_tokens += taken.saturating_sub(part.known) as u64;
        Ok(taken)
    }
}
