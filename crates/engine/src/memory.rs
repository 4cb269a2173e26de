//! Hands out pages and recurrent states, and moves them between sequences and the prefix cache.

mod snapshots;

use std::collections::HashSet;
use std::ops::Range;

use soliton_plan::{Backend, MAX_DECODE_ROWS, PAGE_POSITIONS, PageId, StateId};

use crate::error::size;
use crate::history::Arithmetic;
use crate::pool::Pool;
use crate::prefix::{NodeId, Pages, Prefixes};
use crate::runner::Runner;
use crate::slot::Slot;
use crate::states::{self, States};
use crate::tables::PageTables;
use crate::{Error, Fit, Geometry, Stats};

/// What a sequence needs in order to grow.
struct Demand {
    /// The blocks that lack each kind of page.
    global: Range<usize>,
    windowed: Range<usize>,
    /// In pages: those to take, and those that must still be there to take afterwards.
    missing: usize,
    headroom: usize,
}

pub(crate) struct Memory {
    pages: Pool<PageId>,
    states: Pool<StateId>,
    prefixes: Prefixes,
    fit: Fit,
    geometry: Geometry,
}

impl Memory {
    pub fn new(fit: Fit) -> Self {
        let (pages, states) = (Pool::new(fit.pages, PageId::from_index), Pool::new(fit.states, StateId::from_index));
        Self { pages, states, prefixes: Prefixes::default(), fit, geometry: fit.footprint.geometry }
    }

    pub fn stats(&self, rest: Stats) -> Stats {
        let (pages_cached, states_cached) = (self.prefixes.unused(), self.prefixes.snapshots());
        Stats {
            pages_in_use: self.pages.in_use() - pages_cached,
            pages_cached,
            pages_total: self.fit.pages,
            cache_bytes: self.pages.existing() as u64 * self.fit.footprint.page,
            states_in_use: self.states.in_use() - states_cached,
            states_cached,
            state_bytes: self.states.existing() as u64 * self.fit.footprint.state,
            ..rest
        }
    }

    /// The part of the pools' budget that the device still has.
    pub fn unallocated_bytes(&self) -> u64 {
        let Fit { pages, states, footprint, .. } = self.fit;
        (pages - self.pages.existing()) as u64 * footprint.page
            + (states - self.states.existing()) as u64 * footprint.state
    }

    /// Gives a sequence global pages for `positions`, and windowed ones for as many of them as one run can reach.
    /// `others` sequences must each be able to have another block afterwards, and this one its whole window.
    pub fn extend<B: Backend>(
        &mut self,
        runner: &mut Runner<B>,
        slot: &mut Slot,
        positions: usize,
        others: usize,
    ) -> Result<(), Error> {
        self.slide(slot);
        let Demand { global, windowed, missing, headroom } = self.demand(slot, positions, others);
        let mut pages = self.take_pages(runner, missing, headroom, positions)?.into_iter();
        let mut fill = |entries: &mut [PageId]| entries.fill_with(|| pages.next().expect("they were counted"));
        let tables = &mut slot.tables;
        tables.resize(global.end);
        tables.window.end = windowed.end;
        global.for_each(|block| fill(tables.global(block)));
        windowed.for_each(|block| fill(tables.windowed(block)));
        Ok(())
    }

    fn demand(&self, slot: &Slot, positions: usize, others: usize) -> Demand {
        let (geometry, tables) = (self.geometry, &slot.tables);
        let reach = positions.min(slot.cached + self.fit.chunk.max(MAX_DECODE_ROWS));
        let global = tables.blocks()..positions.div_ceil(PAGE_POSITIONS).max(tables.blocks());
        let windowed = tables.window.end..reach.div_ceil(PAGE_POSITIONS).max(tables.window.end);
        let missing = global.len() * geometry.global + windowed.len() * geometry.windowed;
        let held = global.end * geometry.global + (windowed.end - tables.window.start) * geometry.windowed;
        let headroom = match others {
            0 => 0,
            _ => others * geometry.groups() + geometry.pages(positions, self.fit.chunk).saturating_sub(held),
        };
        Demand { global, windowed, missing, headroom }
    }

