//! The layout of a sequence's recurrent state: for each recurrence a history and then a memory, all f32.
//!
//! The history is `[MAX_TAPS][history_pitch]`: the convolution's input at position `p` lies in row `p % MAX_TAPS`.
//! The memory is `[value head][value dimension][memory_pitch]`, and its padding is written as zero.
//! With an MTP layer, two hidden states follow the last recurrence: the model's, and the guesses'.

use soliton_graph::{Graph, MAX_TAPS, Recurrence, RecurrenceId};
use soliton_plan::PlanError;

/// Floats from one row of the history to the next.
pub fn history_pitch(shape: Recurrence) -> usize {
    shape.channels().next_multiple_of(8)
}

/// Floats from one value dimension of the memory to the next.
pub fn memory_pitch(shape: Recurrence) -> usize {
    shape.key_dim.next_multiple_of(32)
}

/// A multiple of 128.
pub fn history_bytes(shape: Recurrence) -> usize {
    MAX_TAPS * history_pitch(shape) * size_of::<f32>()
}

pub fn memory_bytes(shape: Recurrence) -> usize {
    shape.value_heads * shape.value_dim * memory_pitch(shape) * size_of::<f32>()
}

pub fn recurrence_bytes(shape: Recurrence) -> usize {
    history_bytes(shape) + memory_bytes(shape)
}

/// Bytes from the state's start.
pub fn history_offset(shape: Recurrence, recurrence: RecurrenceId) -> usize {
    recurrence.index() * recurrence_bytes(shape)
}

pub fn memory_offset(shape: Recurrence, recurrence: RecurrenceId) -> usize {
    history_offset(shape, recurrence) + history_bytes(shape)
}

/// Floats from one hidden state to the next.
pub fn hidden_pitch(graph: &Graph) -> usize {
    graph.hidden_width().next_multiple_of(32)
}

/// Of the model's hidden state, and of the guesses'.
pub fn hidden_offsets(graph: &Graph) -> [usize; 2] {
    let start = graph.recurrences().iter().copied().map(recurrence_bytes).sum();
    [start, start + hidden_pitch(graph) * size_of::<f32>()]
}

pub fn bytes(graph: &Graph) -> usize {
    hidden_offsets(graph)[1] + hidden_pitch(graph) * size_of::<f32>()
}

/// The shape that all of the graph's recurrences have, if it has any.
pub fn shape(graph: &Graph) -> Result<Option<Recurrence>, PlanError> {
    match graph.recurrences() {
        [first, rest @ ..] if rest.iter().any(|shape| shape != first) => Err(PlanError::Unsupported(
            "its recurrent layers differ in shape, and the GPU's kernels take one; run with --device cpu".to_owned(),
        )),
        shapes => Ok(shapes.first().copied()),
    }
}
