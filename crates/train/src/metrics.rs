//! `metrics.jsonl`: a line for each step, and each step once.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::At;
use crate::{Point, Result};

/// One line.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// From 1.
    pub step: u64,
    /// The mean over the step's supervised tokens, or its records of preferences, before the update.
    pub loss: f64,
    pub lr: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub tokens: usize,
    pub supervised_tokens: usize,
    pub tok_s: f64,
    /// This and the next count from the start of the process.
    pub kernel_compiles: u64,
    pub plans_built: u64,
    /// On the held-out data, after the update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
    /// The same before the update, on the first step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_eval_loss: Option<f64>,
    #[serde(flatten)]
    pub rewards: Rewards,
}

/// How well preferences are followed, on a step's records and on the held-out ones. See [`Score`](crate::Score).
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rewards {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_reward_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_reward_accuracy: Option<f64>,
}

/// The losses so far.
#[derive(Clone, Debug, Default)]
pub struct Curves {
    pub train: Vec<Point>,
    pub held_out: Vec<Point>,
}

impl Curves {
    pub fn push(&mut self, &Metrics { step, loss, eval_loss, initial_eval_loss, .. }: &Metrics) {
        self.train.push(Point { step, loss });
        self.held_out.extend(initial_eval_loss.map(|loss| Point { step: 0, loss }));
        self.held_out.extend(eval_loss.map(|loss| Point { step, loss }));
    }

    /// Both curves as (step, loss), each with runs of neighbours averaged so that it has at most `most` points.
    pub fn thinned(&self, most: usize) -> [Vec<(f64, f64)>; 2] {
        [&self.train, &self.held_out].map(|points| {
            let mean = |run: &[Point]| run.iter().map(|point| point.loss).sum::<f64>() / run.len() as f64;
            let runs = points.chunks(points.len().div_ceil(most.max(1)).max(1));
            runs.map(|run| (run[run.len() - 1].step as f64, mean(run))).collect()
        })
    }
}

pub struct Log {
    path: PathBuf,
    file: File,
    pub curves: Curves,
}

impl Log {
    /// Drops the lines after `step`, since those steps will be run again. `each` sees the others.
    pub fn open(path: PathBuf, step: u64, mut each: impl FnMut(&Metrics)) -> Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(&path).writing(&path)?;
        let (mut reader, mut line, mut curves) = (BufReader::new(&file), Vec::new(), Curves::default());
        let (mut read, mut kept) = (0, 0);
        while reader.read_until(b'\n', &mut line).reading(&path)? > 0 && line.ends_with(b"\n") {
            read += line.len() as u64;
            match serde_json::from_slice::<Metrics>(&line) {
                Ok(metrics) if metrics.step > step => break,
                Ok(metrics) => {
                    curves.push(&metrics);
                    each(&metrics);
                    kept = read;
                }
                Err(_) => {}
            }
            line.clear();
        }
        file.set_len(kept).writing(&path)?;
        Ok(Self { path, file, curves })
    }

    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        self.curves.push(metrics);
        let line = serde_json::to_string(metrics).expect("metrics are JSON") + "\n";
        self.file.write_all(line.as_bytes()).writing(&self.path)
    }

    /// Precedes a checkpoint, so that no power cut leaves one without its lines.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().writing(&self.path)
    }
}
