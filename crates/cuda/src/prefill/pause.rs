//! Keeps the host only a little ahead of the GPU, so that a chunk can pause soon after it is asked to.

use soliton_plan::{Error, Pause};

use crate::device::{Device, Event};

/// The pieces that a chunk is queued in. One or two are in flight, so it pauses within a sixteenth of its time.
const PIECES: usize = 32;

pub struct Pacer<'a> {
    device: &'a Device,
    pause: Pause<'a>,
    piece_steps: usize,
    /// The end of the piece before the one that is being queued.
    earlier: Option<Event>,
}

impl<'a> Pacer<'a> {
    pub fn new(device: &'a Device, pause: Pause<'a>, steps: usize) -> Self {
        Self { device, pause, piece_steps: steps.div_ceil(PIECES), earlier: None }
    }

    /// Whether to pause before `step`. No step leaves anything in the workspace for a later one.
    pub fn pauses_before(&mut self, step: usize) -> Result<bool, Error> {
        if step <= self.pause.from || !step.is_multiple_of(self.piece_steps) {
            return Ok(false);
        }
        if let Some(earlier) = self.earlier.replace(Event::record(self.device)?) {
            earlier.wait()?;
        }
        Ok((self.pause.is_wanted)())
    }
}
