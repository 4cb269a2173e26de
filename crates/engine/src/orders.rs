//! Programs that are being built on threads of their own, while the weights load or the engine runs.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use soliton_plan::{Builder, Built, Error, Target};

/// What may go to spare programs, if their builds slow the runs: a share of the engine's life, and a few steps. Those
/// steps buy them all at once for any model but a toy, and so in time for a reply that copies its prompt.
const SPARE_SHARE: f64 = 0.01;
const SPARE_STEPS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// A request will wait for it.
    Needed,
    /// Only speculation wants it, so it takes no core from an earlier order.
    Spare,
}

pub(crate) type Outcome<P> = Result<Built<P>, Error>;

/// Disconnects when a build's thread ends.
pub(crate) type Ended = flume::Receiver<()>;

struct Order<P> {
    target: Target,
    /// Gives `None` if the engine closed before the build began.
    thread: JoinHandle<Option<Outcome<P>>>,
    ended: Ended,
}

impl<P> Order<P> {
    fn wait(self) -> Option<Outcome<P>> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

pub(crate) struct Orders<P> {
    pending: Vec<Order<P>>,
    /// How many builds can run at once without slowing each other, given that two threads may share a core.
    lanes: usize,
    began: Instant,
    spares: u32,
    /// The nanoseconds that the latest decode program took, or 0. It and `closed` guard no other data, so their ordering is relaxed.
    latest: Arc<AtomicU64>,
    closed: Arc<AtomicBool>,
}

impl<P: Send + 'static> Orders<P> {
    pub fn new() -> Self {
        let lanes = (thread::available_parallelism().map_or(1, NonZero::get) / 2).max(1);
        Self {
            pending: Vec::new(),
            lanes,
            began: Instant::now(),
            spares: 0,
            latest: Arc::default(),
            closed: Arc::default(),
        }
    }

    pub fn contains(&self, target: Target) -> bool {
        self.pending.iter().any(|order| order.target == target)
    }

    /// Whether one more spare build would keep them all within their share.
    pub fn affords_spare(&self, step: Duration) -> bool {
        let each = Duration::from_nanos(self.latest.load(Ordering::Relaxed));
        !each.is_zero() && each * (self.spares + 1) <= self.began.elapsed().mul_f64(SPARE_SHARE) + step * SPARE_STEPS
    }

    pub fn under_way(&self) -> Vec<Ended> {
        self.pending.iter().map(|order| order.ended.clone()).collect()
    }

    /// On this thread.
    pub fn build_now(&self, builder: &Builder<P>, target: Target) -> Outcome<P> {
        timed(builder, target, &self.latest)
    }

    pub fn place(&mut self, builder: &Builder<P>, target: Target, urgency: Urgency) -> Result<(), Error> {
        let earlier = match urgency {
            Urgency::Needed => 0,
            Urgency::Spare => (self.pending.len() + 1).saturating_sub(self.lanes),
        };
        let earlier: Vec<_> = self.pending[..earlier].iter().map(|order| order.ended.clone()).collect();
        let (running, ended) = flume::bounded(0);
        let builder = Arc::clone(builder);
        let (closed, latest) = (Arc::clone(&self.closed), Arc::clone(&self.latest));
        self.spares += u32::from(urgency == Urgency::Spare);
        let build = move || {
            let _running = running;
            for order in earlier {
                let _ = order.recv();
            }
            (!closed.load(Ordering::Relaxed)).then(|| timed(&builder, target, &latest))
        };
        let thread = thread::Builder::new().name("soliton-build".into()).spawn(build);
        let thread = thread.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        self.pending.push(Order { target, thread, ended });
        Ok(())
    }

    /// Gives `None` if `target` was not ordered.
    pub fn wait_for(&mut self, target: Target) -> Option<Outcome<P>> {
        let index = self.pending.iter().position(|order| order.target == target)?;
        self.pending.remove(index).wait()
    }

    /// One of the decode programs that are built. This never waits.
    pub fn take_built_decode(&mut self) -> Option<(Target, Outcome<P>)> {
        let target = self.pending.iter().find(|order| order.target.decode && order.thread.is_finished())?.target;
        Some((target, self.wait_for(target)?))
    }
}

fn timed<P>(builder: &Builder<P>, target: Target, nanoseconds: &AtomicU64) -> Outcome<P> {
    let start = Instant::now();
    let outcome = builder(target);
    if target.decode {
        nanoseconds.store(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }
    outcome
}

/// A compiler cannot be stopped, and a process must not exit under one. Its kernels reach the cache on disk.
impl<P> Drop for Orders<P> {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        self.pending.drain(..).for_each(|order| drop(order.thread.join()));
    }
}
