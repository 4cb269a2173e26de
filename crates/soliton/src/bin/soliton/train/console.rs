//! What the user sees of a run, and the signals that stop it.

use std::time::{Duration, Instant};

use soliton_train::{Host, Metrics, Progress, Restarts, Rewards, Sample, Setup};

use super::dashboard::Dashboard;
use crate::output::size;
use crate::platform::{self, StopSignals};

/// Between plain lines.
const INTERVAL: Duration = Duration::from_secs(5);

pub struct Console {
    restarts: Restarts,
    /// Whether plain lines include samples.
    samples: bool,
    dashboard: Option<Dashboard>,
    signals: StopSignals,
    next_line: Instant,
    finished: bool,
}

pub fn overview(setup: &Setup) -> impl Iterator<Item = String> {
    setup.overview().into_iter().map(|(heading, text)| format!("{:<10}{text}", format!("{heading}:")))
}

/// To follow a loss. It is empty unless that is of preferences.
pub fn describe_rewards(margin: Option<f64>, accuracy: Option<f64>) -> String {
    let margin = margin.map(|margin| format!("margin {margin:.2}, ")).unwrap_or_default();
    accuracy.map(|accuracy| format!(" ({margin}accuracy {:.0}%)", 100.0 * accuracy)).unwrap_or_default()
}

/// Those of the step, and of the held-out data.
pub fn both_rewards(rewards: Rewards) -> [String; 2] {
    [
        describe_rewards(rewards.reward_margin, rewards.reward_accuracy),
        describe_rewards(rewards.eval_reward_margin, rewards.eval_reward_accuracy),
    ]
}

impl Console {
    pub fn new(restarts: Restarts, samples: bool) -> Self {
        let (dashboard, signals) = (Dashboard::open(), StopSignals::default());
        Self { restarts, samples, dashboard, signals, next_line: Instant::now(), finished: false }
    }

    pub fn signal(&self) -> Option<i32> {
        self.signals.received()
    }
}

impl Host for Console {
    fn started(&mut self, setup: &Setup, step: u64) {
        if self.restarts.count == 0 {
            overview(setup).for_each(|line| tracing::info!("{line}"));
        }
        self.finished = step == setup.steps();
        if self.finished {
            tracing::info!("all {step} steps are done already");
        } else if step > 0 {
            tracing::info!("resuming after step {step}");
        }
        // Until now there was nothing to save.
        if let Err(error) = self.signals.catch() {
            tracing::warn!("cannot catch signals, so Ctrl-C will not save first: {error}");
        }
    }

    fn stepped(&mut self, progress: &Progress<'_>) {
        let &Metrics { step, loss, lr, grad_norm, tok_s, eval_loss, rewards, .. } = progress.metrics;
        self.finished = step == progress.steps;
        if let Some(dashboard) = &mut self.dashboard {
            dashboard.stepped(progress);
        } else if self.finished || eval_loss.is_some() || Instant::now() >= self.next_line {
            self.next_line = Instant::now() + INTERVAL;
            let [trained, held] = both_rewards(rewards);
            tracing::info!(
                "step {step}/{}  loss {loss:.4}{trained}{}  lr {lr:.2e}  gradient {grad_norm:.2}  {tok_s:.0} tokens/s  {}  {} left",
                progress.steps,
                eval_loss.map(|loss| format!("  held out {loss:.4}{held}")).unwrap_or_default(),
                size(progress.memory),
                humantime::format_duration(progress.time_left)
            );
        }
    }

    fn saved(&mut self, step: u64) {
        match &mut self.dashboard {
            Some(dashboard) => dashboard.saved(step),
            None => tracing::info!("saved step {step}"),
        }
    }

    fn wants_samples(&self) -> bool {
        self.samples || self.dashboard.is_some()
    }

    fn sampled(&mut self, sample: Sample) {
        match &mut self.dashboard {
            Some(dashboard) => dashboard.sampled(sample),
            None => tracing::info!("sample at step {}: {:?}", sample.step, sample.reply),
        }
    }

    fn ended(&mut self) {
        if let Some(dashboard) = self.dashboard.take() {
            dashboard.close(self.finished || self.stop_requested());
        }
    }

    fn stop_requested(&self) -> bool {
        self.signal().is_some()
    }

    fn peak_resident(&self) -> Option<u64> {
        platform::peak_resident()
    }

    fn restarts(&self) -> Restarts {
        self.restarts
    }
}
