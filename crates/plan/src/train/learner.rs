//! What a back end implements in order to train.
//!
//! For one build, device and plan, the same calls give the same bits: there are no floating-point atomics, and no choice
//! of kernel depends on a timing.

use soliton_graph::{TensorSource, TokenId};

use super::{Plan, Ranks, Verified};
use crate::{Counters, Element, Error};

/// Samples laid end to end, with no padding. They do not see each other, and each starts at position 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// From 1 to [`Target::rows`](super::Target::rows) of them.
    pub tokens: Vec<TokenId>,
    /// For each row, the token that should follow it, if the row is supervised.
    pub labels: Vec<Option<TokenId>>,
    /// Each sample's rows. None is zero.
    pub lengths: Vec<usize>,
    /// What multiplies the gradient of each sample's labels, and not their loss. With none, each is 1.
    pub weights: Vec<f32>,
}

/// An f32 for each element of each [`Parameter`](super::Parameter). All four start as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arena {
    Weights,
    Gradients,
    FirstMoments,
    SecondMoments,
}

/// One update, as `torch.optim.AdamW` makes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    /// From 1, for the bias correction.
    pub step: u64,
    pub learning_rate: f32,
    pub betas: (f32, f32),
    pub eps: f32,
    /// For the parameters that [decay](super::Parameter::decays).
    pub weight_decay: f32,
    /// Multiplies the gradients first, which is how they are clipped.
    pub gradient_scale: f32,
}

/// A device that can train.
pub trait Trainer: Send {
    fn name(&self) -> String;

    /// The element of a [`Target`](super::Target)'s activations.
    fn activations(&self) -> Element;

    /// The largest [footprint](Self::footprint) that there is room for.
    fn free_memory(&self) -> Result<u64, Error>;

    /// A bound on all the memory that `plan` takes on this device: arenas, frozen weights, scratch, workspaces and the
    /// runtime.
    fn footprint(&self, plan: &Plan, source: &dyn TensorSource) -> Result<u64, Error>;

    /// Loads the frozen weights, in the formats that `source` has, and compiles and allocates all that the plan will need.
    fn start(self: Box<Self>, plan: Verified, source: &dyn TensorSource) -> Result<Box<dyn Learner>, Error>;
}

/// A training plan on its device, with all its state. No call compiles anything. Sums of losses are natural logs.
pub trait Learner: Send {
    fn counters(&self) -> Counters;

    /// The most bytes of the device's memory that it has held.
    fn peak_bytes(&self) -> u64;

    /// Copies into an arena from element `offset` on. Any lower-precision copy of the weights follows.
    fn write(&mut self, arena: Arena, offset: usize, values: &[f32]) -> Result<(), Error>;

    fn read(&mut self, arena: Arena, offset: usize, values: &mut [f32]) -> Result<(), Error>;

    /// Runs [`Plan::learn`], which adds `scale` times the gradient of the summed loss to the gradients. Returns that sum.
    fn accumulate(&mut self, batch: &Batch, scale: f32) -> Result<f64, Error>;

    /// Accumulates a step's last batch, if this rank has one, and leaves every rank with the sum of all their gradients.
    /// Each of [`Plan::buckets`] is summed while later steps run. The loss that it returns is this rank's alone.
    fn accumulate_and_sum(&mut self, batch: Option<&Batch>, scale: f32, ranks: &dyn Ranks) -> Result<f64, Error>;

    /// The L2 norm of all the gradients.
    fn gradient_norm(&mut self) -> Result<f64, Error>;

    /// Updates the weights and the moments, and leaves the gradients zero.
    fn update(&mut self, adamw: &AdamW) -> Result<(), Error>;

    /// Runs [`Plan::evaluate`], and returns the summed loss.
    fn evaluate(&mut self, batch: &Batch) -> Result<f64, Error>;

    /// Runs [`Plan::evaluate`], and returns the cross-entropy of each row that has a label.
    fn row_losses(&mut self, batch: &Batch) -> Result<Vec<f32>, Error>;

    /// Runs [`Plan::evaluate`] on one sample, and returns the logits of its last row.
    fn logits(&mut self, tokens: &[TokenId]) -> Result<Vec<f32>, Error>;
}
