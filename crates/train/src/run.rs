//! The training loop.

use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};
use std::{fs, thread};

use soliton_models::Checkpoint;
use soliton_plan::Counters;
use soliton_plan::train::{Arena, Learner, Trainer};

use crate::checkpoint::{self, State};
use crate::error::At;
use crate::export::Export;
use crate::folder::{self, Exports, Folder, METRICS, Manifest, PLOT};
use crate::guard::{Guard, Leave, Usage};
use crate::metrics::Log;
use crate::ranks::Order;
use crate::reference::Reference;
use crate::sample::Sampler;
use crate::settings::Record;
use crate::setup::Parts;
use crate::step::{Scorer, Work};
use crate::{
    Error, Host, Metrics, Outcome, Progress, Report, Request, Restarts, Result, Rewards, Score, Setup, defaults, plot,
    weights,
};

/// Does all that [`train`] would before its first step, and writes nothing.
pub fn dry_run(request: &Request, model: Checkpoint, trainer: &dyn Trainer, resident: u64) -> Result<Setup> {
    defaults::check(request, &model)?;
    folder::check(&request.out)?;
    let stored = folder::peek(&request.out);
    Setup::new(Parts { request, model, trainer, resident, folder: None, stored: stored.as_ref() })
}

/// Starts or resumes the run in `request.out`. `model` is not yet quantised.
pub fn train(request: &Request, model: Checkpoint, trainer: Box<dyn Trainer>, host: &mut dyn Host) -> Result<Outcome> {
    defaults::check(request, &model)?;
    let folder = Folder::lock(&request.out)?;
    let saved = folder.newest()?;
    // A run that has left neither a checkpoint nor a result binds nobody.
    let has_result = folder::has_result(&request.out);
    let manifest = Manifest::read(&request.out).filter(|_| has_result);
    // A run that was made longer may have only a checkpoint from before, which must not make it shorter again.
    let is_current =
        |run: &&Record| manifest.as_ref().is_none_or(|kept| kept.exports.exported <= Some(run.settings.steps));
    let of_checkpoint = saved.as_ref().map(|saved| &saved.state.run).filter(is_current);
    let stored = of_checkpoint.or(manifest.as_ref().map(|manifest| &manifest.run));
    let refuse = |problem| Err(Error::Refused(format!("{}: {problem}; give another --out", request.out.display())));
    if stored.is_none() && has_result {
        return refuse("holds a model or an adapter, and no record of the run that made it");
    } else if stored.is_some() && request.no_save {
        return refuse("holds a saved run, which --no-save cannot go on with");
    }
    let resident = host.peak_resident().unwrap_or(0);
    let setup = Setup::new(Parts { request, model, trainer: &*trainer, resident, folder: Some(&folder), stored })?;
    let sampler = if host.wants_samples() { Sampler::new(&setup, request.sample.as_deref())? } else { None };

    let run = setup.record.clone();
    let state = match &saved {
        Some(saved) => State { run, ..saved.state.clone() },
        None => State::new(run),
    };
    let exports = manifest.map(|manifest| manifest.exports).unwrap_or_default();
    if has_result && let Some(last) = last_state(&setup, &folder, &state)? {
        let export = Export::new(&setup, &folder, &last, exports, request.export_best);
        // A result from before the run was made longer does not show that its last step was saved.
        let is_older = state.run.settings.extended_from.last().is_some_and(|&from| export.step <= from);
        if export.is_done() && !(is_older && saved.is_some() && state.step < last.step) {
            host.started(&setup, last.step);
            host.ended();
            let report = Report { exported: Some(export.step), ..idle_report(&setup, &last) };
            return Ok(Outcome { report, restart: None });
        }
    }
    if has_result && saved.is_none() {
        tracing::warn!("{}: has no checkpoint to export from, so every step is run again", request.out.display());
    }
    host.started(&setup, state.step);
    request.group.start(&state, request.memory.gpu)?;
    let is_extended = state.run.settings.extended_from.last() == Some(&state.step);
    let exports = if is_extended { exports.going_past(state.step) } else { exports };
    folder.write_manifest(&Manifest { run: state.run.clone(), exports })?;
    let log = Log::open(folder.join(METRICS), state.step, |_| ())?;
    let mut learner = trainer.start(setup.fitted.plan.clone(), &*setup.model.weights)?;
    let stop_requested = || host.stop_requested();
    let reference =
        Reference::of_run(&setup, &request.group, &mut *learner, state.step, Some(&folder), &stop_requested)?;
    let Some(reference) = reference else {
        host.ended();
        return Ok(Outcome { report: idle_report(&setup, &state), restart: None });
    };
    match saved {
        Some(saved) => saved.load(&setup.fitted.plan, &mut *learner)?,
        None => weights::initialise(&setup, &mut *learner)?,
    }
    setup.model.weights.check_files()?;
    request.group.pass_arenas(&setup.fitted.plan, &mut *learner)?;
    if let Some(fault) = request.fault {
        learner = fault.wrap(learner);
    }

    let guard = Guard::new(request.limits, setup.steps(), host.restarts().count > 0);
    let (first, pace) = (state.step, Pace::default());
    let (setup, folder) = (&setup, &folder);
    let mut run = Run {
        request,
        setup,
        folder,
        host,
        learner,
        scorer: Scorer::of_run(setup, &request.group, &reference),
        log,
        guard,
        sampler,
        state,
        first,
        saved: first,
        whole: true,
        pace,
    };
    let left = run.steps().or_else(|error| run.recover(error));
    run.host.ended();
    let restarts = Restarts { count: run.host.restarts().count + 1, fruitless: run.saved == first };
    match left? {
        None => Ok(Outcome { report: run.finish(exports)?, restart: None }),
        Some(Leave::Stop) => Ok(Outcome { report: run.report(), restart: None }),
        Some(Leave::Restart(reason)) => Ok(Outcome { report: run.report(), restart: Some((reason, restarts)) }),
        Some(Leave::Fail(problem)) => Err(Error::Refused(problem)),
    }
}

