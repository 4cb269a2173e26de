//! Sequences' recurrent states, in f32.
//!
//! A state holds each recurrence in turn. First comes its history: for each vector of channels, their last
//! [`HISTORY`] inputs, the oldest first. Then comes its memory: for each value head, and each vector of that
//! head's dimensions, a line for each key dimension. Padding stays zero. With an MTP layer, two hidden states
//! follow: the model's, and the guesses'.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use soliton_graph::{Graph, MAX_TAPS, Recurrence, RecurrenceId};
use soliton_plan::{Error, StateId};

use crate::error::misuse;
use crate::input::Input;
use crate::memory::Region;
use crate::simd::{LANES, Line};

/// The inputs that a convolution keeps.
pub const HISTORY: usize = MAX_TAPS - 1;

pub struct States {
    /// Each recurrence's shape, and its offset in a state in lines.
    recurrences: Vec<(Recurrence, usize)>,
    /// Of each hidden state.
    hidden_lines: usize,
    /// Of one state.
    lines: usize,
    /// Each state's region, and its offset there in lines. No state ever moves.
    states: Vec<(Arc<Region>, usize)>,
}

fn history_lines(shape: Recurrence) -> usize {
    shape.channels().div_ceil(LANES) * HISTORY
}

fn head_lines(shape: Recurrence) -> usize {
    shape.value_dim.div_ceil(LANES) * shape.key_dim
}

/// The lines of `span`, if each vector of it has `each`.
fn lines_of(span: &Range<usize>, each: usize, from: usize) -> Range<usize> {
    assert!(span.start.is_multiple_of(LANES), "tiles start on whole vectors");
    from + span.start / LANES * each..from + span.end.div_ceil(LANES) * each
}

impl States {
    pub fn new(graph: &Graph) -> Self {
        let hidden_lines = graph.hidden_width().div_ceil(LANES);
        let mut states = Self { recurrences: Vec::new(), hidden_lines, lines: 0, states: Vec::new() };
        for &shape in graph.recurrences() {
            states.recurrences.push((shape, states.lines));
            states.lines += history_lines(shape) + shape.value_heads * head_lines(shape);
        }
        states.lines += 2 * hidden_lines;
        states
    }

    pub fn state_bytes(&self) -> usize {
        self.lines * size_of::<Line>()
    }

    pub fn grow(&mut self, states: usize) -> Result<(), Error> {
        let added = states.saturating_sub(self.states.len());
        if added > 0 && self.lines > 0 {
            let region = Arc::new(Region::new(added.saturating_mul(self.state_bytes()), "recurrent states")?);
            self.states.extend((0..added).map(|state| (Arc::clone(&region), state * self.lines)));
        }
        Ok(())
    }

    pub fn copy(&mut self, from: StateId, to: StateId) -> Result<(), Error> {
        if self.lines == 0 {
            return Ok(());
        }
        if let Some(missing) = [from, to].into_iter().find(|state| state.index() >= self.states.len()) {
            return Err(misuse(format!("there is no recurrent state {}", missing.0)));
        }
        // SAFETY: `address` checks the bounds, and the borrow is exclusive.
        unsafe { ptr::copy(self.address(from, 0..self.lines), self.address(to, 0..self.lines), self.lines) };
        Ok(())
    }

    fn address(&self, state: StateId, lines: Range<usize>) -> *mut Line {
        assert!(lines.end <= self.lines);
        let (region, first) = &self.states[state.index()];
        region.address((first + lines.start) * size_of::<Line>()..(first + lines.end) * size_of::<Line>()).cast()
    }

    /// Of the first state, if the graph has a recurrence.
    #[cfg(test)]
    pub fn start(&self) -> *mut Line {
        if self.lines == 0 { ptr::dangling_mut() } else { self.address(StateId(0), 0..0) }
    }

    /// The model's hidden state, or that of the `guesses`.
    pub fn hidden(&self, guesses: bool) -> Piece<'_> {
        let end = if guesses { self.lines } else { self.lines - self.hidden_lines };
        Piece { states: self, lines: end - self.hidden_lines..end }
    }

    /// The history of some of a convolution's channels.
    pub fn history(&self, id: RecurrenceId, channels: &Range<usize>) -> Piece<'_> {
        Piece { states: self, lines: lines_of(channels, HISTORY, self.recurrences[id.index()].1) }
    }

    /// The memory of some of a value head's dimensions.
    pub fn memory(&self, id: RecurrenceId, head: usize, dimensions: &Range<usize>) -> Piece<'_> {
        let (shape, first) = self.recurrences[id.index()];
        let from = first + history_lines(shape) + head * head_lines(shape);
        Piece { states: self, lines: lines_of(dimensions, shape.key_dim, from) }
    }
}

/// The same lines of every state.
pub struct Piece<'a> {
    states: &'a States,
    pub lines: Range<usize>,
}

impl<'a> Piece<'a> {
    /// The numbers of one state, as they are.
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes them while the slice is in use.
    pub unsafe fn of(&self, state: StateId) -> &'a mut [f32] {
        let start = self.states.address(state, self.lines.clone());
        // SAFETY: `address` checks the bounds, any bits are floats, and the caller has these to itself.
        unsafe { slice::from_raw_parts_mut(start.cast(), self.lines.len() * LANES) }
    }

    /// The lines of a row's state, ready to take it. At position 0, they are cleared.
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes them, or those that it goes on from, while the slice is in use.
    pub unsafe fn open(&self, &Input { state, before, position, .. }: &Input<'_>) -> &'a mut [Line] {
        let start = self.states.address(state, self.lines.clone());
        if let Some(before) = before {
            // SAFETY: `address` checks the bounds, and the caller has both to itself.
            unsafe { ptr::copy(self.states.address(before, self.lines.clone()), start, self.lines.len()) };
        }
        // SAFETY: `address` checks the bounds, any bits are a `Line`, and the caller has these to itself.
        let lines = unsafe { slice::from_raw_parts_mut(start, self.lines.len()) };
        if position == 0 {
            bytemuck::fill_zeroes(lines);
        }
        lines
    }
}
