//! The losses of DPO and KTO, from how much likelier the model finds each answer than the reference does.

use soliton_plan::train::Batch;

use crate::data::Objective;
use crate::{Score, Settings};

/// A record whose slope is below this share of beta has none, since its gradient would be subnormal, which is very slow.
const LEAST_SLOPE: f64 = 1e-9;

/// The samples of some records, each as a batch of its own.
pub struct Answers {
    /// The records' own, and then for KTO one for each record in which its prompt has the previous record's answer.
    pub samples: Vec<Batch>,
    /// For each of the records' own, its record and whether it is of a worse answer.
    owners: Vec<(usize, bool)>,
}

/// Log-probabilities under the model, less those under the reference.
#[derive(Default)]
pub struct Ratios {
    /// Of each record's better answer and its worse one. For KTO a record has only one of them.
    records: Vec<[Option<f64>; 2]>,
    /// Of answers to other records' prompts. Their mean estimates the KL divergence, which is KTO's baseline.
    mismatched: Vec<f64>,
}

fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The prompt of one record's first sample with the answer of another's, in at most `seq` rows.
fn mismatch(prompted: &Batch, answered: &Batch, seq: usize) -> Batch {
    let [own, other] =
        [prompted, answered].map(|record| record.labels.iter().take_while(|label| label.is_none()).count());
    let mut tokens = [&prompted.tokens[..=own], &answered.tokens[other + 1..answered.lengths[0]]].concat();
    let mut labels = [&prompted.labels[..own], &answered.labels[other..answered.lengths[0]]].concat();
    tokens.truncate(seq);
    labels.truncate(seq);
    Batch { labels, ..Batch::unlabelled(&tokens) }
}

impl Answers {
    /// `records` are a [`Feed`](crate::data::Feed)'s sequences.
    pub fn new(records: &[Batch], objective: Objective, seq: usize) -> Self {
        let (mut samples, mut owners) = (Vec::new(), Vec::new());
        for (index, record) in records.iter().enumerate() {
            for (rows, &sign) in record.samples().zip(&record.weights) {
                samples.push(Batch {
                    labels: record.labels[rows.clone()].to_vec(),
                    ..Batch::unlabelled(&record.tokens[rows])
                });
                owners.push((index, sign < 0.0));
            }
        }
        if objective == Objective::Kto && records.len() > 1 {
            let previous = records.last().into_iter().chain(records);
            samples.extend(records.iter().zip(previous).map(|(record, previous)| mismatch(record, previous, seq)));
        }
        Self { samples, owners }
    }

    /// From one ratio for each sample. An answer of several turns may be several samples.
    pub fn by_record(&self, ratios: &[f64]) -> Ratios {
        let mut records = vec![[None; 2]; self.owners.last().map_or(0, |&(last, _)| last + 1)];
        for (&(record, worse), ratio) in self.owners.iter().zip(ratios) {
            *records[record][usize::from(worse)].get_or_insert(0.0) += ratio;
        }
        Ratios { records, mismatched: ratios[self.owners.len()..].to_vec() }
    }

    /// The records' own samples. A better answer has its record's weight, and a worse one the opposite.
    pub fn weighted(&self, weights: impl Iterator<Item = f64>) -> Vec<Batch> {
        let weights: Vec<_> = weights.map(|weight| weight as f32).collect();
        let weigh = |(sample, &(record, worse)): (&Batch, &(usize, bool))| Batch {
            weights: vec![if worse { -weights[record] } else { weights[record] }],
            ..sample.clone()
        };
        self.samples.iter().zip(&self.owners).map(weigh).collect()
    }
}

impl Ratios {
    pub fn append(&mut self, other: Self) {
        self.records.extend(other.records);
        self.mismatched.extend(other.mismatched);
    }

    /// The score, and for each record the derivative of the mean loss by its better answer's cross-entropy, which is
    /// minus that by its worse one's. The baseline has no gradient.
    pub fn judge(&self, settings: &Settings) -> (Score, Vec<f64>) {
        let (beta, count) = (settings.beta.expect("preferences have a beta"), self.records.len() as f64);
        let baseline = mean(self.mismatched.iter().copied()).unwrap_or(0.0).clamp(0.0, f64::INFINITY);
        let (mut total, mut right, mut slopes) = (0.0, 0.0, Vec::new());
        for &[better, worse] in &self.records {
            let lead = beta * (better.unwrap_or(baseline) - worse.unwrap_or(baseline));
            let kto = |weight: f64| (weight * sigmoid(-lead), weight * sigmoid(-lead) * sigmoid(lead));
            let (loss, slope) = match (better, worse) {
                // -ln(sigmoid(lead)), in a form that cannot overflow.
                (Some(_), Some(_)) => ((-lead).max(0.0) + (-lead.abs()).exp().ln_1p(), sigmoid(-lead)),
                (Some(_), None) => kto(1.0),
                (None, _) => kto(settings.undesirable_weight.expect("only KTO has a worse answer alone")),
            };
            total += loss;
            right += f64::from(lead > 0.0);
            slopes.push(if slope < LEAST_SLOPE { 0.0 } else { beta * slope / count });
        }
        let [better, worse] = [0, 1].map(|side| mean(self.records.iter().filter_map(|record| record[side])));
        let reward_margin = better.zip(worse).map(|(better, worse)| beta * (better - worse));
        (Score { loss: total / count, reward_margin, reward_accuracy: Some(right / count) }, slopes)
    }
}
