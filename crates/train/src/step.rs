//! The arithmetic of a step and of the held-out loss.

use std::iter;

use serde::Serialize;
use soliton_plan::train::{Batch, Learner};

use crate::data::{Feed, Objective};
use crate::preference::{Answers, Ratios};
use crate::reference::Reference;
use crate::{Error, ProcessGroup, Result, Settings, Setup};

/// The held-out records of preferences that are in memory at once.
const HELD_OUT_RECORDS: u64 = 64;

/// A step's data, ready for the device.
pub struct Work {
    lesson: Lesson,
    /// Of the whole step.
    pub tokens: usize,
    pub supervised: usize,
}

enum Lesson {
    /// This rank's micro-batches.
    Tokens(Vec<Batch>),
    Preferences(Answers),
}

/// How well a model does on some data. An answer's reward is beta times the log of how much likelier the model finds it
/// than the reference does.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Score {
    pub loss: f64,
    /// The better answers' mean reward less the worse ones', if there are both.
    pub reward_margin: Option<f64>,
    /// The share of records whose better answer has the higher reward, or for KTO is on its side of the baseline.
    pub reward_accuracy: Option<f64>,
}

/// Turns data into losses and gradients. All the ranks make the same calls, and get the same numbers.
#[derive(Clone, Copy)]
pub struct Scorer<'a> {
    pub objective: Objective,
    pub settings: &'a Settings,
    /// The most in a micro-batch.
    pub rows: usize,
    pub group: &'a ProcessGroup,
    pub reference: &'a Reference,
}

fn supervised(batch: &Batch) -> usize {
    batch.labels.iter().flatten().count()
}

/// Lays sequences end to end, in order, in micro-batches of at most `rows` rows.
fn micro_batches(sequences: impl Iterator<Item = Result<Batch>>, rows: usize) -> impl Iterator<Item = Result<Batch>> {
    let mut sequences = sequences.peekable();
    iter::from_fn(move || {
        Some(sequences.next()?.map(|mut batch| {
            let fits = |next: &Result<Batch>, used| next.as_ref().is_ok_and(|next| used + next.tokens.len() <= rows);
            while let Some(Ok(next)) = sequences.next_if(|next| fits(next, batch.tokens.len())) {
                batch.tokens.extend(next.tokens);
                batch.labels.extend(next.labels);
                batch.lengths.extend(next.lengths);
                batch.weights.extend(next.weights);
            }
            batch
        }))
    })
}

fn finite(value: f64, what: &str, step: u64) -> Result<f64> {
    if value.is_finite() { Ok(value) } else { Err(Error::NotFinite { what: what.into(), step }) }
}

/// Each sample's summed loss, which is minus its answer's log-probability. The ranks share the work.
pub fn sample_losses(
    learner: &mut dyn Learner,
    samples: &[Batch],
    rows: usize,
    group: &ProcessGroup,
) -> Result<Vec<f32>> {
    let mut sums = Vec::new();
    for batch in micro_batches(samples[group.share(samples.len())].iter().cloned().map(Ok), rows) {
        let batch = batch?;
        let mut losses = learner.row_losses(&batch)?.into_iter().map(f64::from);
        sums.extend(batch.label_counts().map(|count| losses.by_ref().take(count).sum::<f64>() as f32));
    }
    Ok(group.join(&sums, samples.len()))
}

/// All the records of `feed`, some at a time.
pub fn held_out_answers(feed: &Feed, objective: Objective, seq: usize) -> impl Iterator<Item = Result<Answers>> {
    feed.mixed(HELD_OUT_RECORDS).map(move |records| Ok(Answers::new(&records?, objective, seq)))
}

impl<'a> Scorer<'a> {
    pub fn of_run(setup: &'a Setup, group: &'a ProcessGroup, reference: &'a Reference) -> Self {
        let (settings, rows) = (&setup.record.settings, setup.record.shape.micro_rows);
        Self { objective: setup.objective(), settings, rows, group, reference }
    }

    pub fn work(self, feed: &Feed, step: u64) -> Result<Work> {
        let Self { objective, settings, rows, group, .. } = self;
        let sequences = feed.step(step)?;
        let tokens = sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        let supervised = sequences.iter().map(supervised).sum();
        let lesson = if objective == Objective::Sft {
            let chunks = sequences[group.share(sequences.len())].chunks(settings.batch.div_ceil(group.count()));
            let batches = chunks.flat_map(|chunk| micro_batches(chunk.iter().cloned().map(Ok), rows));
            Lesson::Tokens(batches.collect::<Result<_>>()?)
        } else {
            Lesson::Preferences(Answers::new(&sequences, objective, settings.seq))
        };
        Ok(Work { lesson, tokens, supervised })
    }

    /// Leaves the gradient of the mean loss, and returns that loss and the gradient's norm. Every supervised token of
    /// the step, or every record of preferences, weighs the same, whichever micro-batch it is in.
    pub fn differentiate(self, learner: &mut dyn Learner, work: &Work, step: u64) -> Result<(Score, f64)> {
        let count = work.supervised as f64;
        let accumulate = |learner: &mut dyn Learner, batches: &[Batch]| {
            finite(self.group.accumulate(learner, batches, count.recip() as f32)? / count, "the loss", step)
        };
        let score = match &work.lesson {
            Lesson::Tokens(batches) => Score { loss: accumulate(learner, batches)?, ..Score::default() },
            // The loss is a function of the samples' cross-entropies, so its gradient is a weighted sum of theirs.
            Lesson::Preferences(answers) => {
                let (score, slopes) = self.ratios(learner, answers)?.judge(self.settings);
                finite(score.loss, "the loss", step)?;
                let samples = answers.weighted(slopes.into_iter().map(|slope| slope * count));
                let own = samples[self.group.share(samples.len())].iter().cloned().map(Ok);
                accumulate(learner, &micro_batches(own, self.rows).collect::<Result<Vec<_>>>()?)?;
                score
            }
        };
        Ok((score, finite(learner.gradient_norm()?, "the gradient", step)?))
    }

    /// Over all of `feed`, as if it were one step.
    pub fn held_out(self, learner: &mut dyn Learner, feed: &Feed, step: u64) -> Result<Score> {
        let score = if self.objective == Objective::Sft {
            Score { loss: self.cross_entropy(learner, feed)?, ..Score::default() }
        } else {
            let mut all = Ratios::default();
            for answers in held_out_answers(feed, self.objective, self.settings.seq) {
                all.append(self.ratios(learner, &answers?)?);
            }
            all.judge(self.settings).0
        };
        finite(score.loss, "the held-out loss", step).map(|_| score)
    }

    fn cross_entropy(self, learner: &mut dyn Learner, feed: &Feed) -> Result<f64> {
        let (mut sum, mut count) = (0.0, 0);
        let share = self.group.share(feed.sequences() as usize);
        for batch in micro_batches(share.map(|index| Ok(feed.sequence(index as u64)?)), self.rows) {
            let batch = batch?;
            sum += learner.evaluate(&batch)?;
            count += supervised(&batch);
        }
        Ok(self.group.total(sum) / self.group.total(count as f64))
    }

    fn ratios(self, learner: &mut dyn Learner, answers: &Answers) -> Result<Ratios> {
        let losses = sample_losses(learner, &answers.samples, self.rows, self.group)?;
        let ratio = |(sample, loss)| f64::from(self.reference.loss(sample)) - f64::from(loss);
        Ok(answers.by_record(&answers.samples.iter().zip(losses).map(ratio).collect::<Vec<_>>()))
    }
}
