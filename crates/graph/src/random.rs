//! Seeded numbers: the hash behind sampling, and weights for benchmarks and tests.

use std::collections::HashMap;

use crate::format::{Factors, Scale, set_half};
use crate::{Format, SourceError, Tensor, TensorSource, WeightRole, WeightSpec};

/// The `index`th output of SplitMix64 seeded with `key`.
pub fn hash(key: u64, index: u64) -> u64 {
    let z = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Weights that are a function of the seed, the slot's name and the format. A matrix keeps its input's
/// variance, and gains and biases are perturbed, so that a dropped term shows in the logits.
#[derive(Clone, Copy, Debug)]
pub struct RandomWeights {
    pub seed: u64,
    /// The format of matrices. Vectors are f32.
    pub format: Format,
}

impl TensorSource for RandomWeights {
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        let format = if spec.role == WeightRole::Matrix { self.format } else { Format::F32 };
        if !format.fits(spec.columns) {
            let (name, columns) = (&spec.name, spec.columns);
            return Err(SourceError(format!("{name} is {columns} wide, which is not whole {} blocks", format.name())));
        }
        Ok(format)
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        let format = self.format(spec)?;
        let key = spec.name.bytes().fold(self.seed, |key, byte| hash(key, byte.into()));
        let blocks = format.factors().map(|at| Blocks::fit(format, at, (spec.columns as f32).sqrt().recip()));
        Tensor::from_rows(format, spec.rows, spec.columns, |row, values, bytes| {
            let key = hash(key, row as u64);
            if let Some(blocks) = &blocks {
                blocks.fill(key, bytes);
            } else {
                uniform(key, spec, values);
                format.encode(values, bytes);
            }
            Ok(())
        })
    }
}

/// [`RandomWeights`] with a format for each matrix.
#[derive(Clone, Debug)]
pub struct MixedWeights {
    pub seed: u64,
    /// By slot name. Other slots are f32.
    pub formats: HashMap<String, Format>,
}

impl MixedWeights {
    fn source(&self, spec: &WeightSpec) -> RandomWeights {
        RandomWeights { seed: self.seed, format: self.formats.get(&spec.name).copied().unwrap_or(Format::F32) }
    }
}

impl TensorSource for MixedWeights {
    fn format(&self, spec: &WeightSpec) -> Result<Format, SourceError> {
        self.source(spec).format(spec)
    }

    fn tensor(&self, spec: &WeightSpec) -> Result<Tensor, SourceError> {
        self.source(spec).tensor(spec)
    }
}

/// One of the four numbers from -1 to 1 that `bits` holds.
fn signed_unit(bits: u64, lane: usize) -> f32 {
    f32::from((bits >> (16 * lane)) as i16) / 32768.0
}

fn uniform(key: u64, spec: &WeightSpec, values: &mut [f32]) {
    let (centre, radius) = match spec.role {
        WeightRole::Matrix => (0.0, (3.0 / spec.columns as f32).sqrt()),
        WeightRole::Gain => (1.0, 0.35),
        WeightRole::Bias => (0.0, 0.35),
    };
    for (index, four) in values.chunks_mut(4).enumerate() {
        let bits = hash(key, index as u64);
        for (lane, value) in four.iter_mut().enumerate() {
            *value = centre + signed_unit(bits, lane) * radius;
        }
    }
}

/// Quantised blocks of random bits. Their factors vary about `scale` and `offset`, with either sign if they can.
#[derive(Clone, Copy)]
struct Blocks {
    format: Format,
    at: Factors,
    scale: f32,
    offset: f32,
}

impl Blocks {
    /// Measures samples, to find the offset that centres a block and the scale that gives this root mean square.
    fn fit(format: Format, at: Factors, rms: f32) -> Self {
        const SAMPLE: usize = 8192;
        let sample = |scale, offset| {
            let (mut bytes, mut values) = (vec![0; format.row_bytes(SAMPLE)], vec![0.0; SAMPLE]);
            Self { format, at, scale, offset }.fill(0, &mut bytes);
            format.decode(&bytes, &mut values);
            values
        };
        let size = |values: Vec<f32>| values.iter().map(|value| value.abs()).sum::<f32>();
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let ratio = at.offset.map_or(0.0, |_| {
            let (codes, offsets) = (sample(1.0, 0.0), sample(0.0, 1.0));
            -dot(&codes, &offsets).signum() * size(codes) / size(offsets)
        });
        let values = sample(1.0, ratio);
        let scale = rms / (dot(&values, &values) / SAMPLE as f32).sqrt();
        Self { format, at, scale, offset: scale * ratio }
    }

    fn fill(&self, key: u64, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut::<8>();
        for (index, word) in words.iter_mut().enumerate() {
            *word = hash(key, index as u64).to_le_bytes();
        }
        rest.copy_from_slice(&hash(key, words.len() as u64).to_le_bytes()[..rest.len()]);

        // Where a row has a factor of its own, its blocks' scales are about this, and it is the rest.
        let local = 64.0 * (1.0 + 0.5 * signed_unit(key, 0));
        let row_factor = if key >> 63 == 0 { self.scale / local } else { -local / self.scale };
        let scale = if self.at.row.is_some() { local } else { self.scale };
        for (index, block) in bytes.chunks_exact_mut(self.format.block_bytes()).enumerate() {
            let bits = hash(!key, index as u64);
            let size = (1.0 + 0.5 * signed_unit(bits, 0)).copysign(signed_unit(bits, 1));
            self.at.scale.set(block, size * scale);
            if let Some(at) = self.at.row {
                Scale::Single(at).set(block, row_factor);
            }
            if let Some(at) = self.at.offset {
                set_half(block, at, size * self.offset * (1.0 + 0.25 * signed_unit(bits, 2)));
            }
        }
    }
}
