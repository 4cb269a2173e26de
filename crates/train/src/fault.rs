//! Failures on demand, to test recovery.

use std::str::FromStr;
use std::thread;

use soliton_graph::TokenId;
use soliton_plan::train::{AdamW, Arena, Batch, Learner, Ranks};
use soliton_plan::{Counters, Error};

const LEAKED_BYTES: usize = 32_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Every call fails, as it does when a CUDA context is lost.
    Lost,
    /// The loss is NaN.
    Nan,
    /// The update leaves a weight infinite.
    Overflow,
    /// A save stops part of the way through, for ever.
    Hang,
    /// Each step leaks memory.
    Leak,
    /// Each step counts as a kernel compile.
    Compile,
}

/// It parses from `KIND@N`, and starts in the Nth step of each process.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    kind: Kind,
    at: u64,
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const WANTED: &str = "expected lost, nan, overflow, hang, leak or compile, then @ and a step from 1";
        let (kind, at) = text.split_once('@').ok_or(WANTED)?;
        let kind = match kind {
            "lost" => Kind::Lost,
            "nan" => Kind::Nan,
            "overflow" => Kind::Overflow,
            "hang" => Kind::Hang,
            "leak" => Kind::Leak,
            "compile" => Kind::Compile,
            _ => return Err(WANTED),
        };
        Ok(Self { kind, at: at.parse().ok().filter(|&at| at > 0).ok_or(WANTED)? })
    }
}

impl Fault {
    pub(crate) fn wrap(self, inner: Box<dyn Learner>) -> Box<dyn Learner> {
        Box::new(Faulty { inner, fault: self, step: 0, updated: true, compiles: 0, leaked: Vec::new() })
    }
}

struct Faulty {
    inner: Box<dyn Learner>,
    fault: Fault,
    /// Steps that have begun, and whether the last has ended.
    step: u64,
    updated: bool,
    compiles: u64,
    leaked: Vec<Vec<u8>>,
}

impl Faulty {
    fn is(&self, kind: Kind) -> bool {
        self.fault.kind == kind && self.step >= self.fault.at
    }

    fn learn(&mut self, call: impl FnOnce(&mut dyn Learner) -> Result<f64, Error>) -> Result<f64, Error> {
        self.step += u64::from(std::mem::take(&mut self.updated));
        let loss = call(self.device()?)?;
        Ok(if self.is(Kind::Nan) { f64::NAN } else { loss })
    }

    fn device(&mut self) -> Result<&mut dyn Learner, Error> {
        if self.is(Kind::Lost) {
            Err(Error::Device("the context was lost, by --fault".into()))
        } else {
            Ok(&mut *self.inner)
        }
    }
}

impl Learner for Faulty {
    fn counters(&self) -> Counters {
        let counters = self.inner.counters();
        Counters { kernel_compiles: counters.kernel_compiles + self.compiles, ..counters }
    }

    fn peak_bytes(&self) -> u64 {
        self.inner.peak_bytes()
    }

    fn write(&mut self, arena: Arena, offset: usize, values: &[f32]) -> Result<(), Error> {
        self.device()?.write(arena, offset, values)
    }

    fn read(&mut self, arena: Arena, offset: usize, values: &mut [f32]) -> Result<(), Error> {
        while self.is(Kind::Hang) && arena == Arena::SecondMoments {
            thread::park();
        }
        self.device()?.read(arena, offset, values)
    }

    fn accumulate(&mut self, batch: &Batch, scale: f32) -> Result<f64, Error> {
        self.learn(|device| device.accumulate(batch, scale))
    }

    fn accumulate_and_sum(&mut self, batch: Option<&Batch>, scale: f32, ranks: &dyn Ranks) -> Result<f64, Error> {
        self.learn(|device| device.accumulate_and_sum(batch, scale, ranks))
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        self.device()?.gradient_norm()
    }

    fn update(&mut self, adamw: &AdamW) -> Result<(), Error> {
        self.device()?.update(adamw)?;
        self.updated = true;
        self.compiles += u64::from(self.is(Kind::Compile));
        if self.is(Kind::Leak) {
            self.leaked.push(vec![1; LEAKED_BYTES]);
        }
        if self.is(Kind::Overflow) { self.write(Arena::Weights, 0, &[f32::INFINITY]) } else { Ok(()) }
    }

    fn evaluate(&mut self, batch: &Batch) -> Result<f64, Error> {
        self.device()?.evaluate(batch)
    }

    fn row_losses(&mut self, batch: &Batch) -> Result<Vec<f32>, Error> {
        self.device()?.row_losses(batch)
    }

    fn logits(&mut self, tokens: &[TokenId]) -> Result<Vec<f32>, Error> {
        self.device()?.logits(tokens)
    }
}
