//! Which sequences each step learns from: a pure function of the data, the layout and the step.

use std::collections::BTreeSet;

use soliton_graph::random::hash;
use soliton_plan::train::Batch;

use super::order::permute;
use super::spool::{self, SUPERVISED};
use super::{Dataset, Error, Objective, Part, Preview, Result, Sample, Summary, records};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The most rows in a sequence.
    pub seq: usize,
    /// Sequences in a step.
    pub batch: usize,
    pub pack: bool,
    pub shuffle: bool,
    pub seed: u64,
}

pub struct Feed {
    dataset: Dataset,
    layout: Layout,
    sequences: Sequences,
    summary: Summary,
}

enum Sequences {
    /// Consecutive windows of a text. Each one's last label is the next one's first token.
    Windows { start: u64, rows: usize },
    /// Sequence `i` is `samples[bounds[i]..bounds[i + 1]]`.
    Listed { samples: Vec<Sample>, bounds: Vec<usize> },
}

impl Feed {
    pub fn new(dataset: &Dataset, layout: Layout) -> Result<Self> {
        assert!(layout.seq > 0 && layout.batch > 0, "a step has rows");
        let mut summary = Summary::default();
        let sequences = match &dataset.part {
            Part::Continuous(range) => {
                let all = range.end - range.start - 1;
                let rows = all.min(layout.seq as u64);
                (summary.sequences, summary.lost) = (all / rows, all % rows);
                (summary.rows, summary.supervised) = (all - summary.lost, all - summary.lost);
                (summary.longest_sample, summary.longest_sequence) = (rows as usize, rows as usize);
                Sequences::Windows { start: range.start, rows: rows as usize }
            }
            Part::Samples(samples) => {
                let samples = fit(dataset, samples, layout, &mut summary)?;
                let (samples, bounds) =
                    if dataset.objective() == Objective::Sft { arrange(samples, layout) } else { by_record(samples) };
                let rows = |pair: &[usize]| samples[pair[0]..pair[1]].iter().map(|sample| sample.rows).sum::<usize>();
                summary.sequences = bounds.len() as u64 - 1;
                summary.rows = samples.iter().map(|sample| sample.rows as u64).sum();
                summary.supervised = samples.iter().map(|sample| sample.supervised).sum();
                summary.longest_sample = samples.iter().map(|sample| sample.rows).max().unwrap_or(0);
                summary.longest_sequence = bounds.windows(2).map(rows).max().unwrap_or(0);
                Sequences::Listed { samples, bounds }
            }
        };
        if summary.sequences == 0 {
            let (seq, median) = (layout.seq, dataset.profile().median);
            let problem = format!("no reply starts within --seq {seq}; raise it, as the median sample takes {median}");
            return Err(Error::file(&dataset.path, problem));
        }
        Ok(Self { dataset: dataset.clone(), layout, sequences, summary })
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// In one epoch.
    pub fn sequences(&self) -> u64 {
        self.summary.sequences
    }

    pub fn steps(&self, epochs: f64) -> u64 {
        ((epochs * self.sequences() as f64 / self.per_step() as f64).ceil() as u64).max(1)
    }

    /// The sequences of `step`, from 1. One epoch runs on into the next.
    pub fn step(&self, step: u64) -> Result<Vec<Batch>> {
        let (count, Layout { shuffle, seed, .. }) = (self.sequences(), self.layout);
        let sequence = |place: u64| {
            let (epoch, index) = (place / count, place % count);
            self.sequence(if shuffle { permute(hash(seed, epoch), count, index) } else { index })
        };
        ((step - 1) * self.per_step()..step * self.per_step()).map(sequence).collect()
    }

    /// All the sequences, `count` at a time, in an order that parts the file's neighbours and that no seed changes.
    pub fn mixed(&self, count: u64) -> impl Iterator<Item = Result<Vec<Batch>>> {
        let all = self.sequences();
        let sequence = move |index| self.sequence(permute(0, all, index));
        (0..all).step_by(count as usize).map(move |first| (first..all.min(first + count)).map(sequence).collect())
    }

    /// One of an epoch's sequences, before shuffling. Of preferences it is a record, whose samples weigh 1 or, if they
    /// are of a worse answer, -1.
    pub fn sequence(&self, index: u64) -> Result<Batch> {
        let mut batch = Batch::default();
        for sample in self.samples(index) {
            let words = self.dataset.words(sample.start, sample.rows)?;
            batch.tokens.extend(words[..sample.rows].iter().map(|&word| spool::token(word)));
            batch.labels.extend(words[1..].iter().map(|&word| (word & SUPERVISED != 0).then(|| spool::token(word))));
            batch.lengths.push(sample.rows);
            batch.weights.extend(self.is_better(&sample).map(|better| if better { 1.0 } else { -1.0 }));
        }
        Ok(batch)
    }

    /// The file's first samples, as they are learnt.
    pub fn preview(&self, count: usize) -> Result<Vec<Preview>> {
        let mut samples = match &self.sequences {
            Sequences::Windows { .. } => (0..self.sequences()).take(count).flat_map(|at| self.samples(at)).collect(),
            Sequences::Listed { samples, .. } => samples.clone(),
        };
        samples.sort_by_key(|sample| sample.start);
        let preview = |sample: &Sample| {
            let words = self.dataset.words(sample.start, sample.rows)?;
            Ok(Preview::new(sample.record, self.is_better(sample), &words, self.dataset.tokenizer.as_ref()))
        };
        samples.iter().take(count).map(preview).collect()
    }

    fn is_better(&self, sample: &Sample) -> Option<bool> {
        (self.dataset.objective() != Objective::Sft).then_some(!sample.worse)
    }

    /// A step that took the same sequence twice would only weigh it more.
    fn per_step(&self) -> u64 {
        self.sequences().min(self.layout.batch as u64)
    }

    fn samples(&self, index: u64) -> Vec<Sample> {
        match &self.sequences {
            &Sequences::Windows { start, rows } => {
                let supervised = rows as u64;
                let start = start + index * supervised;
                vec![Sample { start, rows, supervised, record: None, divisible: true, worse: false }]
            }
            Sequences::Listed { samples, bounds } => samples[bounds[index as usize]..bounds[index as usize + 1]].into(),
        }
    }
}

/// Cuts samples to `seq` rows, and drops those that then have nothing to learn. When packing, the rest of a text goes
/// on in further samples.
fn fit(dataset: &Dataset, samples: &[Sample], layout: Layout, summary: &mut Summary) -> Result<Vec<Sample>> {
    let mut kept = Vec::with_capacity(samples.len());
    for record in records(samples) {
        let before = kept.len();
        for &sample in record.iter().filter(|sample| sample.rows > 0) {
            if sample.rows <= layout.seq {
                kept.push(sample);
            } else if sample.divisible && layout.pack {
                kept.extend((0..sample.rows).step_by(layout.seq).map(|row| {
                    let rows = layout.seq.min(sample.rows - row);
                    Sample { start: sample.start + row as u64, rows, supervised: rows as u64, ..sample }
                }));
            } else {
                let words = dataset.words(sample.start, layout.seq)?;
                let supervised = spool::supervised(&words);
                let rows = words.iter().rposition(|&word| word & SUPERVISED != 0);
                summary.lost += sample.supervised - supervised;
                kept.extend(rows.map(|rows| Sample { rows, supervised, ..sample }));
            }
        }
        let lacks = |worse| kept[before..].iter().all(|sample| sample.worse != worse);
        if dataset.objective() == Objective::Dpo && (lacks(false) || lacks(true)) {
            summary.lost += kept.drain(before..).map(|sample| sample.supervised).sum::<u64>();
        }
        if kept.len() == before {
            summary.dropped += 1;
        } else if record.iter().any(|sample| sample.rows > layout.seq) {
            summary.cut += 1;
        }
    }
    Ok(kept)
}

/// As [`arrange`], with a sequence for each record.
fn by_record(samples: Vec<Sample>) -> (Vec<Sample>, Vec<usize>) {
    let mut bounds = vec![0];
    records(&samples).for_each(|record| bounds.push(bounds[bounds.len() - 1] + record.len()));
    (samples, bounds)
}

/// The samples in the order of their sequences, and where each sequence starts and the last one ends. Samples are
/// packed once, so that every epoch has as many sequences.
fn arrange(samples: Vec<Sample>, layout: Layout) -> (Vec<Sample>, Vec<usize>) {
    let count = samples.len() as u64;
    let (mut sequences, mut open) = (0, BTreeSet::new());
    let mut placed = Vec::with_capacity(samples.len());
    for index in 0..count {
        let mixed = layout.pack && layout.shuffle;
        let sample = samples[if mixed { permute(!layout.seed, count, index) } else { index } as usize];
        // The fullest sequence that has room.
        let best = open.range((sample.rows, 0)..).next().copied();
        let (room, sequence) = best.unwrap_or((layout.seq, sequences));
        sequences += usize::from(best.is_none());
        open.remove(&(room, sequence));
        if !mixed {
            // Only the latest stays open, which keeps the file's order.
            open.clear();
        }
        if layout.pack && room > sample.rows {
            open.insert((room - sample.rows, sequence));
        }
        placed.push((sequence, sample));
    }
    placed.sort_by_key(|&(sequence, _)| sequence);
    let bounds = (0..=sequences).map(|bound| placed.partition_point(|&(sequence, _)| sequence < bound)).collect();
    (placed.into_iter().map(|(_, sample)| sample).collect(), bounds)
}