    /// Whether [`Self::extend`] would find its pages if only the `running` sequences kept theirs.
    pub fn would_fit_beside(&self, running: &[Slot], slot: &Slot, positions: usize, others: usize) -> bool {
        let Demand { missing, headroom, .. } = self.demand(slot, positions, others);
        pages_of(running.iter().chain([slot])) + missing + headroom <= self.fit.pages
    }

    /// False only if that would be false too, once the sequence had its cached prefix.
    pub fn might_fit_beside(&self, running: &[Slot], slot: &Slot, others: usize) -> bool {
        let missing = self.uncached_rows(slot) / PAGE_POSITIONS * self.geometry.global;
        pages_of(running.iter()) + missing + others * self.geometry.groups() <= self.fit.pages
    }

    /// Takes `missing` pages, if `headroom` more could still be had afterwards.
    fn take_pages<B: Backend>(
        &mut self,
        runner: &mut Runner<B>,
        missing: usize,
        headroom: usize,
        positions: usize,
    ) -> Result<Vec<PageId>, Error> {
        if missing == 0 {
            return Ok(Vec::new());
        }
        let mut refusal = None;
        while missing + headroom <= self.fit.pages - self.pages.in_use() + self.prefixes.unused() {
            let grow = |pages| runner.grow_cache(pages).map_err(|error| refusal = Some(error)).is_ok();
            if let Some(pages) = self.pages.take(missing, grow) {
                return Ok(pages);
            }
            let unused = self.prefixes.unused();
            if unused == 0 {
                break;
            }
            self.trim(unused.saturating_sub(self.pages.shortfall(missing)));
        }
        Err(refusal.unwrap_or_else(|| {
            let bytes = size(self.fit.pages as u64 * self.fit.footprint.page);
            Error::OutOfMemory(format!("the cache of {bytes} has no room for {positions} tokens; lower --context"))
        }))
    }

    /// Gives a sequence the states without which it cannot run.
    pub fn give_states<B: Backend>(&mut self, runner: &mut Runner<B>, slot: &mut Slot) -> Result<(), Error> {
        if self.fit.states > 0 && slot.states.is_none() {
            slot.states = Some(States::new(&self.take_states(runner, states::required(runner.has_helper()))?));
        }
        Ok(())
    }

    fn take_states<B: Backend>(&mut self, runner: &mut Runner<B>, count: usize) -> Result<Vec<StateId>, Error> {
        let mut refusal = None;
        loop {
            let grow = |states| runner.grow_states(states).map_err(|error| refusal = Some(error)).is_ok();
            if let Some(states) = self.states.take(count, grow) {
                return Ok(states);
            }
            let Some(freed) = self.prefixes.evict_snapshot() else { break };
            self.states.give_back([freed]);
        }
        Err(refusal.unwrap_or_else(|| {
            let bytes = size(self.fit.states as u64 * self.fit.footprint.state);
            Error::OutOfMemory(format!("the {bytes} for recurrent states is full; lower --context"))
        }))
    }

    /// A state that would only save time, if one can be had.
    pub fn spare_state<B: Backend>(&mut self, runner: &mut Runner<B>) -> Option<StateId> {
        self.take_states(runner, 1).ok()?.pop()
    }

    pub fn free_states(&mut self, states: Vec<StateId>) {
        self.states.give_back(states);
    }

    /// Takes back the windowed pages that a sequence has left behind.
    fn slide(&mut self, slot: &mut Slot) {
        let first = self.geometry.first_kept(slot.cached).max(slot.tables.window.start);
        if first > slot.tables.window.start {
            (slot.tables.window.start..first).for_each(|block| self.drop_windowed(&mut slot.tables, block));
            slot.tables.window.start = first;
            self.trim(self.fit.cached_pages);
        }
    }

