//! An MTP layer: its guesses after each kind of run, and a round of guesses with their check.

use std::slice;

use soliton_graph::{LogitsProcessors, Penalties, Sampling, TokenId};
use soliton_plan::{Backend, DecodeRow, Launch, Outputs, SEGMENT};

use crate::reference::Reference;
use crate::rig::{Rig, Sequence};
use crate::{Check, Failure, accuracy, ensure};

/// Guesses after no tokens, after chunks, after steps and after rows of one sequence, on a state full of NaN. The
/// model's own logits must not notice.
pub fn guesses<B: Backend>(rig: &mut Rig<B>) -> Check {
    let vocab = rig.model.graph.vocab();
    let (mut alone, mut together) = (rig.drafter(1, vocab)?, rig.drafter(2, SEGMENT.min(vocab))?);
    let (mut sequence, mut reference) = (rig.sequence(0, 59)?, Reference::new(rig)?);
    rig.poison(&sequence)?;
    check_guesses(rig, &mut alone, &[&sequence], 2).map_err(|failure| failure.within("at the start"))?;
    for chunk in [1, 37, 21] {
        rig.prefill(&mut sequence, chunk, Outputs::None)?;
        check_guesses(rig, &mut alone, &[&sequence], 1).map_err(|failure| failure.within("after a chunk"))?;
    }
    accuracy::decode(rig, slice::from_mut(&mut sequence), slice::from_mut(&mut reference), 2)?;
    check_guesses(rig, &mut alone, &[&sequence], 4).map_err(|failure| failure.within("after steps"))?;

    sequence.tokens.extend([5, 9, 2].map(TokenId));
    let states = [sequence.state, rig.state()?, rig.state()?];
    let row = |(index, state)| {
        let position = sequence.position + index;
        DecodeRow { token: sequence.tokens[position], position, state, ..sequence.row() }
    };
    rig.launch(&states.into_iter().enumerate().map(row).collect::<Vec<_>>(), 1)?;
    // It goes on from the second of the three rows.
    sequence.decoded.extend(sequence.position..sequence.position + 2);
    (sequence.position, sequence.state) = (sequence.position + 2, states[1]);
    let other = rig.prefilled(1, 6)?;
    check_guesses(rig, &mut together, &[&other, &sequence], 3).map_err(|failure| failure.within("after rows"))?;
    accuracy::decode(rig, slice::from_mut(&mut sequence), slice::from_mut(&mut reference), 1)
}

/// Checks the last step's logits. The evaluator follows the back end's picks.
fn check_guesses<B: Backend>(
    rig: &mut Rig<B>,
    program: &mut B::Program,
    sequences: &[&Sequence],
    steps: usize,
) -> Check {
    let rows: Vec<_> = sequences.iter().map(|sequence| sequence.row()).collect();
    let picks = rig.guess(program, Launch { rows: &rows, steps })?;
    for (row, sequence) in sequences.iter().enumerate() {
        let mut reference = Reference::new(rig)?;
        if let Some(last) = sequence.position.checked_sub(1) {
            reference.at(sequence, last);
        }
        reference.guess(rows[row].token);
        picks[..steps - 1].iter().for_each(|step| reference.guess(step[row]));
        let logits = rig.backend.logits(program, row)?;
        reference.logits.truncate(logits.len());
        rig.distances.check(&mut reference, &logits)?;
    }
    Ok(())
}

/// A round gives the bits of its guesses taken as plain steps, with each in the penalties of the rows after it.
pub fn round<B: Backend>(rig: &mut Rig<B>) -> Check {
    const DEPTHS: [usize; 3] = [3, 0, 2];
    // Only two tokens are likely, and each pick of one turns the choice to the other.
    let penalties = Penalties { frequency: 20.0, ..Penalties::NONE };
    let processors = LogitsProcessors::new(penalties, &[(TokenId(3), 100.0), (TokenId(4), 90.0)], &[]);
    let batch = |rig: &mut Rig<B>| {
        let mut sequences = rig.batch(DEPTHS.len())?;
        sequences[0].processors = Some(processors.clone());
        sequences[0].sampling = Sampling::GREEDY;
        Ok::<_, Failure>(sequences)
    };
    let mut drafter = rig.drafter(2, rig.model.graph.vocab())?;
    let (sequences, mut twins) = (batch(rig)?, batch(rig)?);
    let (mut rows, mut checks) = (Vec::new(), Vec::new());
    for (sequence, depth) in sequences.iter().zip(DEPTHS) {
        rows.push(sequence.row());
        checks.extend((depth > 0).then(|| rows.len()..rows.len() + depth));
        for position in (sequence.position + 1..).take(depth) {
            rows.push(DecodeRow { token: TokenId(0), position, state: rig.state()?, ..sequence.row() });
        }
    }
    let drafting = [sequences[0].row(), sequences[2].row()];
    let mut round = rig.check_drafts((&mut drafter, Launch { rows: &drafting, steps: 3 }, &checks), &rows)?.into_iter();

    let guesses = rig.guess(&mut drafter, Launch { rows: &[twins[0].row(), twins[2].row()], steps: 3 })?;
    for (index, (twin, depth)) in twins.iter_mut().zip(DEPTHS).enumerate() {
        let guessed = guesses[..depth].iter().map(|step| step[index / 2]);
        for (step, token) in [twin.row().token].into_iter().chain(guessed).enumerate() {
            twin.processors.iter_mut().filter(|_| step > 0).for_each(|processors| processors.push(token));
            let position = twin.position + step;
            let expected = rig.launch(&[DecodeRow { token, position, settled: position, ..twin.row() }], 1)?[0][0];
            let got = round.next();
            ensure!(
                got == Some((token, expected)),
                "row {step} of sequence {index} has {got:?}, and not {token:?} with {expected:?}"
            );
        }
    }
    Ok(())
}
