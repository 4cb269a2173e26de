//! Devices that behave as others do, but for one thing.

use std::sync::Arc;
use std::time::Duration;

use soliton_graph::{Graph, TensorSource, random};
use soliton_plan::{Error, Exchange, Helper, HelperDevice, HelperWeights, Layer, Shapes};

/// Changes each instance of a helper.
type Wrap = Arc<dyn Fn(Box<dyn Helper>) -> Box<dyn Helper> + Send + Sync>;

struct Wrapped<T>(T, Wrap);

impl HelperDevice for Wrapped<Arc<dyn HelperDevice>> {
    fn name(&self) -> String {
        "a test's helper".into()
    }

    fn load(&self, graph: &Graph, source: &dyn TensorSource, shapes: &Shapes) -> Result<Arc<dyn HelperWeights>, Error> {
        Ok(Arc::new(Wrapped(self.0.load(graph, source, shapes)?, Arc::clone(&self.1))))
    }
}

impl HelperWeights for Wrapped<Arc<dyn HelperWeights>> {
    fn start(self: Arc<Self>) -> Result<Box<dyn Helper>, Error> {
        Ok((self.1)(Arc::clone(&self.0).start()?))
    }
}

pub fn wrap(
    device: Arc<dyn HelperDevice>,
    wrap: impl Fn(Box<dyn Helper>) -> Box<dyn Helper> + Send + Sync + 'static,
) -> Arc<dyn HelperDevice> {
    Arc::new(Wrapped(device, Arc::new(wrap)))
}

/// A helper that waits a seeded time, or none, before and after each job.
pub fn delayed(device: Arc<dyn HelperDevice>, seed: u64) -> Arc<dyn HelperDevice> {
    wrap(device, move |inner| Box::new(Delayed { inner, seed }))
}

struct Delayed {
    inner: Box<dyn Helper>,
    seed: u64,
}

impl Delayed {
    fn wait(&mut self) {
        const MAX_MICROS: u64 = 300;
        self.seed = random::hash(self.seed, 0);
        std::thread::sleep(Duration::from_micros((self.seed % (2 * MAX_MICROS)).saturating_sub(MAX_MICROS)));
    }
}

impl Helper for Delayed {
    fn prepare(&mut self, shapes: &Shapes) -> Result<(), Error> {
        self.inner.prepare(shapes)
    }

    fn stage(&mut self, layer: &Layer, slot: usize) -> Result<(), Error> {
        self.inner.stage(layer, slot)
    }

    fn pack(&mut self, job: &Exchange<'_>) -> Result<(), Error> {
        self.wait();
        self.inner.pack(job)
    }

    fn run(&mut self, slot: usize, job: &Exchange<'_>) -> Result<(), Error> {
        self.inner.run(slot, job).inspect(|()| self.wait())
    }
}
