//! What a run needs from the program around it, and what it gives back.

use std::time::Duration;

use soliton_plan::Counters;

use crate::{Curves, Metrics, Point, Rewards, Sample, Setup};

/// The terminal, signals and the operating system.
pub trait Host {
    /// The run goes on from `step`, which is 0 for a new one.
    fn started(&mut self, setup: &Setup, step: u64);

    fn stepped(&mut self, progress: &Progress<'_>);

    fn saved(&mut self, step: u64);

    fn wants_samples(&self) -> bool;

    fn sampled(&mut self, sample: Sample);

    /// No more steps will be run.
    fn ended(&mut self);

    fn stop_requested(&self) -> bool;

    /// The most bytes that the process has had resident.
    fn peak_resident(&self) -> Option<u64>;

    /// What the process before this one handed on.
    fn restarts(&self) -> Restarts;
}

pub struct Progress<'a> {
    pub metrics: &'a Metrics,
    pub steps: u64,
    pub curves: &'a Curves,
    /// The most bytes of the device's memory so far.
    pub memory: u64,
    pub time_left: Duration,
}

/// What survives an `exec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Restarts {
    pub count: u64,
    /// Whether the last process saved nothing.
    pub fruitless: bool,
}

pub struct Outcome {
    pub report: Report,
    /// Why the caller should `exec` the same command, and what it should hand on.
    pub restart: Option<(String, Restarts)>,
}

pub struct Report {
    /// Those done, and all.
    pub step: u64,
    pub steps: u64,
    pub loss: f64,
    pub held_out: Option<Point>,
    pub best: Option<Point>,
    /// The held-out loss before the first step.
    pub initial_eval_loss: Option<f64>,
    pub rewards: Rewards,
    /// The step whose weights are in `model/`, once the run has finished.
    pub exported: Option<u64>,
    /// Over this process's steps after its first, without saves, samples and held-out losses.
    pub tok_s: Option<f64>,
    /// The most bytes of the device's memory.
    pub memory: u64,
    pub device: String,
    pub counters: Counters,
    pub plans_built: u64,
}
