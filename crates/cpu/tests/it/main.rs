//! The CPU back end, through its public interface.

mod conformance;
mod encoders;
mod failures;
mod training;

use soliton_cpu::{Cpu, Options};
use soliton_plan::Dispatch;

const DISPATCHES: [Dispatch; 2] = [Dispatch::Claimed, Dispatch::Queued];

fn options(workers: usize, dispatch: Dispatch) -> Options {
    Options { workers: Some(workers), dispatch: Some(dispatch), ..Options::default() }
}

fn cpu(options: Options) -> Cpu {
    Cpu::new(options).unwrap()
}
