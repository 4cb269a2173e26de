//! A model on a back end: the least of an engine that the checks need.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use soliton_graph::random::hash;
use soliton_graph::{
    CacheGroup, LogitsProcessors, Lora, Pictures, Placed, Sampled, Sampling, SourceError, Tensor, TensorSource,
    TokenId, WeightSpec,
};
use soliton_plan::{
    Backend, Bindings, Chunk, DecodeRow, Drafts, Error, Launch, LoadedLora, Mode, OnStep, Outputs, PAGE_POSITIONS,
    PageId, Split, StateId, Target, Verified, wavefront_cut,
};

use crate::helper::Helper;
use crate::reference::{Distances, Numerics, Reference};
use crate::{Check, Failure, Model, ensure};

/// Positions that a sequence may decode past its prompt.
const HEADROOM: usize = 24;

#[derive(Clone, Debug)]
pub struct Sequence {
    /// The prompt, the token that the first decode step is fed, and then each pick.
    pub tokens: Vec<TokenId>,
    pub pictures: Vec<Placed>,
    /// For the reference, and for the back end.
    pub lora: Option<(Arc<Lora>, LoadedLora)>,
    /// How many of the tokens are in the cache.
    pub position: usize,
    /// The positions that decode computed. The others had prefill's arithmetic.
    pub decoded: BTreeSet<usize>,
    /// A table for each group of the cache, interleaved.
    pub pages: Vec<PageId>,
    pub state: StateId,
    /// See [`Chunk::snapshots`]. Each chunk takes those that it reaches.
    pub snapshots: Vec<(usize, StateId)>,
    pub sampling: Sampling,
    pub processors: Option<LogitsProcessors>,
    pub stops: Vec<TokenId>,
}

impl Sequence {
    /// Prompt tokens that are not in the cache yet.
    pub fn pending(&self) -> usize {
        self.tokens.len() - 1 - self.position
    }

    /// Gives up the pages that are wholly behind a window, which a back end must then not touch.
    fn release_pages(&mut self, groups: &[CacheGroup]) {
        for (index, pages) in self.pages.chunks_mut(groups.len()).enumerate() {
            for (page, group) in pages.iter_mut().zip(groups) {
                if index < group.first_visible(self.position) / PAGE_POSITIONS {
                    *page = PageId::NONE;
                }
            }
        }
    }

    fn loaded_lora(&self) -> Option<&LoadedLora> {
        self.lora.as_ref().map(|(_, loaded)| loaded)
    }

    pub fn row(&self) -> DecodeRow<'_> {
        let Self { position, state, sampling, .. } = *self;
        let token = self.tokens[position];
        DecodeRow {
            token,
            position,
            settled: position,
            rope_lag: Pictures(&self.pictures).rope_lag(position),
            lora: self.loaded_lora(),
            pages: &self.pages,
            state,
            sampling,
            processors: self.processors.as_ref(),
            stops: &self.stops,
        }
    }
}

/// Another source's tensors, each edited in place.
pub struct Edited<'a, F>(pub &'a dyn TensorSource, pub F);

impl<F: Fn(&WeightSpec, &Tensor, &mut [u8]) + Send + Sync> TensorSource for Edited<'_, F> {
    fn format(&self, spec: &WeightSpec) -> Result<soliton_graph::Format, SourceError> {
        self.0.format(spec)
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        let tensor = self.0.tensor(spec)?;
        let mut data = tensor.data.to_vec();
        self.1(spec, &tensor, &mut data);
        Ok(Tensor { data: data.into(), ..tensor })
    }
}

pub struct Rig<'a, B: Backend> {
    pub backend: &'a mut B,
    pub model: &'a Model,
    /// With one, plans are split.
    pub helper: Option<Helper>,
    pub distances: Distances,
    weights: B::Weights,
    cache: B::Cache,
    groups: Vec<CacheGroup>,
    pages: usize,
    states: usize,
    programs: HashMap<Target, (Verified, B::Program)>,
    latest: Option<Target>,
}

