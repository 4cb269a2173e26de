//! Plans for encoders. A batch is samples end to end, with no padding and no cache, so one plan serves every batch.

mod device;
mod fuse;
mod step;

use std::ops::{Deref, Range};
use std::sync::Arc;

use soliton_graph::Graph;
use soliton_graph::encoder::{Patching, Pixels, Sample, Table};

pub use self::device::{Device, Program};
pub use self::step::{Epilogue, Linear, Normalise, Op, Part, Step};
use crate::allocate::place_by_lives;
use crate::{Buffer, BufferId, Element, PlanError, View, Violation, whole};

/// The most tables whose rows an [`Op::Embed`] adds up.
pub const MAX_TABLES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The most tokens in a batch.
    pub rows: usize,
    /// The most tokens in one sample.
    pub sample_rows: usize,
    /// The most samples in a batch.
    pub samples: usize,
    /// The inputs and outputs of linear steps. The residual and the result are f32.
    pub activations: Element,
}

impl Target {
    /// Buffers have a multiple of this many rows.
    pub const ROW_GROUP: usize = 64;
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub graph: Arc<Graph>,
    pub target: Target,
    pub steps: Vec<Step>,
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    pub scratch_bytes: usize,
    /// What the last step writes: an f32 row for each of the samples' results.
    pub result: View,
    /// A tower's.
    pub patching: Option<Patching>,
}

/// An encoder's plan that passed the verifier. Back ends run nothing else.
#[derive(Clone, Debug)]
pub struct Verified(Arc<Plan>);

impl Deref for Verified {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.0
    }
}

pub fn compile(graph: &Arc<Graph>, target: Target) -> Result<Verified, PlanError> {
    assert!(target.samples > 0 && (1..=target.rows).contains(&target.sample_rows));
    let mut plan = fuse::fuse(graph, target)?;
    let mut lives = vec![None::<Range<usize>>; plan.buffers.len()];
    for (now, step) in plan.steps.iter().enumerate() {
        let touched = step.op.touched();
        for view in touched.reads.iter().chain(&touched.writes) {
            lives[view.buffer.index()].get_or_insert(now..now).end = now + 1;
        }
    }
    plan.scratch_bytes = place_by_lives(&mut plan.buffers, lives);
    plan.verify()?;
    Ok(Verified(Arc::new(plan)))
}

/// The rows of each sample of a batch.
pub fn sample_rows(batch: &[&Sample]) -> Vec<Range<usize>> {
    let rows = batch.iter().scan(0, |end, sample| {
        *end += sample.rows();
        Some(*end - sample.rows()..*end)
    });
    rows.collect()
}

impl Plan {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.index()]
    }

    /// Those of the first step.
    pub fn tables(&self) -> &[Table] {
        let Op::Embed { tables, .. } = &self.steps[0].op else { unreachable!("the first step embeds the rows") };
        tables
    }

    /// Gathers each sample's results, given a row of [`Self::result`] by its number.
    pub fn results<'a>(&self, batch: &[&Sample], row: impl Fn(usize) -> &'a [f32]) -> Vec<Vec<f32>> {
        let mut rows = (0..).map(|index| &row(index)[..self.result.width]);
        batch.iter().map(|sample| rows.by_ref().take(sample.results()).collect::<Vec<_>>().concat()).collect()
    }

    pub fn verify(&self) -> Result<(), Violation> {
        whole::verify(&self.buffers, &self.steps.iter().map(|step| step.op.touched()).collect::<Vec<_>>())
    }

    /// Refuses a batch that would take a kernel out of bounds.
    pub fn check(&self, batch: &[&Sample]) -> Result<(), PlanError> {
        let Target { rows: most_rows, samples: most, .. } = self.target;
        let (count, rows) = (batch.len(), batch.iter().map(|sample| sample.rows()).sum::<usize>());
        if !(1..=most).contains(&count) || rows > most_rows {
            let limits = format!("the plan takes 1 to {most} in {most_rows}");
            return Err(PlanError::Batch(format!("it has {count} samples in {rows} rows, and {limits}")));
        }
        batch.iter().try_for_each(|sample| self.check_sample(sample))
    }

    pub fn check_sample(&self, sample: &Sample) -> Result<(), PlanError> {
        let (rows, most) = (sample.rows(), self.target.sample_rows);
        let suits = match (&self.patching, &sample.pixels) {
            (None, None) => sample.segments.len() == rows && sample.unpooled < rows,
            (Some(patching), Some(Pixels { grid, rgb })) => {
                let is_whole = [grid.down, grid.across].iter().all(|side| side.is_multiple_of(patching.merge));
                grid.merge == patching.merge && is_whole && rgb.len() == rows * patching.bytes()
            }
            _ => false,
        };
        let mut tables = self.tables().iter().map(|table| (table.key, self.graph.weight(table.weight)));
        let problem = if !(1..=most).contains(&rows) {
            format!("a sample has {rows} rows, and the plan takes from 1 to {most}")
        } else if !suits {
            format!("the segments, the pooling or the pixels of a sample do not suit its {rows} rows")
        } else if let Some((_, table)) = tables.find(|(key, table)| key.rows(sample).any(|row| row >= table.rows)) {
            format!("a sample needs more than the {} rows of {}", table.rows, table.name)
        } else {
            return Ok(());
        };
        Err(PlanError::Batch(problem))
    }
}
