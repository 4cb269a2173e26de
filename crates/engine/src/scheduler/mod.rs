//! The engine's thread: takes commands, and chooses each chunk and launch.

mod admit;
mod decode;
mod guesses;
mod prefill;
mod swap;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use soliton_graph::Sampled;
use soliton_plan::Backend;

use crate::engine::Command;
use crate::history::{Arithmetic, History};
use crate::job::SequenceId;
use crate::job::{Job, Kind};
use crate::memory::Memory;
use crate::programs::widest;
use crate::runner::Runner;
use crate::slot::Slot;
use crate::speculation::Speculator;
use crate::status::Status;
use crate::{Error, Fit, Settings, Stats, Trace};
use prefill::Turn;
pub(crate) use swap::{Swap, check_embedding, with_mtp_of};

pub(crate) struct Scheduler<B: Backend> {
    /// In the order in which they started, and in which they came or gave way.
    running: Vec<Slot>,
    waiting: VecDeque<Slot>,
    idle: BTreeMap<SequenceId, Slot>,
    swaps: VecDeque<Swap>,
    speculator: Speculator,
    memory: Memory,
    runner: Runner<B>,
    fit: Fit,
    max_batch: usize,
    turn: Turn,
    /// Prefill rows that later prompts have had since the first one's last chunk.
    passed: usize,
    status: Arc<Status>,
    /// The jobs that have reached this thread.
    received: usize,
    counts: Stats,
}

