//! A step whose draft tokens an MTP layer guesses, once they have their pages and states.

use std::time::{Duration, Instant};

use soliton_graph::Sampled;
use soliton_plan::{Backend, DecodeRow, Launch};

use super::Scheduler;
use super::decode::Part;
use crate::Error;
use crate::job::Reply;
use crate::slot::OwnedRows;
use crate::speculation::GuessHead;

/// One launch guesses for all, so each gets as many as the one that has pages for the fewest. Says whether any do.
pub(super) fn even_out_guesses(parts: &mut [Part]) -> bool {
    parts.iter_mut().for_each(|part| part.awaits_guesses &= part.tokens.len() > 1);
    let Some(rows) = guessing(parts).map(|part| part.tokens.len()).min() else { return false };
    parts.iter_mut().filter(|part| part.awaits_guesses).for_each(|part| part.tokens.truncate(rows));
    true
}

fn guessing(parts: &[Part]) -> impl Iterator<Item = &Part> {
    parts.iter().filter(|part| part.awaits_guesses)
}

impl<B: Backend> Scheduler<B> {
    /// The rows of the draft's launch, its steps and its head.
    fn draft_launch(&self, parts: &[Part]) -> (Vec<OwnedRows>, usize, GuessHead) {
        let slots = || guessing(parts).map(|part| &self.running[part.index]);
        let head =
            self.speculator.fixed_head.unwrap_or_else(|| GuessHead::after(slots().map(|slot| slot.history.tokens())));
        let steps = guessing(parts).next().map_or(0, |part| part.tokens.len() - 1);
        (slots().map(|slot| slot.guessing_row()).collect(), steps, head)
    }

    /// A grammar's masks come from the host, so if any sequence has one, the guesses come to the host first. Returns how
    /// long they took.
    pub(super) fn guess_for_grammars(&mut self, parts: &mut [Part]) -> Result<Duration, Error> {
        if !guessing(parts).any(|part| self.running[part.index].job().reply().is_some_and(Reply::is_guided)) {
            return Ok(Duration::ZERO);
        }
        let start = Instant::now();
        let (owned, steps, head) = self.draft_launch(parts);
        let rows: Vec<_> = owned.iter().flat_map(OwnedRows::borrow).collect();
        let all = self.runner.guess(&Launch { rows: &rows, steps }, head)?;
        for (part, mut guesses) in parts.iter_mut().filter(|part| part.awaits_guesses).zip(all) {
            let slot = &mut self.running[part.index];
            let (position, reply) = (slot.history.len(), slot.reply_mut());
            reply.record.note_guesses(&guesses, position);
            reply.guide_draft_tokens(&mut guesses, self.runner.graph.vocab());
            part.tokens.splice(1.., guesses);
            part.awaits_guesses = false;
        }
        Ok(start.elapsed())
    }

    /// Returns the results of `rows`, and how long the round took. The parts get their guesses.
    pub(super) fn guess_and_check(
        &mut self,
        parts: &mut [Part],
        rows: &[DecodeRow<'_>],
    ) -> Result<(Vec<Sampled>, Duration), Error> {
        let (mut checks, mut end) = (Vec::new(), 0);
        for part in parts.iter() {
            checks.extend(part.awaits_guesses.then(|| end + 1..end + part.tokens.len()));
            end += part.tokens.len();
        }
        let (owned, steps, head) = self.draft_launch(parts);
        let drafting: Vec<_> = owned.iter().flat_map(OwnedRows::borrow).collect();
        let (checked, elapsed) = self.runner.check_guesses((Launch { rows: &drafting, steps }, head, &checks), rows)?;
        let (tokens, results): (Vec<_>, _) = checked.into_iter().unzip();
        for (part, checking) in parts.iter_mut().filter(|part| part.awaits_guesses).zip(checks) {
            part.tokens[1..].copy_from_slice(&tokens[checking]);
            let slot = &mut self.running[part.index];
            let position = slot.history.len();
            slot.reply_mut().record.note_guesses(&part.tokens[1..], position);
        }
        Ok((results, elapsed))
    }
}
