//! Which sequences run, and which give way when memory is short.
//!
//! The last job to start is the first to give way. So the first can always have the whole cache, and finishes.

use soliton_plan::Backend;

use super::Scheduler;
use crate::Error;
use crate::history::Arithmetic;
use crate::slot::Slot;
use crate::states::States;

/// A prompt passes others only if each of them has this many times its rows left.
const PASSING_RATIO: usize = 4;

/// How far down the queue such a prompt is looked for, since each look reads a whole prompt.
const PASSING_DEPTH: usize = 16;

impl<B: Backend> Scheduler<B> {
    pub(super) fn admit(&mut self) {
        while let Some(place) = self.next_to_start()
            && let Some(mut slot) = self.waiting.remove(place)
        {
            match self.allocate(&mut slot) {
                Ok(()) => {
                    if slot.job().started.set(slot.cached).is_ok() {
                        self.counts.cached_tokens += slot.cached as u64;
                    }
                    slot.paused = None;
                    self.running.push(slot);
                }
                Err(Error::OutOfMemory(_)) if !self.running.is_empty() => return self.waiting.insert(place, slot),
                Err(error) => {
                    slot.fail(self.judge(error));
                    self.put_away(slot);
                }
            }
        }
    }

    /// Jobs start in order, and a prompt waits for the one before, whose pages it may then share. Only while it does
    /// can a much shorter one pass, so no job waits for ever. While a swap waits, only jobs that began on the old
    /// weights go on.
    fn next_to_start(&self) -> Option<usize> {
        let may_start = |slot: &Slot| self.swaps.is_empty() || slot.job().started.get().is_some();
        let first = self.waiting.front().filter(|slot| may_start(slot) && self.running.len() < self.max_batch)?;
        let prefills = |slot: &&Slot| slot.next() == Some(Arithmetic::Prefill);
        let left = self.running.iter().filter(prefills).map(|slot| slot.history.len() - slot.cached).min();
        let Some(mut shortest) = left.filter(|_| prefills(&first)) else { return Some(0) };
        for (place, slot) in self.waiting.iter().enumerate().take(PASSING_DEPTH) {
            let rows = self.memory.uncached_rows(slot).max(1);
            if may_start(slot) && PASSING_RATIO * rows <= shortest {
                return Some(place);
            }
            shortest = shortest.min(rows);
        }
        None
    }

    /// Gives a sequence its states, and pages for all the tokens that it has. One more block must be left for each
    /// sequence, or it would soon be preempted.
    fn allocate(&mut self, slot: &mut Slot) -> Result<(), Error> {
        let others = if self.running.is_empty() { 0 } else { self.running.len() + 1 };
        // Taking states can evict too, and comes first.
        if others > 0 && self.fit.states > 0 && !self.memory.might_fit_beside(&self.running, slot, others) {
            return Err(Error::OutOfMemory("the running sequences leave too few pages".into()));
        }
        while let Err(error) = self.memory.give_states(&mut self.runner, slot) {
            if !self.evict() && !self.drop_snapshots() {
                return Err(error);
            }
        }
        self.memory.attach(&mut self.runner, slot)?;
        let positions = slot.history.len();
        while let Err(error) = self.memory.extend(&mut self.runner, slot, positions, others) {
            // Nobody is evicted for a sequence that would have to wait all the same.
            let in_vain = || !self.memory.would_fit_beside(&self.running, slot, positions, others);
            if !self.has_evictable() || in_vain() || !self.evict() {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Gives a running sequence pages for `positions`, and says whether it still runs. No older one is moved.
    pub(super) fn provide(&mut self, index: usize, positions: usize) -> bool {
        while let Some(slot) = self.running.get_mut(index) {
            let Err(error) = self.memory.extend(&mut self.runner, slot, positions, 0) else { return true };
            if self.evict() {
                continue;
            }
            if self.running.len() == 1 || !matches!(error, Error::OutOfMemory(_)) {
                let error = self.judge(error);
                self.running[index].fail(error);
                break;
            }
            let mut youngest = self.running.pop().expect("several are running");
            self.memory.release(&mut youngest);
            self.waiting.push_front(youngest);
            self.counts.preemptions += 1;
        }
        false
    }

    fn has_evictable(&self) -> bool {
        !self.idle.is_empty() || self.waiting.iter().any(Slot::holds_memory)
    }

    /// Takes back all that one sequence has, if any is not running: the same bits can be computed again.
    pub(super) fn evict(&mut self) -> bool {
        let mut idle = self.idle.pop_first().map(|(_, slot)| slot);
        let holder = self.waiting.iter_mut().rfind(|slot| slot.holds_memory());
        idle.as_mut().or(holder).map(|slot| self.memory.release(slot)).is_some()
    }

    /// Snapshots only save time, so running sequences give theirs up for one that could not run otherwise.
    fn drop_snapshots(&mut self) -> bool {
        let all = self.running.iter_mut().filter_map(|slot| slot.states.as_mut());
        let freed = all.map(States::drop_snapshots).find(|freed| !freed.is_empty());
        freed.map(|freed| self.memory.free_states(freed)).is_some()
    }
}
