//! The rows of a chunk that are a picture's.

use std::ops::Range;

use soliton_plan::{BufferId, Error};

use super::steps::{BoundSequence, Pass};

impl Pass<'_> {
    fn positions(&self) -> Range<usize> {
        self.sequence.position..self.sequence.position + self.rows.len()
    }

    /// Launches a step for each run of rows that are all text, or all of one picture.
    pub fn by_runs(&self, launch: impl Fn(&Self) -> Result<(), Error>) -> Result<(), Error> {
        self.pictures.runs(self.positions()).into_iter().try_for_each(|run| {
            let first = self.rows.start + run.start - self.sequence.position;
            let sequence = BoundSequence { position: run.start, ..self.sequence };
            launch(&Self { rows: first..first + run.len(), sequence, ..*self })
        })
    }

    /// Queues copies over the embeddings of the tokens under them.
    pub fn place_pictures(&self, residual: BufferId) -> Result<(), Error> {
        let buffer = self.program.plan.buffer(residual);
        self.by_runs(|run| {
            let Some(placed) = run.pictures.at(run.sequence.position) else { return Ok(()) };
            let values = placed.values(run.positions());
            let rows_in_copy = if buffer.pitch == buffer.width { run.rows.len() } else { 1 };
            run.rows.clone().zip(values.chunks(rows_in_copy * buffer.width)).try_for_each(|(row, values)| {
                self.program.scratch.write(buffer.offset + row * buffer.pitch * size_of::<f32>(), values)
            })
        })
    }
}
