//! Copies of recurrent states, for a sequence itself and for the prefix cache.

use soliton_plan::{Backend, PAGE_POSITIONS, StateId};

use super::Memory;
use crate::Error;
use crate::job::Kind;
use crate::runner::Runner;
use crate::slot::Slot;
use crate::states::{Purpose, States};

/// The fewest tokens from a snapshot to a reply's next one, so that short launches do not each pay for a copy.
const REPLY_SPACING: usize = 32;

/// Where a sequence wants a snapshot of its own, if a chunk that ends at `end` reaches it.
fn own_position(kind: Kind, end: usize) -> Option<usize> {
    (kind != Kind::Once).then_some(end - end % PAGE_POSITIONS)
}

impl Memory {
    /// Finds states for the snapshots that a chunk up to `end` should leave on its way, as far as they can be had.
    pub fn plan_snapshots<B: Backend>(&mut self, runner: &mut Runner<B>, slot: &mut Slot, end: usize) {
        let is_scoring = slot.is_scoring();
        let Some(states) = &mut slot.states else { return };
        self.states.give_back(states.drop_due());
        let first = (slot.cached + 1).next_multiple_of(PAGE_POSITIONS);
        for position in (first..=end).step_by(PAGE_POSITIONS).filter(|_| !is_scoring) {
            let mut state = None;
            if slot.cuts.contains(&position) {
                let found = self.prefixes.find(slot.history.blocks(position));
                let node = found.get(position / PAGE_POSITIONS - 1);
                if node.and_then(|&node| self.prefixes.use_snapshot(node)).is_none() {
                    let is_full = self.prefixes.snapshots() + states.due.len() >= self.fit.cached_states;
                    state = if is_full { None } else { self.spare_state(runner) };
                    // Of a chunk's snapshots, the last is the likeliest to be wanted.
                    state = state.or_else(|| self.prefixes.evict_snapshot());
                    state = state.or_else(|| (!states.due.is_empty()).then(|| states.due.remove(0).1));
                }
            }
            if state.is_none() && own_position(slot.kind, end) == Some(position) {
                state = states.room_for(Purpose::Prompt, position, 1, || self.spare_state(runner));
            }
            states.due.extend(state.map(|state| (position, state)));
        }
    }

    /// Hands out the snapshots of a chunk that has reached `end`, once its pages have been shared.
    pub fn keep_snapshots<B: Backend>(
        &mut self,
        runner: &mut Runner<B>,
        slot: &mut Slot,
        end: usize,
    ) -> Result<(), Error> {
        let Some(states) = &mut slot.states else { return Ok(()) };
        while !states.due.is_empty() {
            let (position, state) = states.due.remove(0);
            let node = slot.tables.shared.get(position / PAGE_POSITIONS - 1);
            let is_own = own_position(slot.kind, end) == Some(position);
            match node.filter(|&&node| slot.cuts.contains(&position) && !self.prefixes.has_snapshot(node)) {
                Some(&node) => {
                    let copied =
                        if is_own { self.copy(runner, states, Purpose::Prompt, (position, state), 1) } else { Ok(()) };
                    self.prefixes.keep_snapshot(node, state);
                    if self.prefixes.snapshots() > self.fit.cached_states {
                        self.states.give_back(self.prefixes.evict_snapshot());
                    }
                    copied?;
                }
                None if is_own => states.keep(Purpose::Prompt, position, state),
                None => self.states.give_back([state]),
            }
        }
        Ok(())
    }

    /// Keeps a copy of a sequence's state before a launch, if one is due and fits.
    pub fn snapshot_reply<B: Backend>(&mut self, runner: &mut Runner<B>, slot: &mut Slot) -> Result<(), Error> {
        let spacing = match slot.kind {
            Kind::Once => return Ok(()),
            Kind::Lasting => REPLY_SPACING,
            // A state that has seen a draft token may be of no use.
            Kind::Draft if slot.cached > slot.job().first + 1 => return Ok(()),
            Kind::Draft => 1,
        };
        let Some(states) = slot.states.as_mut().filter(|states| states.seen == Some(slot.cached)) else {
            return Ok(());
        };
        self.copy(runner, states, Purpose::Reply, (slot.cached, states.live), spacing)
    }

    fn copy<B: Backend>(
        &mut self,
        runner: &mut Runner<B>,
        states: &mut States,
        purpose: Purpose,
        (position, from): (usize, StateId),
        spacing: usize,
    ) -> Result<(), Error> {
        if let Some(copy) = states.room_for(purpose, position, spacing, || self.spare_state(runner)) {
            runner.copy_state(from, copy).inspect_err(|_| self.states.give_back([copy]))?;
            states.keep(purpose, position, copy);
        }
        Ok(())
    }
}
