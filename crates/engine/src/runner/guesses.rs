//! The runs of an MTP layer. A model that has one is wholly on the device, so there is no helper.

use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use soliton_graph::{Sampled, TokenId};
use soliton_plan::{Backend, Bindings, DecodeRow, Drafts, Launch, Mode, Split, Target};

use super::{Runner, Weights, any_adapted};
use crate::Error;
use crate::programs::draft_target;
use crate::speculation::GuessHead;

impl<B: Backend> Runner<B> {
    /// The guesses of each row.
    pub fn guess(&mut self, launch: &Launch<'_>, head: GuessHead) -> Result<Vec<Vec<TokenId>>, Error> {
        let target = self.prepare_draft(launch, head)?;
        let program = &mut self.programs.get_mut(&target).expect("it was just prepared").program;
        let (weights, cache) = (Weights::of(&self.weights, Split::Off), &mut self.cache);
        let mut guesses = vec![Vec::new(); launch.rows.len()];
        let bindings = Bindings { program, weights, cache, mailbox: None, trace: None };
        let outcome = self.backend.decode(bindings, launch, &mut |picks| {
            guesses.iter_mut().zip(picks).for_each(|(guesses, pick)| guesses.push(pick.token));
            ControlFlow::Continue(())
        });
        Weights::check(&self.weights)?;
        Ok(outcome.map(|()| guesses)?)
    }

    /// See [`Backend::check_drafts`]. It also returns how long that took.
    pub fn check_guesses(
        &mut self,
        (launch, head, checks): (Launch<'_>, GuessHead, &[Range<usize>]),
        rows: &[DecodeRow<'_>],
    ) -> Result<(Vec<(TokenId, Sampled)>, Duration), Error> {
        self.count_launch(rows.len());
        let mode = Mode::Decode { rows: rows.len() };
        let targets = [self.prepare_draft(&launch, head)?, self.begin(mode, Split::Off, any_adapted(rows))?];
        let [drafter, checker] =
            self.programs.get_disjoint_mut(targets.each_ref()).map(|found| found.expect("it was just prepared"));
        let trace = self.trace.as_mut().and_then(|trace| trace.record(&checker.plan, mode));
        let (weights, cache) = (Weights::of(&self.weights, Split::Off), &mut self.cache);
        let drafts = Drafts { program: &mut drafter.program, launch, checks };
        let bindings = Bindings { program: &mut checker.program, weights, cache, mailbox: None, trace };
        let start = Instant::now();
        let outcome = self.backend.check_drafts(drafts, bindings, rows);
        let elapsed = start.elapsed();
        Weights::check(&self.weights)?;
        Ok((outcome?, elapsed))
    }

    fn prepare_draft(&mut self, launch: &Launch<'_>, head: GuessHead) -> Result<Target, Error> {
        let target = draft_target(&self.backend, &self.graph, Mode::Decode { rows: launch.rows.len() }, head);
        self.prepare_target(target).map(|()| target)
    }
}
