//! The CPU as a [`Device`] for encoders.

use soliton_graph::encoder::Sample;
use soliton_graph::{Format, TensorSource};
use soliton_plan::encode::{Device, Program, Verified, sample_rows};
use soliton_plan::{Backend, Counters, Element, Error};

use super::Run;
use super::weights::Weights;
use crate::error::misuse;
use crate::memory::Region;
use crate::simd::{Routine, Simd};
use crate::train::Angles;
use crate::train::workers::Workers;
use crate::{Cpu, Isa};

/// More would gain nothing, and a short request waits for the batch before it.
const BATCH_ROWS: usize = 2048;

impl Device for Cpu {
    fn name(&self) -> String {
        Backend::name(self)
    }

    fn activations(&self) -> Element {
        Element::F32
    }

    fn rounds_inputs(&self, matrices: Format) -> bool {
        self.isa.rounds_to_bf16() && matrices == Format::Bf16
    }

    fn batch_rows(&self) -> usize {
        BATCH_ROWS
    }

    fn load(self: Box<Self>, plan: Verified, source: &dyn TensorSource) -> Result<Box<dyn Program>, Error> {
        if plan.target.activations != Element::F32 {
            return Err(misuse(format!("the encoder's plan was not compiled for {}", Backend::name(&*self))));
        }
        let workers = Workers::new(self.pool);
        Ok(Box::new(Loaded {
            weights: Weights::load(&plan, source, self.isa, &workers)?,
            scratch: Region::new(plan.scratch_bytes, "a batch's activations")?,
            angles: plan.graph.rotaries().iter().map(|rotary| Angles::new(rotary, plan.target.sample_rows)).collect(),
            isa: self.isa,
            workers,
            plan,
        }))
    }
}

struct Loaded {
    plan: Verified,
    isa: Isa,
    workers: Workers,
    weights: Weights,
    scratch: Region,
    angles: Vec<Angles>,
}

struct Call<'a> {
    loaded: &'a Loaded,
    batch: &'a [&'a Sample],
    outcome: &'a mut Result<(), Error>,
}

impl Routine for Call<'_> {
    fn run<S: Simd>(self, s: S) {
        let (Loaded { plan, workers, weights, scratch, angles, .. }, batch) = (self.loaded, self.batch);
        let positions = batch.iter().flat_map(|sample| 0..sample.rows()).collect();
        let (samples, results) = (sample_rows(batch), batch.iter().map(|sample| sample.results()).sum());
        let run = Run { s, plan, workers, weights, scratch, angles, batch, samples, positions, results };
        *self.outcome = plan.steps.iter().try_for_each(|step| run.step(step));
    }
}

impl Program for Loaded {
    fn counters(&self) -> Counters {
        Counters { launches: self.workers.launches(), ..Counters::default() }
    }

    fn encode(&mut self, batch: &[&Sample]) -> Result<Vec<Vec<f32>>, Error> {
        self.plan.check(batch)?;
        let mut outcome = Ok(());
        self.isa.run(Call { loaded: self, batch, outcome: &mut outcome });
        outcome?;
        let result = self.scratch.buffer(self.plan.buffer(self.plan.result.buffer));
        // SAFETY: no task is running.
        Ok(self.plan.results(batch, |row| unsafe { result.row(row) }))
    }
}
