//! Training on a GPU.

use soliton_conformance::training;
use soliton_cuda::{CudaTrainer, Options};
use soliton_plan::train::Trainer;

/// Runs one group of the conformance cases, and reports all of its failures.
fn conforms(group: &str, options: Options) {
    let _turn = super::turn();
    let mut make = || Ok(Box::new(CudaTrainer::new(&options)?) as Box<dyn Trainer>);
    super::all_pass(group, training::run(&mut make, |name| name.split('/').next() == Some(group)));
}

conformance!(training::names();
    train_gradients train_attention train_delta train_lora train_tokens train_batches train_forward train_repeat train_update
    train_features train_mixtures);

/// One case that has most of the families' kernels, for the emulator in CI.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn two_layers_of_experts_learn() {
    let _turn = super::turn();
    let mut make = || Ok(Box::new(CudaTrainer::new(&Options::default())?) as Box<dyn Trainer>);
    super::all_pass("train_mixtures", training::run(&mut make, |name| name == "train_mixtures/normed"));
}

#[test]
#[ignore = "needs an NVIDIA GPU and NCCL"]
fn one_rank_under_nccl_has_the_bits_of_a_run_without_it() {
    let _turn = super::turn();
    let mut make = || Ok(Box::new(CudaTrainer::new(&Options::default())?) as Box<dyn Trainer>);
    assert_eq!(training::sums_over_ranks(&mut make, 1), Ok(()));
}