impl<'a, B: Backend> Rig<'a, B> {
    pub fn new(backend: &'a mut B, model: &'a Model) -> Result<Self, Failure> {
        let weights = backend.load_weights(&model.graph, &model.weights)?;
        let cache = backend.new_cache(&model.graph)?;
        Ok(Self {
            backend,
            model,
            helper: None,
            distances: Distances::default(),
            weights,
            cache,
            groups: model.graph.cache_groups(),
            pages: 0,
            states: 0,
            programs: HashMap::new(),
            latest: None,
        })
    }

    /// Loads other weights, and returns the old ones.
    pub fn replace_weights(&mut self, source: &dyn TensorSource) -> Result<B::Weights, Failure> {
        let weights = self.backend.load_weights(&self.model.graph, source)?;
        Ok(std::mem::replace(&mut self.weights, weights))
    }

    /// Runs `work` with weights that are all NaN.
    pub fn with_nan_weights(&mut self, work: impl FnOnce(&mut Self) -> Check) -> Check {
        // Set bits are NaN in every format.
        let nan = Edited(&self.model.weights, |_: &WeightSpec, _: &Tensor, data: &mut [u8]| data.fill(0xFF));
        let weights = self.replace_weights(&nan)?;
        let result = work(self);
        self.weights = weights;
        result
    }

    /// A seeded prompt on new pages, which are shuffled. Growing the cache must keep the other sequences' pages.
    pub fn sequence(&mut self, seed: u64, prompt: usize) -> Result<Sequence, Failure> {
        let first = self.pages;
        self.pages += (prompt + HEADROOM).div_ceil(PAGE_POSITIONS) * self.groups.len();
        self.backend.grow_cache(&mut self.cache, self.pages)?;
        let mut pages: Vec<_> = (first..self.pages).map(PageId::from_index).collect();
        pages.sort_by_key(|page| hash(seed, page.0.into()));
        if pages.is_sorted() {
            pages.reverse();
        }
        let vocab = self.model.graph.vocab() as u64;
        let tokens = (0..=prompt as u64).map(|index| TokenId((hash(seed, index) % vocab) as u32)).collect();
        // Greedy decoding of random weights soon repeats one token, which would hide a stale input.
        let sampling = Sampling { temperature: 1.0, seed, ..Sampling::GREEDY };
        Ok(Sequence {
            tokens,
            pictures: vec![],
            lora: None,
            position: 0,
            decoded: BTreeSet::new(),
            pages,
            state: self.state()?,
            snapshots: vec![],
            sampling,
            processors: None,
            stops: vec![],
        })
    }

    /// A new state. Growing must keep the others.
    pub fn state(&mut self) -> Result<StateId, Error> {
        self.states += 1;
        self.backend.grow_states(&mut self.cache, self.states)?;
        Ok(StateId::from_index(self.states - 1))
    }

    pub fn copy_state(&mut self, from: StateId, to: StateId) -> Result<(), Error> {
        self.backend.copy_state(&mut self.cache, from, to)
    }

    /// A sequence whose prompt is in the cache.
    pub fn prefilled(&mut self, seed: u64, prompt: usize) -> Result<Sequence, Failure> {
        let mut sequence = self.sequence(seed, prompt)?;
        self.prefill_rest(&mut sequence)?;
        Ok(sequence)
    }

    /// Prefilled sequences of mixed lengths. The first is about to cross a page, and the third is empty.
    pub fn batch(&mut self, rows: usize) -> Result<Vec<Sequence>, Failure> {
        let prompt = |row: usize| [62, 9, 0, 65].get(row).copied().unwrap_or(1 + row % 7);
        (0..rows).map(|row| self.prefilled(row as u64, prompt(row))).collect()
    }

    /// Fills all of a sequence's pages, and its state, with NaN.
    pub fn poison(&mut self, sequence: &Sequence) -> Check {
        let tokens = vec![TokenId(0); sequence.pages.len() / self.groups.len() * PAGE_POSITIONS + 1];
        self.with_nan_weights(|rig| rig.prefill_rest(&mut Sequence { tokens, position: 0, ..sequence.clone() }))
    }

