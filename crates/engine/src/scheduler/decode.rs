//! One decode launch. Either each sequence has one row, for several steps, or there is one step, in which a
//! sequence may have several rows: tokens that it replays, or draft tokens that it verifies.

use std::iter::repeat_n;
use std::ops::ControlFlow;
use std::time::Duration;

use soliton_graph::{Sampled, TokenId};
use soliton_plan::{Backend, DecodeRow, Launch, Mode, Split, StateId};

use super::guesses::even_out_guesses;
use super::{Scheduler, deliver};
use crate::Error;
use crate::history::Arithmetic;
use crate::job::Kind;
use crate::slot::OwnedRows;
use crate::speculation::{Launched, MAX_DRAFT_TOKENS};

/// Requests join and leave between launches, so launches are short; the device idles between them,
/// so they are no shorter than this.
const LAUNCH_TIME: Duration = Duration::from_millis(50);

/// The same for a server, whose next request may need only a few milliseconds of prefill.
const SERVING_LAUNCH_TIME: Duration = Duration::from_millis(12);

/// The most rows after its first that a sequence with a recurrent state has, since each needs a state.
const MAX_SPARES: usize = 7;

/// One sequence's part in a launch.
pub(super) struct Part {
    /// In `running`.
    pub index: usize,
    /// One for each row. Those from `known` on are draft tokens.
    pub tokens: Vec<TokenId>,
    known: usize,
    /// Whether those only hold places for the MTP layer's guesses.
    pub awaits_guesses: bool,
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
            Part { index, known: tokens.len(), tokens, awaits_guesses: false, spares: Vec::new() }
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
                let adapted = parts.iter().any(|part| self.running[part.index].history.adapter.is_some());
                room = self.runner.ready_rows(rows, rows + room, adapted) - rows;
                self.speculator.can_guess = self.runner.can_guess(parts.len());
            }
            let slots = self.running.iter_mut().enumerate();
            let (wanting, mut wants): (Vec<_>, Vec<_>) =
                slots.filter_map(|(index, slot)| Some((index, slot.want(each)?))).unzip();
            steps = self.speculator.propose(&mut wants, parts.len(), room, steps);
            for (index, want) in wanting.into_iter().zip(wants) {
                let at = indices.binary_search(&index).expect("a sequence that wants draft tokens is decoding");
                parts[at].tokens.extend(want.draft_tokens.into_iter().chain(repeat_n(TokenId(0), want.guesses)));
                parts[at].awaits_guesses = want.guesses > 0;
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
        if let Err(error) = self.memory.snapshot_reply(runner, slot) {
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
        parts.iter().for_each(|part| self.running[part.index].state_reached(None));
        let guessed = even_out_guesses(parts);
        let guessing = self.guess_for_grammars(parts)?;
        let rows_of =
            |part: &Part| self.running[part.index].decode_rows(&part.tokens, &part.spares, part.awaits_guesses);
        let owned: Vec<_> = parts.iter().map(rows_of).collect();
        let rows: Vec<_> = owned.iter().flat_map(OwnedRows::borrow).collect();
        let (held, elapsed) = if parts.iter().any(|part| part.awaits_guesses) {
            self.guess_and_check(parts, &rows)?
        } else {
            let Some(ended) = self.run_steps(parts, &rows, steps, split)? else { return Ok(()) };
            ended
        };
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
            guessed,
            elapsed: guessing + elapsed,
        });
        Ok(())
    }

    /// Returns the results of a lone step, since several are taken as they come, and how long the launch took. After
    /// one that ended early there is nothing, since the device may have run steps that were not seen.
    fn run_steps(
        &mut self,
        parts: &[Part],
        rows: &[DecodeRow<'_>],
        steps: usize,
        split: Split,
    ) -> Result<Option<(Vec<Sampled>, Duration)>, Error> {
        let running = &mut self.running;
        let backups: Vec<_> = parts.iter().filter_map(|part| running[part.index].states.as_ref()?.backup()).collect();
        let mut held = Vec::new();
        let (seen, elapsed) = self.runner.decode(&Launch { rows, steps }, split, &backups, &mut |results| {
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
        Ok((seen == steps).then_some((held, elapsed)))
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
