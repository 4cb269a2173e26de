//! What every user of a plan needs for its batches and its parameters.

use std::iter::{repeat, repeat_n};
use std::ops::Range;

use soliton_graph::TokenId;

use super::{Batch, Parameter, Plan};
use crate::PlanError;

impl Batch {
    /// One sample with no labels.
    pub fn unlabelled(tokens: &[TokenId]) -> Self {
        let rows = tokens.len();
        Self { tokens: tokens.to_vec(), labels: vec![None; rows], lengths: vec![rows], weights: Vec::new() }
    }

    /// Each sample's rows.
    pub fn samples(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.lengths.iter().scan(0, |end, length| {
            *end += length;
            Some(*end - length..*end)
        })
    }

    /// How many labels each sample has.
    pub fn label_counts(&self) -> impl Iterator<Item = usize> + '_ {
        self.samples().map(|rows| self.labels[rows].iter().flatten().count())
    }

    /// The weight of each row that has a label.
    pub fn label_weights(&self) -> Vec<f32> {
        let weights = self.weights.iter().copied().chain(repeat(1.0));
        weights.zip(self.label_counts()).flat_map(|(weight, count)| repeat_n(weight, count)).collect()
    }

    /// Each row's position in its sample.
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        self.lengths.iter().flat_map(|&length| 0..length)
    }
}

impl Plan {
    /// Refuses a batch that would take a kernel out of bounds.
    pub fn check(&self, batch: &Batch) -> Result<(), PlanError> {
        let (rows, vocab, target) = (batch.tokens.len(), self.graph.vocab(), &self.target);
        let mut ids = batch.tokens.iter().chain(batch.labels.iter().flatten());
        let problem = if !(1..=target.rows).contains(&rows) {
            format!("it has {rows} rows, and the plan takes from 1 to {}", target.rows)
        } else if let Some(length) = batch.lengths.iter().find(|length| !(1..=target.sample_rows).contains(length)) {
            format!("a sample has {length} rows, and the plan takes from 1 to {}", target.sample_rows)
        } else if batch.labels.len() != rows || batch.lengths.iter().sum::<usize>() != rows {
            format!("its labels or its samples do not cover its {rows} rows")
        } else if ![0, batch.lengths.len()].contains(&batch.weights.len()) {
            format!("it has {} weights for {} samples", batch.weights.len(), batch.lengths.len())
        } else if let Some(id) = ids.find(|id| id.index() >= vocab) {
            format!("token {} is outside the vocabulary of {vocab}", id.0)
        } else {
            return Ok(());
        };
        Err(PlanError::Batch(problem))
    }
}

impl Parameter {
    /// The contents of [`Self::range`], from `rows * columns` numbers.
    pub fn padded(&self, dense: &[f32]) -> Vec<f32> {
        assert_eq!(dense.len(), self.rows * self.columns);
        let mut padded = vec![0.0; self.range().len()];
        for (to, from) in padded.chunks_mut(self.pitch()).zip(dense.chunks(self.columns)) {
            to[..self.columns].copy_from_slice(from);
        }
        padded
    }

    /// The inverse of [`Self::padded`].
    pub fn dense(&self, padded: &[f32]) -> Vec<f32> {
        assert_eq!(padded.len(), self.range().len());
        padded.chunks(self.pitch()).take(self.rows).map(|row| &row[..self.columns]).collect::<Vec<_>>().concat()
    }
}
