//! Fitting a step into memory, or finding flags with which it would fit.

use std::iter::successors;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use soliton_graph::{Graph, Quantised, Recipe, TensorSource};
use soliton_models::Checkpoint;
use soliton_plan::train::{Target, Trainer, Tuning, Verified, compile};

use crate::{Error, Memory, Request, Result, Settings};

/// The share of free memory that is left for other programs.
const HEADROOM_DIVISOR: u64 = 32;
/// More rows than these, of a micro-batch and of logits' bytes, gain no speed.
const GPU_MOST: (usize, usize) = (65_536, 1_300_000_000);
const CPU_MOST: (usize, usize) = (1024, 128_000_000);
/// However small the vocabulary is.
const MOST_LOSS_ROWS: usize = 8192;
const GROUP: usize = Target::ROW_GROUP;
const SUGGESTED_RANK: usize = 16;

/// How a step is cut up. It changes only the order of sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub micro_rows: usize,
    pub loss_rows: usize,
    pub recompute: bool,
}

pub struct Fitted {
    pub shape: Shape,
    pub plan: Verified,
    /// In bytes.
    pub footprint: u64,
    pub available: u64,
    /// Including those that were too large.
    pub plans_built: u64,
}

/// What is to be fitted.
#[derive(Clone)]
struct Job {
    tuning: Tuning,
    weights: Arc<dyn TensorSource>,
    seq: usize,
    batch: usize,
    memory: Memory,
}

pub struct Fitter<'a> {
    model: &'a Checkpoint,
    graph: Arc<Graph>,
    trainer: &'a dyn Trainer,
    job: Job,
    /// Bytes that the device has to spare.
    usable: u64,
    /// The flag that allows fewer, and how many.
    cap: Option<(&'static str, u64)>,
}

pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn halvings(from: usize, unit: usize) -> Vec<usize> {
    successors(Some(from), |&rows| (rows > unit).then(|| (rows / unit).div_ceil(2) * unit).filter(|&half| half < rows))
        .collect()
}

impl<'a> Fitter<'a> {
    /// `room` is what `--memory-budget` leaves for the plan.
    pub fn new(
        model: &'a Checkpoint,
        settings: &Settings,
        tuning: Tuning,
        &Request { memory, ref group, .. }: &Request,
        room: Option<u64>,
        trainer: &'a dyn Trainer,
    ) -> Result<Self> {
        // A record of preferences is two samples.
        let samples = if settings.beta.is_some() { 2 * settings.batch } else { settings.batch };
        let batch = samples.div_ceil(group.count());
        let job = Job { tuning, weights: model.weights.clone(), seq: settings.seq, batch, memory };
        let free = trainer.free_memory()?;
        let free = if memory.gpu { free } else { group.memory(free) };
        let usable = free - free / HEADROOM_DIVISOR;
        let (flag, cap) = if memory.gpu { ("--gpu-memory", memory.gpu_memory) } else { ("--memory-budget", room) };
        let cap = cap.filter(|&cap| cap < usable).map(|cap| (flag, cap));
        // The router's loss has its weight beside a cross-entropy, and none beside preferences.
        let graph = if settings.beta.is_some() { model.graph.clone() } else { model.training_graph()? };
        Ok(Self { model, graph: Arc::new(graph), trainer, job, usable, cap })
    }

    fn available(&self) -> u64 {
        self.cap.map_or(self.usable, |(_, cap)| cap)
    }

    /// The fastest first, and the smallest last.
    fn shapes(&self, job: &Job) -> Vec<Shape> {
        let (most_rows, logits_bytes) = if job.memory.gpu { GPU_MOST } else { CPU_MOST };
        let sequences = job.batch.div_ceil(job.batch.div_ceil((most_rows / job.seq).max(1)));
        let rows = job.memory.micro_rows.map_or(halvings(sequences * job.seq, job.seq), |rows| vec![rows.max(job.seq)]);
        let logits = logits_bytes / (self.graph.vocab() * self.trainer.activations().bytes());
        let mut shapes = Vec::new();
        for recompute in job.memory.recompute.map_or(vec![false, true], |given| vec![given]) {
            for &micro_rows in &rows {
                let most = job.memory.loss_rows.unwrap_or(1 << logits.clamp(1, MOST_LOSS_ROWS).ilog2()).min(micro_rows);
                let mut choices = halvings(most.next_multiple_of(GROUP), GROUP);
                if job.memory.loss_rows.is_some() || Some(&micro_rows) != rows.last() {
                    choices.truncate(1);
                }
                shapes.extend(choices.into_iter().map(|loss_rows| Shape { micro_rows, loss_rows, recompute }));
            }
        }
        shapes
    }

