//! Places buffers in the scratch, sharing bytes between those whose lives do not overlap.

use std::ops::Range;

use crate::access::accesses;
use crate::tile::overlap;
use crate::{Buffer, Plan, Resource};

const ALIGN: usize = 256;

/// Phases for which a decode buffer stays reserved after its last use. Reusing it sooner would tie
/// together tasks that can otherwise hand over head by head.
const DECODE_REST: usize = 3;

/// Puts `buffer` at the lowest offset that is clear of `taken`, which is sorted by start, and returns its bytes.
pub(crate) fn first_fit<'a>(buffer: &mut Buffer, taken: impl IntoIterator<Item = &'a Range<usize>>) -> Range<usize> {
    let size = buffer.bytes().next_multiple_of(ALIGN);
    buffer.offset =
        taken.into_iter().fold(0, |at, bytes| if overlap(&(at..at + size), bytes) { bytes.end } else { at });
    buffer.offset..buffer.offset + size
}

/// First fit, in order of creation. Only the main lane touches buffers, so rank order is their order of use.
pub(crate) fn place_buffers(plan: &mut Plan) {
    let rest = if plan.target.decode { DECODE_REST } else { 0 };
    let mut lives = vec![None::<Range<usize>>; plan.buffers.len()];
    let steps = plan.phases().enumerate().flat_map(|(index, steps)| steps.map(move |step| (index, step)));
    for (index, step) in steps {
        let step = &plan.steps[step];
        for access in plan.whole_tiles(step).iter().flat_map(|tile| accesses(plan, step, tile)) {
            if let Resource::Buffer(buffer) = access.resource {
                lives[buffer.index()].get_or_insert(index..index).end = index + 1 + rest;
            }
        }
    }

    if !plan.target.decode {
        // The residual is the first buffer. The head may run over it several times (see `Backend::score`).
        lives[0] = Some(0..usize::MAX);
    }

    plan.scratch_bytes = plan.scratch_bytes.max(place_by_lives(&mut plan.buffers, lives));
}

/// Returns the bytes of the scratch.
pub(crate) fn place_by_lives(buffers: &mut [Buffer], lives: Vec<Option<Range<usize>>>) -> usize {
    let mut placed: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    for (buffer, life) in buffers.iter_mut().zip(lives) {
        let life = life.expect("every buffer is used");
        let mut taken: Vec<_> = placed.iter().filter(|(other, _)| overlap(other, &life)).map(|(_, at)| at).collect();
        taken.sort_by_key(|bytes| bytes.start);
        let bytes = first_fit(buffer, taken);
        placed.push((life, bytes));
    }
    placed.iter().map(|(_, bytes)| bytes.end).max().unwrap_or(0)
}