impl<B: Backend> Scheduler<B> {
    pub fn new(runner: Runner<B>, fit: Fit, settings: &Settings, status: Arc<Status>) -> Self {
        let this = Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            idle: BTreeMap::new(),
            swaps: VecDeque::new(),
            speculator: Speculator::new(settings.lookup, &runner.graph),
            memory: Memory::new(fit),
            runner,
            fit,
            max_batch: settings.max_batch,
            turn: Turn::new(settings, fit.chunk),
            passed: 0,
            status,
            received: 0,
            counts: Stats::default(),
        };
        this.publish();
        this
    }

    /// Returns when every handle is gone. With no job it sleeps.
    pub fn serve(mut self, commands: &flume::Receiver<Command>) {
        while let Ok(command) = commands.recv() {
            self.obey(command);
            loop {
                commands.try_iter().for_each(|command| self.obey(command));
                if !self.step(&|| !commands.is_empty()) {
                    break;
                }
            }
        }
    }

    /// A reply that cannot be sent has nobody waiting for it.
    fn obey(&mut self, command: Command) {
        match command {
            Command::Start(id, history, job) => self.start(id, history, job),
            Command::Close(id) => {
                if let Some(mut slot) = self.take(id) {
                    self.memory.release(&mut slot);
                }
            }
            Command::Hold(released) => drop(released.recv()),
            Command::Stats(reply) => {
                self.reap();
                let _ = reply.send(self.publish());
            }
            Command::FreeMemory(reply) => drop(reply.send(self.runner.backend.free_memory().map_err(Error::from))),
            Command::Bandwidth(reply) => drop(reply.send(self.runner.backend.read_bandwidth().map_err(Error::from))),
            Command::StartTrace => self.runner.trace = Some(Trace::new(self.runner.backend.name())),
            Command::TakeTrace(reply) => drop(reply.send(self.runner.trace.take())),
            Command::WarmUp(reply) => {
                let outcome = self.status.lost().map_or_else(|| self.runner.warm_up(self.widest()), Err);
                self.publish();
                let _ = reply.send(outcome);
            }
            Command::PrepareSpeculation(reply) => drop(reply.send(self.runner.prepare_speculation())),
            Command::Swap(swap) => self.swaps.push_back(swap),
            Command::Draft(draft) => self.speculator.set_draft(draft, &self.fit),
            Command::LoadAdapter(lora, reply) => {
                let widest = self.widest();
                let _ = reply.send(self.status.lost().map_or_else(|| self.runner.load_adapter(lora, widest), Err));
            }
            Command::FixDraftTokens(count) => self.speculator.fixed = count,
            Command::FixGuessHead(head) => self.speculator.fixed_head = head,
            Command::InjectLoss => self.runner.lose_device = true,
        }
    }

    fn start(&mut self, id: SequenceId, history: History, job: Job) {
        self.received += 1;
        let mut slot = self.take(id).unwrap_or_else(|| Slot::new(id, &self.runner.graph));
        if let (Some(resume), Some(states)) = (slot.start(history, job), &slot.states) {
            self.memory.free_states(resume.freed);
            if let Some(Err(error)) = resume.snapshot.map(|from| self.runner.copy_state(from, states.live)) {
                slot.state_reached(None);
                slot.fail(self.judge(error));
            }
        }
        self.memory.shrink(&mut slot);
        self.waiting.push_back(slot);
    }

    fn take(&mut self, id: SequenceId) -> Option<Slot> {
        let named = |slot: &Slot| slot.id == id;
        (self.idle.remove(&id))
            .or_else(|| Some(self.running.remove(self.running.iter().position(named)?)))
            .or_else(|| self.waiting.remove(self.waiting.iter().position(named)?))
    }

    /// The most rows in a launch.
    fn widest(&self) -> usize {
        widest(self.max_batch + self.speculator.fixed.unwrap_or(0))
    }

    fn publish(&self) -> Stats {
        let Stats { preemptions, cached_tokens, guessed_tokens, accepted_tokens, .. } = self.counts;
        let (waiting, running) = (self.waiting.len(), self.running.len());
        let device = self.memory.stats(self.speculator.with_drafts_work(self.runner.stats()));
        let stats = Stats { waiting, running, preemptions, cached_tokens, guessed_tokens, accepted_tokens, ..device };
        self.status.publish(stats, self.received);
        stats
    }

    /// Finds out whether an error has cost the device. A GPU whose context is lost fails every later call.
    fn judge(&self, error: Error) -> Error {
        match error {
            Error::Lost(message) => self.status.lose(message),
            Error::Device(message) if self.runner.backend.free_memory().is_err() => self.status.lose(message),
            other => other,
        }
    }

    /// Runs one chunk, launch or swap, and says whether there may be more to do.
    fn step(&mut self, has_command: &dyn Fn() -> bool) -> bool {
        if let Some(error) = self.status.lost() {
            self.running.iter_mut().chain(&mut self.waiting).for_each(|slot| slot.fail(error.clone()));
            self.swaps.drain(..).for_each(|swap| drop(swap.reply.send(Err(error.clone()))));
        }
        self.reap();
        self.admit();
        self.publish();
        let decodes = self.running.iter().any(|slot| slot.next() == Some(Arithmetic::Decode));
        match (self.next_prompt(), decodes) {
            (Some(index), false) => self.prefill(index, false, has_command),
            (Some(index), true) if !self.turn.is_over() => self.prefill(index, true, has_command),
            (_, true) => {
                let start = Instant::now();
                self.decode();
                self.turn.restart(start.elapsed());
            }
            (None, false) => return self.swap() || !self.waiting.is_empty(),
        }
        self.reap();
        true
    }

    /// Puts away the sequences whose jobs have ended, or are not wanted.
    fn reap(&mut self) {
        let mut ended: Vec<_> = self.running.extract_if(.., |slot| !slot.reap()).collect();
        while let Some(index) = self.waiting.iter_mut().position(|slot| !slot.reap()) {
            ended.extend(self.waiting.remove(index));
        }
        ended.into_iter().for_each(|slot| self.put_away(slot));
    }

    fn put_away(&mut self, mut slot: Slot) {
        if slot.poisoned {
            self.memory.release(&mut slot);
            self.memory.trim(0);
        } else if slot.kind == Kind::Once {
            self.memory.release(&mut slot);
        } else {
            self.memory.shrink(&mut slot);
            self.idle.insert(slot.id, slot);
        }
    }
}

/// Gives a sequence the results of the output rows from `first` on, of the run that has just ended. Either all of them
/// are wanted, or none is.
fn deliver<B: Backend>(
    runner: &mut Runner<B>,
    slot: &mut Slot,
    first: usize,
    results: &[Sampled],
) -> Result<(), Error> {
    let likeliest = match slot.top() {
        count if count > 0 && !results.is_empty() => runner.likeliest(first, results, count)?,
        _ => Vec::new(),
    };
    for (row, &result) in results.iter().enumerate() {
        slot.advance(result, likeliest.get(row).map(|top| top.logprobs(result)).unwrap_or_default());
    }
    Ok(())
}
