//! Puts other weights under the same programs, once no job is left that began on the old ones.

use std::collections::HashMap;
use std::sync::Arc;

use soliton_graph::{Format, Graph, Op, Sampling, SourceError, SourceFile, Tensor, TensorSource, TokenId, WeightSpec};
use soliton_plan::{Backend, Chunk, Outputs, StateId};

use super::Scheduler;
use crate::Error;
use crate::job::SequenceId;
use crate::slot::Slot;
use crate::states::States;

pub(crate) struct Swap {
    pub new: Arc<dyn TensorSource>,
    pub old: Arc<dyn TensorSource>,
    pub reply: flume::Sender<Result<(), Error>>,
}

/// The probe meets every weight but the embeddings of the tokens that it leaves out.
pub(crate) fn check_embedding(graph: &Graph, source: &dyn TensorSource) -> Result<(), Error> {
    for node in graph.model_nodes() {
        let Op::Embedding { table } = node.op else { continue };
        let spec = graph.weight(table);
        let tensor = source.tensor(spec).map_err(|error| Error::Model(error.to_string()))?;
        // A fold, unlike a search, vectorises.
        let is_finite = |row| tensor.decode_row(row).iter().fold(true, |all, value| all & value.is_finite());
        if let Some(row) = (0..tensor.rows).find(|&row| !is_finite(row)) {
            return Err(Error::Model(format!("row {row} of {} holds NaN or infinity", spec.name)));
        }
    }
    Ok(())
}

/// Says whether `source` has any MTP layer of `graph`, in the `formats` that its programs are for. If not, the source
/// that is returned has zeros in its place: a tuned model is exported without one, and must still be served.
pub(crate) fn with_mtp_of(
    graph: &Graph,
    formats: &[Format],
    source: Arc<dyn TensorSource>,
) -> (Arc<dyn TensorSource>, bool) {
    let layer = || graph.mtp_weights().iter().rev().zip(formats.iter().rev().copied());
    if layer().all(|(spec, format)| source.format(spec).is_ok_and(|own| own == format)) {
        return (source, true);
    }
    (Arc::new(Zeroed { source, formats: layer().map(|(spec, format)| (spec.name.clone(), format)).collect() }), false)
}

struct Zeroed {
    source: Arc<dyn TensorSource>,
    /// Of the slots that are zeros, by name.
    formats: HashMap<String, Format>,
}

impl TensorSource for Zeroed {
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        self.formats.get(&spec.name).map_or_else(|| self.source.format(spec), |&format| Ok(format))
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        let Some(&format) = self.formats.get(&spec.name) else { return self.source.tensor(spec) };
        Tensor::from_rows(format, spec.rows, spec.columns, |_, _, _| Ok(()))
    }

    fn files(&self) -> Vec<Arc<dyn SourceFile>> {
        self.source.files()
    }
}

impl<B: Backend> Scheduler<B> {
    /// Does the oldest swap, if there is one. Nothing is running.
    pub(super) fn swap(&mut self) -> bool {
        let Some(swap) = self.swaps.pop_front() else { return false };
        while self.evict() {}
        self.memory.trim(0);
        let outcome = self.replace_weights(&swap).map_err(|error| self.judge(error));
        self.publish();
        let _ = swap.reply.send(outcome);
        true
    }

    fn replace_weights(&mut self, Swap { new, old, .. }: &Swap) -> Result<(), Error> {
        // A model that is split has filled the device, and may have filled the host.
        let footprint = self.fit.footprint;
        let two_fit = footprint.offloaded == 0 && footprint.weights <= self.memory.unallocated_bytes();
        let mut kept = self.runner.unload().filter(|_| two_fit);
        let mut loaded = self.runner.load_weights(&**new);
        if matches!(loaded, Err(Error::OutOfMemory(_))) && kept.take().is_some() {
            loaded = self.runner.load_weights(&**new);
        }
        let Err(error) = loaded.and_then(|()| self.probe()) else { return Ok(()) };
        drop(self.runner.unload());
        match kept {
            Some(weights) => self.runner.restore(weights),
            None => self.runner.load_weights(&**old).map_err(|cause| {
                Error::Lost(format!("the new weights failed ({error}), and the old ones did not load again: {cause}"))
            })?,
        }
        Err(error)
    }

    /// Checks that a short prompt gives a finite result.
    fn probe(&mut self) -> Result<(), Error> {
        let mut slot = Slot::new(SequenceId::PROBE, &self.runner.graph);
        let outcome = self.probe_in(&mut slot);
        self.memory.release(&mut slot);
        outcome
    }

    fn probe_in(&mut self, slot: &mut Slot) -> Result<(), Error> {
        let (rows, vocab) = (self.runner.shortest_prepared_chunk(), self.runner.graph.vocab());
        self.memory.give_states(&mut self.runner, slot)?;
        self.memory.extend(&mut self.runner, slot, rows, 0)?;
        let tokens: Vec<_> = (0..rows).map(|position| TokenId::from_index(position % vocab)).collect();
        let (state, outputs) = (slot.states.as_ref().map_or(StateId(0), |s| s.live), Outputs::Sample(Sampling::GREEDY));
        let chunk = Chunk::first(&tokens, slot.tables.entries(), state, outputs);
        let results = self.runner.prefill(&chunk, slot.states.as_ref().and_then(States::backup))?;
        if results[0].logprob.is_finite() { Ok(()) } else { Err(Error::not_finite(rows - 1)) }
    }
}
