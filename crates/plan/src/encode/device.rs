//! What a back end implements in order to run encoders.

use soliton_graph::encoder::Sample;
use soliton_graph::{Format, TensorSource};

use super::Verified;
use crate::{Counters, Element, Error};

pub trait Device: Send {
    fn name(&self) -> String;

    /// The element of a [`Target`](super::Target)'s activations.
    fn activations(&self) -> Element;

    /// Whether the inputs of matrices of this format are rounded to bf16.
    fn rounds_inputs(&self, matrices: Format) -> bool;

    /// How many tokens a batch needs to keep it busy.
    fn batch_rows(&self) -> usize;

    /// Loads the weights, and compiles and allocates all that the plan will need.
    fn load(self: Box<Self>, plan: Verified, source: &dyn TensorSource) -> Result<Box<dyn Program>, Error>;
}

/// An encoder's plan on its device. No bit of a sample's vector depends on the rest of its batch, or on the workers.
pub trait Program: Send {
    fn counters(&self) -> Counters;

    /// Each sample's vector, or its merged rows end to end.
    fn encode(&mut self, batch: &[&Sample]) -> Result<Vec<Vec<f32>>, Error>;
}