    pub fn prefill_rest(&mut self, sequence: &mut Sequence) -> Check {
        while sequence.pending() > 0 {
            self.prefill(sequence, 256, Outputs::None)?;
        }
        Ok(())
    }

    /// Prefills up to `chunk` prompt tokens, with the plan for that many.
    pub fn prefill(
        &mut self,
        sequence: &mut Sequence,
        chunk: usize,
        outputs: Outputs,
    ) -> Result<Vec<Sampled>, Failure> {
        let (position, rows) = (sequence.position, chunk.min(sequence.pending()));
        let tokens = &sequence.tokens[position..][..rows];
        let processors = sequence.processors.as_ref();
        let reached = sequence.snapshots.iter().filter(|(at, _)| (position + 1..=position + rows).contains(at));
        let snapshots = &reached.copied().collect::<Vec<_>>();
        let (pages, state) = (&sequence.pages, sequence.state);
        let (pictures, lora) = (Pictures(&sequence.pictures), sequence.loaded_lora());
        let work = Chunk { tokens, position, pages, state, snapshots, pictures, lora, outputs, processors };
        let mode = Mode::Prefill { rows: chunk };
        let results =
            self.run((mode, lora.is_some()), position, rows, |backend, bindings| backend.prefill(bindings, &work))?;
        ensure!(results.len() == outputs.rows(), "prefill gave {} results for {} rows", results.len(), outputs.rows());
        self.in_vocabulary(&results)?;
        sequence.position += rows;
        sequence.release_pages(&self.groups);
        Ok(results)
    }

    pub fn launch_with(&mut self, rows: &[DecodeRow], steps: usize, on_step: OnStep) -> Result<(), Error> {
        let (mode, launch) = (Mode::Decode { rows: rows.len() }, Launch { rows, steps });
        self.run((mode, rows.iter().any(|row| row.lora.is_some())), 0, rows.len(), |backend, bindings| {
            backend.decode(bindings, &launch, on_step)
        })
    }

    /// The picks of one launch, as `[step][row]`.
    pub fn launch(&mut self, rows: &[DecodeRow], steps: usize) -> Result<Vec<Vec<Sampled>>, Failure> {
        let mut picks = Vec::new();
        self.launch_with(rows, steps, &mut |step| {
            picks.push(step.to_vec());
            ControlFlow::Continue(())
        })?;
        let may_stop = rows.iter().all(|row| !row.stops.is_empty());
        ensure!(may_stop || picks.len() == steps, "a launch of {steps} steps gave {}", picks.len());
        for step in &picks {
            ensure!(step.len() == rows.len(), "a step gave {} tokens for {} rows", step.len(), rows.len());
            self.in_vocabulary(step)?;
        }
        Ok(picks)
    }

    /// Advances the sequences together, in one launch unless there is a helper. Gives the picks as `[step][row]`.
    pub fn decode(&mut self, sequences: &mut [Sequence], steps: usize) -> Result<Vec<Vec<Sampled>>, Failure> {
        if self.helper.is_some() && steps > 1 {
            return (0..steps).map(|_| Ok(self.decode(sequences, 1)?.concat())).collect();
        }
        let picks = self.launch(&sequences.iter().map(Sequence::row).collect::<Vec<_>>(), steps)?;
        for (row, sequence) in sequences.iter_mut().enumerate() {
            sequence.tokens.truncate(sequence.position + 1);
            sequence.tokens.extend(picks.iter().map(|step| step[row].token));
            sequence.decoded.extend(sequence.position..sequence.position + picks.len());
            sequence.position += picks.len();
            sequence.release_pages(&self.groups);
            if let Some(processors) = &mut sequence.processors {
                picks.iter().for_each(|step| processors.push(step[row].token));
            }
        }
        Ok(picks)
    }

    /// A program that guesses among the first `tokens`.
    pub fn drafter(&mut self, rows: usize, tokens: usize) -> Result<B::Program, Error> {
        let graph = &self.model.graph;
        let target = Target { draft: Some(tokens), ..self.backend.target(graph, Mode::Decode { rows }) };
        let plan = soliton_plan::compile(graph, target, |plan, step| self.backend.tiles(plan, step))?;
        self.backend.prepare(plan, &self.weights)
    }