    fn drop_windowed(&mut self, tables: &mut PageTables, block: usize) {
        match self.lender(tables, block) {
            Some(node) => self.prefixes.release(node, Pages::Windowed),
            None => self.pages.give_back(tables.windowed(block).iter().copied()),
        }
        tables.windowed(block).fill(PageId::NONE);
    }

    /// The node that a block's windowed pages belong to, if any does.
    fn lender(&self, tables: &mut PageTables, block: usize) -> Option<NodeId> {
        let node = *tables.shared.get(block)?;
        let pages = self.prefixes.pages(node, Pages::Windowed);
        (!pages.is_empty() && pages == tables.windowed(block)).then_some(node)
    }

    /// Takes back the pages past a sequence's cached rows, and those behind its window.
    pub fn shrink(&mut self, slot: &mut Slot) {
        let (kept, tables) = (slot.cached.div_ceil(PAGE_POSITIONS), &mut slot.tables);
        for block in (kept..tables.blocks()).rev() {
            if tables.window.contains(&block) {
                self.drop_windowed(tables, block);
            }
            match tables.shared.get(block) {
                Some(&node) => self.prefixes.release(node, Pages::Global),
                None => self.pages.give_back(tables.global(block).iter().copied()),
            }
        }
        tables.resize(kept);
        tables.shared.truncate(kept);
        tables.window = tables.window.start.min(kept)..kept;
        self.slide(slot);
        self.trim(self.fit.cached_pages);
    }

    /// Takes back all that a sequence has.
    pub fn release(&mut self, slot: &mut Slot) {
        slot.cached = 0;
        self.shrink(slot);
        self.states.give_back(slot.states.take().map(States::into_all).unwrap_or_default());
    }

    /// Evicts pages that only the prefix cache holds, until there are at most `most`. With 0, nodes that have no
    /// pages go too.
    pub fn trim(&mut self, most: usize) {
        while (self.prefixes.unused() > most || most == 0)
            && let Some((pages, snapshot)) = self.prefixes.evict()
        {
            self.pages.give_back(pages);
            self.states.give_back(snapshot);
        }
    }

    /// Moves a sequence on to the end of the longest prefix that is cached, and chooses where it should leave
    /// snapshots and windows. It must have its states.
    pub fn attach<B: Backend>(&mut self, runner: &mut Runner<B>, slot: &mut Slot) -> Result<(), Error> {
        if self.fit.cached_pages == 0 {
            return Ok(());
        }
        let usable = slot.history.run_of(Arithmetic::Prefill, 0..slot.job().rows.start);
        let mut found = self.prefixes.find(slot.history.blocks(usable));
        let marks = slot.job().reply().map_or(&[][..], |reply| &reply.marks);
        slot.cuts = cuts(marks, found.len() * PAGE_POSITIONS, usable);
        // Windows that this prompt would leave if it were computed are the last to be evicted.
        for (block, &node) in found.iter().enumerate().rev() {
            if self.is_behind_a_cut(&slot.cuts, block) && self.has_window(node) {
                self.prefixes.hold(node, Pages::Windowed);
                self.prefixes.release(node, Pages::Windowed);
            }
        }
        let (blocks, window_start) = self.resumable(&found, slot.states.is_some());
        found.truncate(blocks);
        let position = found.len() * PAGE_POSITIONS;
        if position <= slot.cached {
            return Ok(());
        }
        if let (Some(snapshot), Some(states)) = (self.prefixes.use_snapshot(found[found.len() - 1]), &mut slot.states) {
            states.seen = None;
            runner.copy_state(snapshot, states.live)?;
            states.seen = Some(position);
        }
        let mut tables = PageTables::new(self.geometry);
        tables.resize(blocks);
        tables.window = window_start..blocks;
        for (block, &node) in found.iter().enumerate() {
            self.prefixes.hold(node, Pages::Global);
            tables.global(block).copy_from_slice(self.prefixes.pages(node, Pages::Global));
            if block >= window_start && self.has_window(node) {
                self.prefixes.hold(node, Pages::Windowed);
                tables.windowed(block).copy_from_slice(self.prefixes.pages(node, Pages::Windowed));
            }
        }
        tables.shared = found;
        slot.cached = 0;
        self.shrink(slot);
        slot.cached = position;
        slot.tables = tables;
        Ok(())
    }

