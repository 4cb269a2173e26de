//! Encoders on a GPU.

use soliton_conformance::encoders;
use soliton_cuda::{CudaEncoder, Options};
use soliton_plan::encode::Device;

/// Runs one group of the conformance cases, and reports all of its failures.
fn conforms(group: &str, options: Options) {
    let _turn = super::turn();
    let mut make = || Ok(Box::new(CudaEncoder::new(&options)?) as Box<dyn Device>);
    super::all_pass(group, encoders::run(&mut make, |name| name.split('/').next() == Some(group)));
}

conformance!(encoders::names(); encode_blocks encode_attention encode_tower);