    /// The tokens of a launch of such a program, as `[step][row]`.
    pub fn guess(&mut self, program: &mut B::Program, launch: Launch) -> Result<Vec<Vec<TokenId>>, Error> {
        let bindings = Bindings { program, weights: &self.weights, cache: &mut self.cache, mailbox: None, trace: None };
        let mut tokens = Vec::new();
        self.backend.decode(bindings, &launch, &mut |step| {
            tokens.push(step.iter().map(|pick| pick.token).collect());
            ControlFlow::Continue(())
        })?;
        Ok(tokens)
    }

    pub fn check_drafts(
        &mut self,
        (program, launch, checks): (&mut B::Program, Launch, &[Range<usize>]),
        rows: &[DecodeRow],
    ) -> Result<Vec<(TokenId, Sampled)>, Error> {
        let drafts = Drafts { program, launch, checks };
        let mode = Mode::Decode { rows: rows.len() };
        self.run((mode, rows.iter().any(|row| row.lora.is_some())), 0, rows.len(), |backend, bindings| {
            backend.check_drafts(drafts, bindings, rows)
        })
    }

    /// An output row's logits, from the latest run.
    pub fn logits(&mut self, row: usize) -> Result<Vec<f32>, Failure> {
        let program = self.latest.and_then(|target| self.programs.get(&target)).map(|(_, program)| program);
        let logits = self.backend.logits(program.ok_or_else(|| Failure("nothing has run".into()))?, row)?;
        let vocab = self.model.graph.vocab();
        ensure!(logits.len() == vocab, "there are {} logits for a vocabulary of {vocab}", logits.len());
        Ok(logits)
    }

    /// Compares an output row of the latest run with the reference, and returns its logits.
    pub fn check_logits(&mut self, row: usize, reference: &mut Reference) -> Result<Vec<f32>, Failure> {
        let logits = self.logits(row)?;
        self.distances.check(reference, &logits)?;
        Ok(logits)
    }

    pub fn numerics(&self) -> Numerics {
        Numerics::of(self.backend, &self.model.graph)
    }

    /// Makes later runs of this plan's target use it.
    pub fn install(&mut self, plan: Verified) -> Check {
        self.programs.insert(plan.target, (plan.clone(), self.backend.prepare(plan, &self.weights)?));
        Ok(())
    }

    /// Does `work` with the program for `rows` rows from `position`, while the helper, if any, serves its jobs.
    fn run<T>(
        &mut self,
        (mode, adapted): (Mode, bool),
        position: usize,
        rows: usize,
        work: impl FnOnce(&mut B, Bindings<'_, B>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let cuttable = matches!(mode, Mode::Prefill { .. }) && wavefront_cut(position, rows).is_some();
        let split = match self.helper.as_ref().map_or(Split::Off, |helper| helper.split) {
            Split::Wavefront if !cuttable => Split::Plain,
            split => split,
        };
        let target =
            *self.latest.insert(Target { split, ..self.backend.target(&self.model.graph, mode).adapted_if(adapted) });
        let (plan, program) = match self.programs.entry(target) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let plan =
                    soliton_plan::compile(&self.model.graph, target, |plan, step| self.backend.tiles(plan, step))?;
                entry.insert((plan.clone(), self.backend.prepare(plan, &self.weights)?))
            }
        };
        let mailbox = self.helper.as_ref().map(|helper| &helper.mailbox);
        let bindings = Bindings { program, weights: &self.weights, cache: &mut self.cache, mailbox, trace: None };
        match &self.helper {
            Some(helper) => helper.serving(plan, position, rows, || work(self.backend, bindings)),
            None => work(self.backend, bindings),
        }
    }

    fn in_vocabulary(&self, picks: &[Sampled]) -> Check {
        let vocab = self.model.graph.vocab();
        for pick in picks {
            ensure!(pick.token.index() < vocab, "token {} is outside the vocabulary of {vocab}", pick.token.0);
        }
        Ok(())
    }
}