/// The state after the last step, if the run got there. With that checkpoint gone, the metrics tell.
fn last_state(setup: &Setup, folder: &Folder, newest: &State) -> Result<Option<State>> {
    let mut logged = State::new(newest.run.clone());
    Log::open(folder.join(METRICS), setup.steps(), |metrics| logged.advance(metrics))?;
    Ok([newest.clone(), logged].into_iter().find(|state| state.step == setup.steps()))
}

/// That of a process which has run no step.
fn idle_report(setup: &Setup, &State { step, loss, held_out, best, initial_eval_loss, rewards, .. }: &State) -> Report {
    Report {
        step,
        steps: setup.steps(),
        loss,
        held_out,
        best,
        initial_eval_loss,
        rewards,
        exported: None,
        tok_s: None,
        memory: 0,
        device: setup.record.device.clone(),
        counters: Counters::default(),
        plans_built: setup.fitted.plans_built,
    }
}

/// Totals of this process's steps. The first counts only until there is another, since it warms the device up.
#[derive(Default)]
struct Pace {
    tokens: usize,
    time: Duration,
    steps: u32,
}

struct Run<'a> {
    request: &'a Request,
    setup: &'a Setup,
    folder: &'a Folder,
    host: &'a mut dyn Host,
    learner: Box<dyn Learner>,
    scorer: Scorer<'a>,
    log: Log,
    guard: Guard,
    sampler: Option<Sampler>,
    state: State,
    /// The step that this process resumed from, and that of the newest checkpoint.
    first: u64,
    saved: u64,
    /// Whether the learner's weights and moments are those of `state`, which they are not during an update.
    whole: bool,
    pace: Pace,
}

