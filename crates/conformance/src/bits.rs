//! Same request, same bits.

use std::slice;

use soliton_graph::random::hash;
use soliton_graph::{Sampled, TensorSource, TokenId};
use soliton_plan::{Backend, Outputs};

use crate::rig::{Rig, Sequence};
use crate::{Check, Failure, Model, ensure};

/// What a run gave, to the bit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// Each token, and the bits of its log-probability.
    picks: Vec<(TokenId, u32)>,
    /// A hash of the logits that were read.
    logits: u64,
}

impl Fingerprint {
    /// Adds one row's picks and its latest logits. NaN fails, since it would equal itself.
    pub(crate) fn record(&mut self, picks: impl IntoIterator<Item = Sampled>, logits: &[f32]) -> Check {
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the logits are not finite");
        self.picks.extend(picks.into_iter().map(|pick| (pick.token, pick.logprob.to_bits())));
        self.logits = logits.iter().fold(self.logits, |key, logit| hash(key, logit.to_bits().into()));
        Ok(())
    }
}

/// Runs a fixed request: prefill in chunks, then decode of one row and of three.
pub fn fingerprint<B: Backend>(backend: &mut B, model: &Model) -> Result<Fingerprint, Failure> {
    request(&mut Rig::new(backend, model)?)
}

/// Runs a prompt in chunks of `chunk`, and then a step of a batch of each size, with the weights of `source`.
pub fn fingerprint_with<B: Backend>(
    backend: &mut B,
    model: &Model,
    source: &dyn TensorSource,
    (prompt, chunk): (usize, usize),
    batches: &[usize],
) -> Result<Fingerprint, Failure> {
    let mut rig = Rig::new(backend, model)?;
    rig.replace_weights(source)?;
    let mut sequence = rig.sequence(0, prompt)?;
    let mut print = prefill(&mut rig, &mut sequence, &[chunk])?;
    for &rows in batches {
        let mut batch = rig.batch(rows)?;
        print.record(rig.decode(&mut batch, 1)?.concat(), &rig.logits(rows - 1)?)?;
    }
    Ok(print)
}

/// Whether a sequence has the same bits alone and among so many rows.
pub fn check_batch<B: Backend>(backend: &mut B, model: &Model, rows: usize) -> Check {
    among(&mut Rig::new(backend, model)?, rows, 5)
}

pub fn request<B: Backend>(rig: &mut Rig<B>) -> Result<Fingerprint, Failure> {
    let mut sequences = vec![rig.sequence(0, 125)?];
    let mut print = prefill(rig, &mut sequences[0], &[70])?;
    print.record(rig.decode(&mut sequences, 5)?.concat(), &rig.logits(0)?)?;
    sequences.extend([rig.prefilled(1, 1)?, rig.prefilled(2, 20)?]);
    let picks = rig.decode(&mut sequences, 3)?;
    for row in 0..sequences.len() {
        print.record(picks.iter().map(|step| step[row]), &rig.logits(row)?)?;
    }
    Ok(print)
}

/// Cuts one prompt in several ways. Each is a list of chunk sizes, repeated until the prompt ends.
pub fn chunks<B: Backend>(rig: &mut Rig<B>, prompt: usize, cuts: &[&[usize]]) -> Check {
    let mut first = None;
    for sizes in cuts {
        let mut sequence = rig.sequence(0, prompt)?;
        let print = prefill(rig, &mut sequence, sizes)?;
        ensure!(*first.get_or_insert(print.clone()) == print, "chunks of {sizes:?} and of {:?} differ", cuts[0]);
    }
    Ok(())
}

pub fn steps<B: Backend>(rig: &mut Rig<B>) -> Check {
    let mut run = |launches: &[usize]| {
        let (mut sequences, mut picks, mut print) = ([rig.prefilled(0, 60)?], vec![], Fingerprint::default());
        for &steps in launches {
            picks.extend(rig.decode(&mut sequences, steps)?.concat());
        }
        print.record(picks, &rig.logits(0)?).map(|()| print)
    };
    let whole = run(&[8])?;
    for launches in [&[1; 8][..], &[3, 5]] {
        ensure!(run(launches)? == whole, "launches of {launches:?} steps differ from one of 8");
    }
    Ok(())
}

/// A sequence alone, and in the middle and last rows of a batch.
pub fn among<B: Backend>(rig: &mut Rig<B>, rows: usize, longest: usize) -> Check {
    const STEPS: usize = 3;
    let mut batch = rig.batch(rows)?;
    let (mut alone, mut together) = (Fingerprint::default(), Fingerprint::default());
    let places = [rows / 2, rows - 1];
    for (seed, (row, prompt)) in (100..).zip(places.into_iter().zip([longest, 17])) {
        batch[row] = rig.prefilled(seed, prompt)?;
        let mut sequence = rig.prefilled(seed, prompt)?;
        alone.record(rig.decode(slice::from_mut(&mut sequence), STEPS)?.concat(), &rig.logits(0)?)?;
    }
    let picks = rig.decode(&mut batch, STEPS)?;
    for row in places {
        together.record(picks.iter().map(|step| step[row]), &rig.logits(row)?)?;
    }
    ensure!(alone == together, "rows give {alone:?} alone, and {together:?} among {rows}");
    Ok(())
}

/// Only the last chunk has an output, which depends on all that the others cached.
pub fn prefill<B: Backend>(rig: &mut Rig<B>, sequence: &mut Sequence, sizes: &[usize]) -> Result<Fingerprint, Failure> {
    let mut print = Fingerprint::default();
    for &size in sizes.iter().cycle() {
        if size >= sequence.pending() {
            print.record(rig.prefill(sequence, size, Outputs::Sample(sequence.sampling))?, &rig.logits(0)?)?;
            break;
        }
        rig.prefill(sequence, size, Outputs::None)?;
    }
    Ok(print)
}
