//! A back end that behaves as another does, but for one thing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use soliton_graph::{Graph, Sampled, TensorSource, TokenId};
use soliton_plan::{
    Arithmetic, Backend, Bindings, Builder, Chunk, Counters, Error, Launch, Mailbox, Mode, OnStep, Pause, Plan,
    Progress, StateId, Step, Target, Tile, Verified,
};

pub enum Quirk {
    /// It never copies a recurrent state, so a replay starts from what the invalid run left.
    NeverRestores,
    /// It builds no program for steps of several rows while this is locked.
    SlowToBuild(Arc<Mutex<()>>),
    /// It offers each chunk three pauses before it runs it. This has each program's address, and its latest chunk.
    Pauses(HashMap<usize, (Vec<TokenId>, usize)>),
}

pub struct Quirky<B>(pub B, pub Quirk);

macro_rules! delegate {
    (&self $($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $result {
            self.0.$name($($arg),*)
        })*
    };
    (&mut self $($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $($arg: $type),*) -> $result {
            self.0.$name($($arg),*)
        })*
    };
}

fn unwrapped<B: Backend>(bindings: Bindings<'_, Quirky<B>>) -> Bindings<'_, B> {
    let Bindings { program, weights, cache, mailbox, trace } = bindings;
    Bindings { program, weights, cache, mailbox, trace }
}

impl<B: Backend> Backend for Quirky<B> {
    type Weights = B::Weights;
    type Cache = B::Cache;
    type Program = B::Program;

    fn copy_state(&mut self, cache: &mut B::Cache, from: StateId, to: StateId) -> Result<(), Error> {
        if matches!(self.1, Quirk::NeverRestores) { Ok(()) } else { self.0.copy_state(cache, from, to) }
    }

    fn builder(&self, graph: &Arc<Graph>, source: &dyn TensorSource) -> Result<Builder<B::Program>, Error> {
        let builder = self.0.builder(graph, source)?;
        let Quirk::SlowToBuild(gate) = &self.1 else { return Ok(builder) };
        let gate = Arc::clone(gate);
        Ok(Arc::new(move |target| {
            if target.decode && target.rows > 1 {
                drop(gate.lock());
            }
            builder(target)
        }))
    }

    fn prefill(&mut self, bindings: Bindings<'_, Self>, chunk: &Chunk<'_>) -> Result<Vec<Sampled>, Error> {
        self.0.prefill(unwrapped(bindings), chunk)
    }

    fn prefill_until(
        &mut self,
        bindings: Bindings<'_, Self>,
        chunk: &Chunk<'_>,
        pause: Pause<'_>,
    ) -> Result<Progress, Error> {
        if let Quirk::Pauses(latest) = &mut self.1 {
            let this = (chunk.tokens.to_vec(), chunk.position);
            let before = latest.insert(std::ptr::from_ref(bindings.program).addr(), this.clone());
            assert!(pause.from == 0 || before.is_none_or(|before| before == this), "another chunk took the scratch");
            if let Some(at) = (pause.from + 1..=3).find(|_| (pause.is_wanted)()) {
                return Ok(Progress::Paused(at));
            }
        }
        self.prefill(bindings, chunk).map(Progress::Done)
    }

    fn score(&mut self, bindings: Bindings<'_, Self>, first: usize, tokens: &[TokenId]) -> Result<Vec<Sampled>, Error> {
        self.0.score(unwrapped(bindings), first, tokens)
    }

    fn decode(&mut self, bindings: Bindings<'_, Self>, launch: &Launch<'_>, on_step: OnStep<'_>) -> Result<(), Error> {
        self.0.decode(unwrapped(bindings), launch, on_step)
    }

    delegate! { &self
        name() -> String;
        counters() -> Counters;
        arithmetic() -> Arithmetic;
        free_memory() -> Result<u64, Error>;
        target(graph: &Graph, mode: Mode) -> Target;
        tiles(plan: &Plan, step: &Step) -> Vec<Tile>;
        weight_bytes(graph: &Graph, source: &dyn TensorSource) -> Result<Vec<u64>, Error>;
        lora_bytes(graph: &Graph, lora: &soliton_graph::Lora) -> u64;
        page_bytes(graph: &Graph) -> u64;
        state_bytes(graph: &Graph) -> u64;
    }

    delegate! { &mut self
        read_bandwidth() -> Result<f64, Error>;
        load_weights(graph: &Graph, source: &dyn TensorSource) -> Result<B::Weights, Error>;
        load_lora(graph: &Graph, lora: &soliton_graph::Lora) -> Result<soliton_plan::LoadedLora, Error>;
        new_cache(graph: &Graph) -> Result<B::Cache, Error>;
        grow_cache(cache: &mut B::Cache, pages: usize) -> Result<(), Error>;
        grow_states(cache: &mut B::Cache, states: usize) -> Result<(), Error>;
        new_mailbox(rows: usize, width: usize) -> Result<Mailbox, Error>;
        prepare(plan: Verified, weights: &B::Weights) -> Result<B::Program, Error>;
        logits(program: &B::Program, row: usize) -> Result<Vec<f32>, Error>;
    }
}