impl Run<'_> {
    /// Runs to the last step, unless there is a reason to leave. Another thread keeps the next step's data ready.
    fn steps(&mut self) -> Result<Option<Leave>> {
        let (setup, first, scorer) = (self.setup, self.first, self.scorer);
        let mut initial = if first == 0 { self.held_out(0)?.map(|score| score.loss) } else { None };
        initial.inspect(|loss| tracing::info!("before the first step: held out {loss:.4}"));
        thread::scope(|scope| {
            let (sender, ready) = sync_channel(1);
            let prepare = move |step| scorer.work(&setup.feed, step);
            scope.spawn(move || (first + 1..=setup.steps()).map(prepare).try_for_each(|work| sender.send(work).ok()));
            let mut since = Instant::now();
            for work in ready {
                self.step(&work?, since, initial.take())?;
                if let Some(leave) = self.between_steps()? {
                    return Ok(Some(leave));
                }
                since = Instant::now();
            }
            Ok(None)
        })
    }

    /// If there is held-out data.
    fn held_out(&mut self, step: u64) -> Result<Option<Score>> {
        let Some(feed) = &self.setup.held_out else { return Ok(None) };
        self.request.group.order(Order::HeldOut);
        self.scorer.held_out(&mut *self.learner, feed, step).map(Some)
    }

    fn step(&mut self, work: &Work, since: Instant, initial_eval_loss: Option<f64>) -> Result<()> {
        let (setup, learner, step) = (self.setup, &mut *self.learner, self.state.step + 1);
        let settings = &setup.record.settings;
        self.request.group.order(Order::Step);
        let (score, grad_norm) = self.scorer.differentiate(learner, work, step)?;
        setup.check_frozen_weights(self.request)?;
        self.whole = false;
        learner.update(&settings.adamw(step, grad_norm))?;
        // A read waits for the update, so that the step's time includes it.
        learner.read(Arena::Weights, 0, &mut [0.0])?;
        let took = since.elapsed();

        let due = settings.ends_at(step) || settings.eval_every.is_some_and(|every| step.is_multiple_of(every));
        let held_out = if due { self.held_out(step)? } else { None };
        let metrics = Metrics {
            step,
            loss: score.loss,
            lr: settings.learning_rate(step),
            grad_norm,
            tokens: work.tokens,
            supervised_tokens: work.supervised,
            tok_s: work.tokens as f64 / took.as_secs_f64(),
            kernel_compiles: self.learner.counters().kernel_compiles,
            plans_built: setup.fitted.plans_built,
            eval_loss: held_out.map(|score| score.loss),
            initial_eval_loss,
            rewards: Rewards {
                reward_margin: score.reward_margin,
                reward_accuracy: score.reward_accuracy,
                eval_reward_margin: held_out.and_then(|score| score.reward_margin),
                eval_reward_accuracy: held_out.and_then(|score| score.reward_accuracy),
            },
        };
        self.log.append(&metrics)?;
        self.state.advance(&metrics);
        self.whole = true;

        let Pace { tokens, time, steps } = if step == self.first + 2 { &Pace::default() } else { &self.pace };
        self.pace = Pace { tokens: tokens + work.tokens, time: *time + took, steps: steps.saturating_add(1) };
        let seconds_left = (self.pace.time / self.pace.steps).as_secs_f64() * (settings.steps - step) as f64;
        self.host.stepped(&Progress {
            metrics: &metrics,
            steps: settings.steps,
            curves: &self.log.curves,
            memory: self.learner.peak_bytes(),
            time_left: Duration::from_secs(seconds_left as u64),
        });
        Ok(())
    }

    /// Saves and samples if either is due, and says whether to leave.
    fn between_steps(&mut self) -> Result<Option<Leave>> {
        let step = self.state.step;
        let resident = self.request.limits.memory_budget.and_then(|_| self.host.peak_resident()).unwrap_or(0);
        let usage = Usage { compiles: self.learner.counters().kernel_compiles, resident };
        let best = self.state.best.is_some_and(|best| best.step == step);
        let stop = self.request.group.stop_requested(self.host.stop_requested());
        let verdict = self.guard.decide(step, usage, best, stop);
        if verdict.save {
            self.save()?;
        }
        let wanted =
            |sampler: &&mut Sampler| verdict.leave.is_none() && (sampler.is_due() || step == self.setup.steps());
        if let Some(sampler) = self.sampler.as_mut().filter(wanted) {
            self.host.sampled(sampler.sample(&mut *self.learner, step)?);
        }
        Ok(verdict.leave)
    }

    fn save(&mut self) -> Result<()> {
        let (started, folder, state) = (Instant::now(), self.folder, &self.state);
        let plot = plot::svg(&self.log.curves, self.setup.steps(), self.setup.objective());
        folder.publish(PLOT, |draft| fs::write(draft, plot).writing(draft))?;
        if !self.request.no_save {
            self.log.sync()?;
            let write = |draft: &_| checkpoint::write(draft, state, &self.setup.fitted.plan, &mut *self.learner);
            folder.publish(&folder::checkpoint(state.step), write)?;
            self.saved = state.step;
            folder.prune(state.best.map(|best| best.step))?;
            self.host.saved(state.step);
        }
        self.guard.saved(started.elapsed());
        Ok(())
    }

    /// Only a new process can have a new CUDA context.
    fn recover(&mut self, error: Error) -> Result<Option<Leave>> {
        use soliton_plan::Error::{Device, Stalled};
        if !matches!(error, Error::Device(Device(_) | Stalled(_))) || self.request.no_save {
            return Err(error);
        }
        let unsaved = self.state.step > self.saved && !(self.whole && self.save().is_ok());
        if self.saved == self.first && self.host.restarts().fruitless {
            return Ok(Some(Leave::Fail(format!("a restart made no progress past step {}: {error}", self.first))));
        }
        let lost =
            if unsaved { format!(", and the steps after {} could not be saved", self.saved) } else { String::new() };
        Ok(Some(Leave::Restart(format!("the device failed{lost}: {error}"))))
    }

    fn finish(self, exports: Exports) -> Result<Report> {
        let report = self.report();
        if self.request.no_save {
            return Ok(report);
        }
        let export = Export::new(self.setup, self.folder, &self.state, exports, self.request.export_best);
        let exported = Some(export.step);
        export.write(self.learner).map(|()| Report { exported, ..report })
    }

    fn report(&self) -> Report {
        Report {
            tok_s: (self.pace.steps > 0).then(|| self.pace.tokens as f64 / self.pace.time.as_secs_f64()),
            memory: self.learner.peak_bytes(),
            counters: self.learner.counters(),
            ..idle_report(self.setup, &self.state)
        }
    }
}
