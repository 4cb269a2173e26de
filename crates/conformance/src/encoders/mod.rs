//! Checks any encoder [`Device`] against the scalar reference.

mod shape;

use std::sync::Arc;

use soliton_graph::encoder::{Sample, encode};
use soliton_graph::{RandomWeights, TokenId};
use soliton_plan::Error;
use soliton_plan::encode::{Device, Program, Target, compile};

use self::shape::Shape;
use crate::{Check, Failure, Outcome, ensure};

/// How far a sample's vector may be off, as a share of its length.
const F32_LIMIT: f64 = 1e-5;
const BF16_LIMIT: f64 = 0.02;

/// Makes a device afresh, since loading a plan uses one up.
pub type Make<'a> = dyn FnMut() -> Result<Box<dyn Device>, Error> + 'a;

/// The name of every case, in the order that [`run`] takes them.
pub fn names() -> Vec<&'static str> {
    shape::cases().into_iter().map(|(name, _)| name).collect()
}

/// Runs each case whose name `wanted` accepts, as the iterator reaches it.
pub fn run(make: &mut Make<'_>, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Outcome> {
    let cases = shape::cases().into_iter().filter(move |(name, _)| wanted(name));
    cases.map(move |(name, shape)| Outcome::of(name, || check(make()?, &shape)))
}

/// The bits of a batch whose steps are all worth sharing among workers.
pub fn fingerprint(make: &mut Make<'_>) -> Result<Vec<u32>, Failure> {
    let vectors = load(make()?, &shape::SHARED)?.encode(&Vec::from_iter(&shape::SHARED.samples()))?;
    Ok(bits(&vectors.concat()))
}

fn weights(shape: &Shape) -> RandomWeights {
    RandomWeights { seed: 18, format: shape.format }
}

fn load(device: Box<dyn Device>, shape: &Shape) -> Result<Box<dyn Program>, Error> {
    let (rows, samples) = (shape.lengths.iter().sum(), shape.lengths.len());
    let target = Target { rows, sample_rows: shape.longest(), samples, activations: device.activations() };
    device.load(compile(&Arc::new(shape.graph()), target)?, &weights(shape))
}

fn reference(shape: &Shape) -> Vec<Vec<f32>> {
    encode(&shape.graph(), &weights(shape), &shape.samples()).expect("seeded floats fill any slot")
}

fn bits(vector: &[f32]) -> Vec<u32> {
    vector.iter().map(|number| number.to_bits()).collect()
}

fn distance(got: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = got.iter().zip(expected).map(|(got, expected)| f64::from(got - expected).powi(2)).sum();
    (error / expected.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>()).sqrt()
}

/// Each sample must match the reference in a batch, and have the same bits alone and in another order.
fn check(device: Box<dyn Device>, shape: &Shape) -> Check {
    let limit = if device.rounds_inputs(shape.format) { BF16_LIMIT } else { F32_LIMIT };
    let (mut program, samples) = (load(device, shape)?, shape.samples());
    let together = program.encode(&Vec::from_iter(&samples))?;
    let mut reversed = program.encode(&Vec::from_iter(samples.iter().rev()))?;
    reversed.reverse();
    for (index, (sample, expected)) in samples.iter().zip(reference(shape)).enumerate() {
        let (got, off) = (&together[index], distance(&together[index], &expected));
        ensure!(got.len() == expected.len() && off <= limit, "sample {index} is off by {off:.2e}, past {limit}");
        ensure!(bits(&program.encode(&[sample])?[0]) == bits(got), "sample {index} has other bits alone");
        ensure!(bits(&reversed[index]) == bits(got), "sample {index} has other bits in another place of its batch");
    }
    for unfit in [vec![], vec![TokenId(u32::MAX)], vec![TokenId(0); shape.longest() + 1]].map(Sample::new) {
        ensure!(program.encode(&[&unfit]).is_err(), "it took an unfit sample of {} rows", unfit.tokens.len());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use soliton_graph::encoder::{Key, Nonlinearity, Pooling};

    use super::shape::BERT;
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
            let off = distance(&reference(&shape)[0], &reference(&BERT)[0]);
            assert!(off > 2.0 * limit, "{name} is off by only {off}");
        }
    }
}
