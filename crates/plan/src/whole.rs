//! What the plans of training and of encoders share: steps that are launched whole, one after another.

use crate::values::Contents;
use crate::{Access, Buffer, BufferId, COLUMN_GROUP, Event, EventId, Lane, Node, Resource, Schedule, Violation, Wait};

/// Some columns of a buffer. `column` is a multiple of [`COLUMN_GROUP`](crate::COLUMN_GROUP). A step that writes a
/// view also writes zeros up to the next such multiple, so readers may take whole groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    pub column: usize,
    pub width: usize,
}

/// What a step reads and writes of the scratch.
pub(crate) struct Touched {
    /// What must hold a value when the step starts.
    pub reads: Vec<View>,
    pub writes: Vec<View>,
}

/// Checks the steps' order with the common verifier, and then that every read finds what was written for it.
pub(crate) fn verify(buffers: &[Buffer], steps: &[Touched]) -> Result<(), Violation> {
    let schedule = schedule(buffers, steps);
    crate::verify(&schedule)?;
    let mut contents = Contents::new(&schedule.extents);
    schedule.nodes.iter().enumerate().try_for_each(|(rank, node)| contents.step(rank, &node.accesses))
}

/// Each step follows the one before, and a batch takes the place of a token.
fn schedule(buffers: &[Buffer], steps: &[Touched]) -> Schedule {
    let node = |(rank, touched): (usize, &Touched)| {
        let access = |view: &View, write| Access {
            expert_slot: None,
            resource: Resource::Buffer(view.buffer),
            rows: 0..buffers[view.buffer.index()].rows,
            columns: view.column..(view.column + view.width).next_multiple_of(COLUMN_GROUP),
            write,
        };
        let reads = touched.reads.iter().map(|view| access(view, false));
        let before = EventId::from_index((rank + steps.len() - 1) % steps.len());
        Node {
            lane: Lane::MAIN,
            waits: vec![Wait { event: before, previous_token: rank == 0 }],
            signals: vec![EventId::from_index(rank)],
            accesses: reads.chain(touched.writes.iter().map(|view| access(view, true))).collect(),
            prefetches: Vec::new(),
            load_after: None,
            commits: rank + 1 == steps.len(),
        }
    };
    Schedule {
        nodes: steps.iter().enumerate().map(node).collect(),
        events: vec![Event { threshold: 1 }; steps.len()],
        extents: buffers.iter().map(|buffer| buffer.offset..buffer.offset + buffer.bytes()).collect(),
    }
}
