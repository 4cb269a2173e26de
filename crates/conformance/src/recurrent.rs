//! What a recurrent state adds: its start, its handover between prefill and decode, and its copies.

use std::slice;

use soliton_plan::{Backend, Launch, Outputs};

use crate::accuracy::{decode, prefill};
use crate::reference::Reference;
use crate::rig::{Rig, Sequence};
use crate::{Check, Failure, bits, ensure};

/// Prompts that do not fill the convolution, from none at all, on states full of NaN.
pub fn short_prompts<B: Backend>(rig: &mut Rig<B>) -> Check {
    for (prompt, chunk) in [(0, 1), (1, 1), (2, 2), (3, 3), (5, 1), (5, 2)] {
        let (mut sequences, mut references) = ([rig.sequence(prompt as u64, prompt)?], [Reference::new(rig)?]);
        rig.poison(&sequences[0])?;
        prefill(rig, &mut sequences[0], &mut references[0], chunk)
            .and_then(|()| decode(rig, &mut sequences, &mut references, 1))
            .and_then(|()| decode(rig, &mut sequences, &mut references, 4))
            .map_err(|failure| failure.within(format!("a prompt of {prompt} in chunks of {chunk}")))?;
    }
    Ok(())
}

/// Turns of a conversation: each prompt starts where decoded tokens left off.
pub fn off_grid<B: Backend>(rig: &mut Rig<B>) -> Check {
    let (mut sequence, mut reference) = (rig.sequence(0, 220)?, Reference::new(rig)?);
    let mut text = sequence.tokens.split_off(1).into_iter();
    for (prompt, steps) in [(5, 2), (150, 3), (2, 1), (30, 1)] {
        sequence.tokens.extend(text.by_ref().take(prompt));
        prefill(rig, &mut sequence, &mut reference, prompt)?;
        decode(rig, slice::from_mut(&mut sequence), slice::from_mut(&mut reference), steps)?;
    }
    Ok(())
}

/// One token over and over makes a block's keys equal, where a series for its triangular inverse loses every digit.
pub fn repeated_keys<B: Backend>(rig: &mut Rig<B>) -> Check {
    let (mut sequences, mut references) = ([rig.sequence(0, 140)?], [Reference::new(rig)?]);
    let token = sequences[0].tokens[0];
    sequences[0].tokens[..130].fill(token);
    prefill(rig, &mut sequences[0], &mut references[0], 128)?;
    decode(rig, &mut sequences, &mut references, 2)
}

/// A copy continues as its original does, and copying it back undoes a run.
pub fn copy_state<B: Backend>(rig: &mut Rig<B>) -> Check {
    let mut start = rig.sequence(0, 73)?;
    rig.prefill(&mut start, 70, Outputs::None)?;
    let saved = rig.state()?;
    rig.copy_state(start.state, saved)?;
    let resume = |rig: &mut Rig<B>, state| {
        let mut sequences = [Sequence { state, ..start.clone() }];
        let mut print = bits::prefill(rig, &mut sequences[0], &[3])?;
        print.record(rig.decode(&mut sequences, 2)?.concat(), &rig.logits(0)?).map(|()| print)
    };
    let first = resume(rig, start.state)?;
    ensure!(resume(rig, start.state)? != first, "a run left the state as it was");
    rig.copy_state(saved, start.state)?;
    ensure!(resume(rig, start.state)? == first, "a restored state gives other bits");
    ensure!(resume(rig, saved)? == first, "a copy of a state gives other bits");
    Ok(())
}

/// The snapshots that chunks leave on their way go on as the sequence does, and so do an MTP layer's guesses.
pub fn snapshots<B: Backend>(rig: &mut Rig<B>) -> Check {
    const PROMPT: usize = 200;
    let mut drafter = rig.model.graph.has_mtp().then(|| rig.drafter(1, rig.model.graph.vocab())).transpose()?;
    let mut go_on = |rig: &mut Rig<B>, mut sequence: Sequence| {
        let mut print = bits::Fingerprint::default();
        if let Some(drafter) = &mut drafter {
            rig.guess(drafter, Launch { rows: &[sequence.row()], steps: 1 })?;
            print.record([], &rig.backend.logits(drafter, 0)?)?;
        }
        Ok::<_, Failure>([print, bits::prefill(rig, &mut sequence, &[PROMPT])?])
    };
    // The first snapshot is the second row of its chunk, and the last ends one.
    let mut passing = rig.sequence(0, PROMPT)?;
    passing.snapshots = vec![(64, rig.state()?), (128, rig.state()?), (192, rig.state()?)];
    for chunk in [62, 130] {
        rig.prefill(&mut passing, chunk, Outputs::None)?;
    }
    for &(position, state) in passing.snapshots.iter().rev() {
        let mut stopping = rig.sequence(0, PROMPT)?;
        for chunk in [62, position - 62] {
            rig.prefill(&mut stopping, chunk, Outputs::None)?;
        }
        let resumed = go_on(rig, Sequence { state, ..stopping.clone() })?;
        ensure!(resumed == go_on(rig, stopping)?, "the snapshot at {position} gives other bits");
    }
    Ok(())
}