    /// The rows that a waiting sequence would have to compute, after what it and the prefix cache have.
    pub fn uncached_rows(&self, slot: &Slot) -> usize {
        let usable = slot.history.run_of(Arithmetic::Prefill, 0..slot.job().rows.start);
        let found = self.prefixes.find(slot.history.blocks(usable));
        let (blocks, _) = self.resumable(&found, self.fit.states > 0);
        slot.history.len() - slot.cached.max(blocks * PAGE_POSITIONS)
    }

    fn has_window(&self, node: NodeId) -> bool {
        !self.prefixes.pages(node, Pages::Windowed).is_empty()
    }

    /// The most of the `found` blocks that a sequence can go on from, and the first of them whose windowed pages it takes.
    fn resumable(&self, found: &[NodeId], needs_snapshot: bool) -> (usize, usize) {
        // Where the latest unbroken run of windowed pages starts.
        let mut unbroken = 0;
        let mut best = (0, 0);
        for (block, &node) in found.iter().enumerate() {
            if self.geometry.windowed > 0 && !self.has_window(node) {
                unbroken = block + 1;
            }
            let end = (block + 1) * PAGE_POSITIONS;
            if unbroken <= self.geometry.first_needed(end) && (!needs_snapshot || self.prefixes.has_snapshot(node)) {
                best = (block + 1, unbroken.max(self.geometry.first_kept(end)));
            }
        }
        best
    }

    /// Whether a sequence that went on from one of `cuts` would keep a block's windowed pages.
    fn is_behind_a_cut(&self, cuts: &[usize], block: usize) -> bool {
        let keeps = |&cut: &usize| (self.geometry.first_kept(cut)..cut / PAGE_POSITIONS).contains(&block);
        self.geometry.windowed > 0 && cuts.iter().any(keeps)
    }

    /// After a chunk, gives the prefix cache the full blocks among the first `prompt` tokens, and any windows that it wants.
    pub fn share(&mut self, slot: &mut Slot, prompt: usize) {
        if self.fit.cached_pages == 0 {
            return;
        }
        let tables = &mut slot.tables;
        let start = tables.shared.len() * PAGE_POSITIONS;
        let appended = slot.history.run_of(Arithmetic::Prefill, start..slot.cached.min(prompt).max(start));
        for block in tables.shared.len()..(start + appended) / PAGE_POSITIONS {
            let node = self.prefixes.node_for(tables.shared.last().copied(), slot.history.block(block));
            self.pages.give_back(self.prefixes.offer(node, Pages::Global, tables.global(block)));
            tables.shared.push(node);
        }
        for block in tables.window.start..tables.shared.len() {
            if self.is_behind_a_cut(&slot.cuts, block) && self.lender(tables, block).is_none() {
                self.pages.give_back(self.prefixes.offer(
                    tables.shared[block],
                    Pages::Windowed,
                    tables.windowed(block),
                ));
            }
        }
    }
}

fn pages_of<'a>(slots: impl Iterator<Item = &'a Slot>) -> usize {
    let entries = slots.flat_map(|slot| slot.tables.entries());
    entries.filter(|&&page| page != PageId::NONE).collect::<HashSet<_>>().len()
}

/// Where later prompts are likely to part from one whose first `usable` tokens can be shared: after its first
/// message, before its last two, at its end, and where it `parted` from earlier ones.
fn cuts(marks: &[usize], parted: usize, usable: usize) -> Vec<usize> {
    let first = marks.iter().find(|&&mark| mark > 0);
    let points = marks.iter().rev().take(2).chain(first).copied().chain([parted, usable]);
    points.map(|point| point.min(usable) / PAGE_POSITIONS * PAGE_POSITIONS).collect()
}
