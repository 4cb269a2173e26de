//! Rows with adapters of their own.

use std::slice;
use std::sync::Arc;

use soliton_graph::random::hash;
use soliton_graph::{Graph, Lora, LowRank};
use soliton_plan::{Backend, Outputs};

use crate::bits::Fingerprint;
use crate::reference::{Distances, Reference};
use crate::rig::{Rig, Sequence};
use crate::{Check, Failure, accuracy, ensure};

/// Factors for every `stride`th matrix, whose terms are about a third as large as the products that they join.
pub fn random_lora(graph: &Graph, seed: u64, rank: usize, stride: usize) -> Lora {
    let factors = graph.adaptable_weights().step_by(stride).map(|weight| {
        let spec = graph.weight(weight);
        let numbers = |which: u64, count: usize, depth: usize| {
            let key = hash(hash(seed, weight.0.into()), which);
            (0..count as u64).map(|at| f32::from(hash(key, at) as i16) / 32768.0 / (depth as f32).sqrt()).collect()
        };
        let (a, b) = (numbers(0, rank * spec.columns, spec.columns), numbers(1, spec.rows * rank, rank));
        (weight, LowRank { rank, a, b })
    });
    Lora(factors.collect())
}

/// Rows take these ranks and strides in turn. With no rank, they have no adapter.
const KINDS: [(usize, usize); 4] = [(16, 1), (0, 1), (3, 2), (37, 3)];

fn sequence<B: Backend>(rig: &mut Rig<B>, row: usize, prompt: usize) -> Result<Sequence, Failure> {
    let mut sequence = rig.sequence(row as u64, prompt)?;
    if let (rank @ 1.., stride) = KINDS[row % KINDS.len()] {
        let graph = &rig.model.graph;
        let lora = random_lora(graph, row as u64, rank, stride);
        let loaded = rig.backend.load_lora(graph, &lora.clone().by_slot(graph))?;
        sequence.lora = Some((Arc::new(lora), loaded));
    }
    Ok(sequence)
}

/// The right logits in prefill, alone and in a batch, and not those of the base.
pub fn equations<B: Backend>(rig: &mut Rig<B>) -> Check {
    let mut references = vec![Reference::new(rig)?; KINDS.len()];
    let mut sequences = Vec::new();
    for (row, reference) in references.iter_mut().enumerate() {
        sequences.push(sequence(rig, row, [21, 3, 5, 9][row])?);
        accuracy::prefill(rig, &mut sequences[row], reference, 64)?;
    }
    accuracy::decode(rig, &mut sequences[..1], &mut references, 2)?;
    accuracy::decode(rig, &mut sequences, &mut references, 2)?;

    let base = Sequence { lora: None, ..sequences[0].clone() };
    let mut distances = Distances::default();
    distances.record(Reference::new(rig)?.at(&base, base.position - 1), &rig.logits(0)?);
    ensure!(distances.finish().is_err(), "it also passes against a reference with no adapter");
    Ok(())
}

/// A row has the same bits alone, where one with no adapter takes the plain plan, as among `rows`. Nor do chunks matter.
pub fn among<B: Backend>(rig: &mut Rig<B>, rows: usize) -> Check {
    let mut batch = Vec::new();
    for row in 0..rows {
        batch.push(sequence(rig, row, 2 + row % 5)?);
        rig.prefill_rest(&mut batch[row])?;
    }
    let picks = rig.decode(&mut batch, 2)?;
    let logits = (0..rows).map(|row| rig.logits(row)).collect::<Result<Vec<_>, _>>()?;
    for row in rows - KINDS.len()..rows {
        let (mut alone, mut together) = (Fingerprint::default(), Fingerprint::default());
        together.record(picks.iter().map(|step| step[row]), &logits[row])?;
        let mut sequence = sequence(rig, row, 2 + row % 5)?;
        if rig.model.graph.recurrences().is_empty() {
            rig.prefill(&mut sequence, 1, Outputs::None)?;
        }
        rig.prefill_rest(&mut sequence)?;
        alone.record(rig.decode(slice::from_mut(&mut sequence), 2)?.concat(), &rig.logits(0)?)?;
        ensure!(alone == together, "row {row} gives {alone:?} alone, and {together:?} among {rows}");
    }
    Ok(())
}
