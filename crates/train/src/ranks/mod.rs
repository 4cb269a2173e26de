//! Data-parallel training. Rank 0 runs the ordinary loop, so it alone decides and writes. The others
//! [`follow`] its orders, and every rank makes the same update from the same summed gradients.

mod follower;

use std::ops::Range;
use std::sync::Arc;

use soliton_plan::train::{Arena, Batch, Learner, Plan, Ranks};

pub use follower::follow;

use crate::checkpoint::State;
use crate::{Error, Result};

/// Elements that are broadcast at once.
const PIECE: usize = 1 << 22;

/// What all the ranks do next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// Take the run's state, and then its arenas.
    Start,
    Step,
    HeldOut,
    /// Say whether a signal asked for a stop.
    Report,
    End,
}

/// The processes of a run. By default there is one.
#[derive(Clone, Debug, Default)]
pub struct ProcessGroup {
    ranks: Option<Arc<dyn Ranks>>,
    /// The other ranks on this machine.
    neighbours: usize,
}

impl ProcessGroup {
    /// `local` of the ranks are on this machine.
    pub fn new(ranks: Arc<dyn Ranks>, local: usize) -> Self {
        Self { ranks: Some(ranks), neighbours: local - 1 }
    }

    pub fn rank(&self) -> usize {
        self.ranks.as_ref().map_or(0, |ranks| ranks.rank())
    }

    pub fn count(&self) -> usize {
        self.ranks.as_ref().map_or(1, |ranks| ranks.count())
    }

    /// Rank 0 lets the others go, once its work has succeeded. After a failure they may be anywhere, and the caller
    /// must have the launcher end them.
    pub fn dismiss(&self) {
        self.order(Order::End);
    }

    /// What this rank may plan for, of the machine's `free` bytes. Rank 0 plans before any has allocated, and the others
    /// take its plan.
    pub(crate) fn memory(&self, free: u64) -> u64 {
        if self.rank() == 0 { free / (self.neighbours as u64 + 1) } else { free }
    }

    /// This rank's part of `0..len`.
    pub(crate) fn share(&self, len: usize) -> Range<usize> {
        let edge = |rank: usize| len * rank / self.count();
        edge(self.rank())..edge(self.rank() + 1)
    }

    fn gather(&self, word: u64) -> Vec<u64> {
        self.ranks.as_ref().map_or(vec![word], |ranks| ranks.gather(word))
    }

    /// The sum over the ranks, in their order.
    pub(crate) fn total(&self, value: f64) -> f64 {
        self.gather(value.to_bits()).into_iter().map(f64::from_bits).sum()
    }

    /// Every rank's [share](Self::share) of `len` values, end to end.
    pub(crate) fn join(&self, share: &[f32], len: usize) -> Vec<f32> {
        let mut all = vec![0.0; len];
        all[self.share(len)].copy_from_slice(share);
        self.ranks.iter().for_each(|ranks| ranks.sum(&mut all, &mut || false));
        all
    }

    /// Gives every rank the bytes that rank 0 has.
    pub(crate) fn pass_bytes(&self, bytes: &mut Vec<u8>) {
        bytes.resize(self.gather(bytes.len() as u64)[0] as usize, 0);
        self.ranks.iter().for_each(|ranks| bytes.chunks_mut(PIECE).for_each(|piece| ranks.broadcast(piece)));
    }

    pub(crate) fn order(&self, order: Order) {
        self.gather(order as u64);
    }

    fn next_order(&self) -> Order {
        [Order::Start, Order::Step, Order::HeldOut, Order::Report, Order::End][self.gather(0)[0] as usize]
    }

    /// For rank 0: whether any rank was asked to stop.
    pub(crate) fn stop_requested(&self, here: bool) -> bool {
        self.order(Order::Report);
        self.any(here)
    }

    pub(crate) fn any(&self, here: bool) -> bool {
        self.gather(here.into()).contains(&1)
    }

    /// Runs this rank's micro-batches of a step, of which it may have none. Leaves the gradients of all the ranks, and
    /// returns their summed loss.
    pub(crate) fn accumulate(&self, learner: &mut dyn Learner, batches: &[Batch], scale: f32) -> Result<f64> {
        let (early, last) = batches.split_at(batches.len().saturating_sub(self.ranks.iter().len()));
        let mut sum =
            early.iter().try_fold(0.0, |sum, batch| learner.accumulate(batch, scale).map(|loss| sum + loss))?;
        if let Some(ranks) = &self.ranks {
            sum += learner.accumulate_and_sum(last.first(), scale, &**ranks)?;
        }
        Ok(self.total(sum))
    }

    /// For rank 0: tells the others which run this is, so that they can set it up.
    pub(crate) fn start(&self, state: &State, gpu: bool) -> Result<()> {
        let (settings, count) = (&state.run.settings, self.count());
        let sequences = settings.batch * settings.accumulate;
        if count > 1 {
            tracing::info!("ranks:    {count}, which share each step's sequences");
        }
        if !sequences.is_multiple_of(count) {
            tracing::warn!("{count} ranks cannot share {sequences} evenly; make --batch a multiple of {count}");
        }
        self.order(Order::Start);
        self.pass_state(Some(state), gpu).map(drop)
    }

    /// Returns rank 0's state on every rank.
    fn pass_state(&self, state: Option<&State>, gpu: bool) -> Result<State> {
        if self.any(gpu) & self.any(!gpu) {
            let problem = "some ranks have a GPU and others do not; give --device cpu or --device cuda";
            return Err(Error::Refused(problem.into()));
        }
        let mut text = serde_json::to_vec(&state).expect("a state is JSON");
        self.pass_bytes(&mut text);
        serde_json::from_slice(&text).map_err(|error| {
            Error::Refused(format!("cannot read rank 0's settings ({error}); run the same build on every rank"))
        })
    }

    /// Gives every rank the weights and the moments that rank 0 has.
    pub(crate) fn pass_arenas(&self, plan: &Plan, learner: &mut dyn Learner) -> Result<()> {
        let Some(ranks) = &self.ranks else { return Ok(()) };
        let mut piece = vec![0f32; PIECE.min(plan.arena_len())];
        for arena in [Arena::Weights, Arena::FirstMoments, Arena::SecondMoments] {
            for offset in (0..plan.arena_len()).step_by(PIECE) {
                let piece = &mut piece[..PIECE.min(plan.arena_len() - offset)];
                if ranks.rank() == 0 {
                    learner.read(arena, offset, piece)?;
                    ranks.broadcast(bytemuck::cast_slice_mut(piece));
                } else {
                    ranks.broadcast(bytemuck::cast_slice_mut(piece));
                    learner.write(arena, offset, piece)?;
                }
            }
        }
        Ok(())
    }
}