    fn measure(&self, job: &Job, Shape { micro_rows, loss_rows, recompute }: Shape) -> Result<(Verified, u64)> {
        let (tuning, activations) = (job.tuning.clone(), self.trainer.activations());
        let target = Target { tuning, rows: micro_rows, sample_rows: job.seq, loss_rows, activations, recompute };
        let plan = compile(&self.graph, target).map_err(soliton_plan::Error::from)?;
        let footprint = self.trainer.footprint(&plan, &*job.weights)?;
        Ok((plan, footprint))
    }

    fn least(&self, job: &Job) -> Result<u64> {
        Ok(self.measure(job, *self.shapes(job).last().expect("there is a shape"))?.1)
    }

    /// A resumed run keeps its `stored` shape if it can, since another would round differently.
    pub fn fit(&self, stored: Option<Shape>) -> Result<Fitted> {
        let (job, available, memory) = (&self.job, self.available(), self.job.memory);
        let kept = stored.filter(|_| memory.micro_rows.is_none() && memory.loss_rows.is_none());
        let kept = kept.into_iter().flat_map(|shape| [shape, Shape { recompute: true, ..shape }]);
        let kept = kept.map(|shape| Shape { recompute: memory.recompute.unwrap_or(shape.recompute), ..shape });
        for (shape, plans_built) in kept.chain(self.shapes(job)).zip(1..) {
            let (plan, footprint) = self.measure(job, shape)?;
            if footprint <= available {
                return Ok(Fitted { shape, plan, footprint, available, plans_built });
            }
        }

        let least = self.least(job)?;
        let limit = match self.cap {
            Some((flag, cap)) => format!("{flag} leaves {}", size(cap)),
            None => format!("{} has {} to spare", self.trainer.name(), size(available)),
        };
        // Other settings would be another run.
        let flags = if stored.is_some() { Vec::new() } else { self.cheaper()? };
        let remedy = match self.cap {
            Some((flag, _)) if least <= self.usable => format!("raise {flag}"),
            _ if memory.gpu_memory.is_some() => "use a larger GPU, or --device cpu in place of --gpu-memory".into(),
            _ if memory.gpu => "use a larger GPU or --device cpu".into(),
            _ => "free some memory or use a smaller model".into(),
        };
        Err(Error::DoesNotFit {
            problem: format!("this run needs at least {}, and {limit}; {remedy}", size(least)),
            flags,
        })
    }

    /// Gives things up, the least painful first, until the job fits. Empty if it never does.
    fn cheaper(&self) -> Result<Vec<String>> {
        let (mut job, mut flags) = (self.job.clone(), Vec::new());
        // With a margin, since the next process will not find exactly this much.
        let fits = |job: &Job| self.least(job).map(|least| least + least / HEADROOM_DIVISOR <= self.available());
        let Memory { micro_rows, loss_rows, recompute, .. } = job.memory;
        job.memory = Memory { micro_rows: None, loss_rows: None, recompute: None, ..job.memory };
        flags.extend(micro_rows.map(|_| "--micro-rows=1".into()));
        flags.extend(loss_rows.map(|_| format!("--loss-rows={GROUP}")));
        flags.extend(recompute.map(|_| "--recompute=on".into()));
        // A model with no weights yet has nothing to adapt.
        if job.tuning == Tuning::Full && !self.model.random_weights && !fits(&job)? {
            let targets = self.model.lora_targets(&[])?;
            job.tuning = Tuning::Lora { rank: SUGGESTED_RANK, alpha: 1.0, targets, tokens: Vec::new() };
            flags.push(format!("--lora={SUGGESTED_RANK}"));
        }
        if job.tuning != Tuning::Full && !fits(&job)? {
            let formats = Recipe::Q4KM.formats(&self.graph);
            let smaller = Job { weights: Arc::new(Quantised { source: job.weights.clone(), formats }), ..job.clone() };
            // It costs accuracy, so it must save a tenth.
            if self.least(&smaller)? * 10 < self.least(&job)? * 9 {
                job = smaller;
                flags.push("--quant=q4_k_m".into());
            }
        }
        for seq in halvings(job.seq, GROUP) {
            if fits(&Job { seq, ..job.clone() })? {
                flags.extend((seq != job.seq).then(|| format!("--seq={seq}")));
                return Ok(flags);
            }
        }
        Ok(Vec::new())
    }
}
