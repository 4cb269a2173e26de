//! Checks any encoder [`Device`] against the scalar reference.

mod shape;
mod tower;

use std::sync::Arc;

use soliton_graph::encoder::{Sample, encode};
use soliton_graph::{Format, Graph, RandomWeights, TokenId};
use soliton_plan::Error;
use soliton_plan::encode::{Device, Program, Target, compile};

use crate::{Check, Failure, Outcome, ensure};

/// How far a sample's vector may be off, as a share of its length.
const F32_LIMIT: f64 = 1e-5;
const BF16_LIMIT: f64 = 0.02;

/// Makes a device afresh, since loading a plan uses one up.
pub type Make<'a> = dyn FnMut() -> Result<Box<dyn Device>, Error> + 'a;

pub struct Case {
    graph: Graph,
    samples: Vec<Sample>,
    /// Of its seeded matrices.
    format: Format,
}

fn cases() -> impl Iterator<Item = (&'static str, Case)> {
    let towers = [("encode_tower/qwen", tower::QWEN), ("encode_tower/gemma", tower::GEMMA)];
    let texts = shape::cases().into_iter().map(|(name, shape)| (name, shape.case()));
    texts.chain(towers.map(|(name, tower)| (name, tower.case())))
}

/// The name of every case, in the order that [`run`] takes them.
pub fn names() -> Vec<&'static str> {
    cases().map(|(name, _)| name).collect()
}

/// Runs each case whose name `wanted` accepts, as the iterator reaches it.
pub fn run(make: &mut Make<'_>, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Outcome> {
    let cases = cases().filter(move |(name, _)| wanted(name));
    cases.map(move |(name, case)| Outcome::of(name, || check(make()?, &case)))
}

/// The bits of a batch whose steps are all worth sharing among workers.
pub fn fingerprint(make: &mut Make<'_>) -> Result<Vec<u32>, Failure> {
    let case = shape::SHARED.case();
    Ok(bits(&case.load(make()?)?.encode(&Vec::from_iter(&case.samples))?.concat()))
}

impl Case {
    fn weights(&self) -> RandomWeights {
        RandomWeights { seed: 18, format: self.format }
    }

    fn longest(&self) -> usize {
        self.samples.iter().map(Sample::rows).max().expect("a case has samples")
    }

    fn load(&self, device: Box<dyn Device>) -> Result<Box<dyn Program>, Error> {
        let (rows, samples) = (self.samples.iter().map(Sample::rows).sum(), self.samples.len());
        let target = Target { rows, sample_rows: self.longest(), samples, activations: device.activations() };
        device.load(compile(&Arc::new(self.graph.clone()), target)?, &self.weights())
    }

    fn reference(&self) -> Vec<Vec<f32>> {
        encode(&self.graph, &self.weights(), &self.samples).expect("seeded floats fill any slot")
    }
}

fn bits(vector: &[f32]) -> Vec<u32> {
    vector.iter().map(|number| number.to_bits()).collect()
}

fn distance(got: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = got.iter().zip(expected).map(|(got, expected)| f64::from(got - expected).powi(2)).sum();
    (error / expected.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>()).sqrt()
}

/// Each sample must match the reference in a batch, and have the same bits alone and in another order.
fn check(device: Box<dyn Device>, case: &Case) -> Check {
    let limit = if device.rounds_inputs(case.format) { BF16_LIMIT } else { F32_LIMIT };
    let (mut program, samples) = (case.load(device)?, &case.samples);
    let together = program.encode(&Vec::from_iter(samples))?;
    let mut reversed = program.encode(&Vec::from_iter(samples.iter().rev()))?;
    reversed.reverse();
    for (index, (sample, expected)) in samples.iter().zip(case.reference()).enumerate() {
        let (got, off) = (&together[index], distance(&together[index], &expected));
        ensure!(got.len() == expected.len() && off <= limit, "sample {index} is off by {off:.2e}, past {limit}");
        ensure!(bits(&program.encode(&[sample])?[0]) == bits(got), "sample {index} has other bits alone");
        ensure!(bits(&reversed[index]) == bits(got), "sample {index} has other bits in another place of its batch");
    }
    for unfit in [vec![], vec![TokenId(u32::MAX)], vec![TokenId(0); case.longest() + 1]].map(Sample::new) {
        ensure!(program.encode(&[&unfit]).is_err(), "it took an unfit sample of {} rows", unfit.tokens.len());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use soliton_graph::encoder::{Axes, Key, Nonlinearity, Pooling};

    use super::shape::{BERT, Shape};
    use super::tower::{GEMMA, QWEN, Tower};
    use super::*;

    #[test]
    fn each_wrong_equation_is_past_the_limit() {
        let wrong = [
            ("a causal mask", Shape { causal: true, ..BERT }, BF16_LIMIT),
            ("norms before the blocks", Shape { post_norm: false, ..BERT }, BF16_LIMIT),
            ("no biases", Shape { biased: false, ..BERT }, BF16_LIMIT),
            ("other positions", Shape { positions: Some(Key::PositionAfter(TokenId(0))), ..BERT }, BF16_LIMIT),
            ("other pooling", Shape { pooling: Pooling::First, ..BERT }, BF16_LIMIT),
            ("tanh", Shape { function: Some(Nonlinearity::Tanh), ..BERT }, BF16_LIMIT),
            ("approximate GELU", Shape { function: Some(Nonlinearity::GeluTanh), ..BERT }, F32_LIMIT),
        ];
        for (name, shape, limit) in wrong {
            let off = distance(&shape.case().reference()[0], &BERT.case().reference()[0]);
            assert!(off > 2.0 * limit, "{name} is off by only {off}");
        }
    }

    #[test]
    fn each_wrong_equation_of_a_tower_is_past_the_limit() {
        let wrong = [
            ("other axes", QWEN, Tower { axes: Axes::Halves, ..QWEN }),
            ("other positions", QWEN, Tower { interpolates: false, ..QWEN }),
            ("shared axes", GEMMA, Tower { axes: Axes::Shared, ..GEMMA }),
            ("no clips", GEMMA, Tower { clips: false, ..GEMMA }),
            ("no mean and gain", GEMMA, Tower { standardises: false, ..GEMMA }),
        ];
        for (name, right, wrong) in wrong {
            let off = distance(&wrong.case().reference()[0], &right.case().reference()[0]);
            assert!(off > 2.0 * BF16_LIMIT, "{name} is off by only {off}");
        }
    }
}
