//! Matrices whose scales a file keeps in tensors of their own, joined into blocks.

use std::array::from_fn;

use soliton_graph::{Format, SourceError, Tensor, WeightSpec};

/// The rows and the columns of an FP8 matrix that share a scale, where it has blocks.
pub const FP8_BLOCK: usize = 128;
/// The numbers of an NVFP4 matrix that share an E4M3 scale.
pub const NVFP4_GROUP: usize = 16;

const BLOCK_LEN: usize = Format::Fp8.block_len();
const NVFP4_BYTES: usize = Format::Nvfp4.block_bytes();

/// Scales for tiles of a matrix, or of each of its experts in turn.
pub struct Scales {
    /// By expert, then row, then column.
    values: Vec<f32>,
    expert_rows: usize,
    /// The rows and the columns of a tile. Those at an edge may have fewer.
    tile: [usize; 2],
    tiles: [usize; 2],
}

impl Scales {
    /// `shape` is one expert's.
    pub fn new(name: &str, values: Vec<f32>, shape: [usize; 2], tile: [usize; 2]) -> Result<Self, SourceError> {
        if let Some(bad) = values.iter().find(|value| !value.is_finite() || value.is_sign_negative()) {
            return Err(damaged(format!("{name} has the scale {bad}")));
        }
        Ok(Self { values, expert_rows: shape[0], tile, tiles: from_fn(|axis| shape[axis].div_ceil(tile[axis])) })
    }

    /// Makes them NVFP4's divisors.
    pub fn dividing(mut self, name: &str) -> Result<Self, SourceError> {
        if self.values.iter().any(|value| !value.is_normal()) {
            return Err(damaged(format!("{name} would divide by zero")));
        }
        self.values.iter_mut().for_each(|value| *value = -*value);
        Ok(self)
    }

    fn at(&self, row: usize, column: usize) -> [u8; 4] {
        let down = row / self.expert_rows * self.tiles[0] + row % self.expert_rows / self.tile[0];
        self.values[down * self.tiles[1] + column / self.tile[1]].to_le_bytes()
    }
}

fn damaged(problem: String) -> SourceError {
    SourceError(format!("{problem}; check that the checkpoint is not damaged"))
}

/// How rows of so many `columns` are held: as `packed`, unless they are not whole blocks. f32 holds those exactly.
pub fn held_as(packed: Format, columns: usize) -> Format {
    if packed.fits(columns) { packed } else { Format::F32 }
}

/// Makes each row's blocks with `fill(row, blocks)`. They start as zeros.
fn join(
    spec: &WeightSpec,
    packed: Format,
    fill: impl Fn(usize, &mut [u8]) -> Result<(), SourceError> + Sync,
) -> Result<Tensor, SourceError> {
    let format = held_as(packed, spec.columns);
    Tensor::from_rows(format, spec.rows, spec.columns, |row, _, bytes| {
        if format == packed {
            return fill(row, bytes);
        }
        let mut values = vec![0.0; spec.columns.next_multiple_of(BLOCK_LEN)];
        let mut blocks = vec![0; packed.row_bytes(values.len())];
        fill(row, &mut blocks)?;
        packed.decode(&blocks, &mut values);
        format.encode(&values[..spec.columns], bytes);
        Ok(())
    })
}

/// `codes` has an E4M3 byte for each number.
pub fn fp8(spec: &WeightSpec, codes: &[u8], scales: &Scales) -> Result<Tensor, SourceError> {
    join(spec, Format::Fp8, |row, blocks| {
        let codes = &codes[row * spec.columns..][..spec.columns];
        // A fold, unlike a search, vectorises.
        if codes.iter().fold(false, |any, code| any | (code & 0x7f == 0x7f)) {
            return Err(damaged(format!("{} has NaN in row {row}", spec.name)));
        }
        let blocks = blocks.chunks_exact_mut(Format::Fp8.block_bytes());
        for (index, (block, codes)) in blocks.zip(codes.chunks(BLOCK_LEN)).enumerate() {
            block[..codes.len()].copy_from_slice(codes);
            block[BLOCK_LEN..].copy_from_slice(&scales.at(row, index * BLOCK_LEN));
        }
        Ok(())
    })
}

/// `codes` has neighbours in one byte, the first in its low half. `groups` has an E4M3 byte for each group.
pub fn nvfp4(spec: &WeightSpec, codes: &[u8], groups: &[u8], global: &Scales) -> Result<Tensor, SourceError> {
    const GROUPS: usize = BLOCK_LEN / NVFP4_GROUP;
    const HALF: usize = NVFP4_GROUP / 2;
    let count = spec.columns / NVFP4_GROUP;
    join(spec, Format::ScaledNvfp4, |row, blocks| {
        let groups = &groups[row * count..][..count];
        if groups.iter().fold(false, |any, &code| any | (code >= 0x7f)) {
            return Err(damaged(format!("{} has a scale that is negative or NaN in row {row}", spec.name)));
        }
        let codes = codes.as_chunks::<HALF>().0[row * count..][..count].chunks(GROUPS);
        let global = global.at(row, 0);
        let blocks = blocks.chunks_exact_mut(Format::ScaledNvfp4.block_bytes());
        for (block, (groups, codes)) in blocks.zip(groups.chunks(GROUPS).zip(codes)) {
            block[..groups.len()].copy_from_slice(groups);
            // In ggml's group, byte `i` has code `i` in its low half and code `i + 8` in its high one.
            for (out, codes) in block[GROUPS..].as_chunks_mut::<HALF>().0.iter_mut().zip(codes) {
                let code = |index: usize| (codes[index / 2] >> (index % 2 * 4)) & 15;
                *out = from_fn(|i| code(i) | (code(i + HALF) << 4));
            }
            block[NVFP4_BYTES..].copy_from_slice(&global);
        }
        Ok(())
    })
}

/// GGUF's two tensors as one.
pub fn with_global_scales(nvfp4: &Tensor, global: &Scales) -> Result<Tensor, SourceError> {
    Tensor::from_rows(Format::ScaledNvfp4, nvfp4.rows, nvfp4.columns, |row, _, bytes| {
        let global = global.at(row, 0);
        let blocks = bytes.chunks_exact_mut(Format::ScaledNvfp4.block_bytes());
        for (block, stored) in blocks.zip(nvfp4.row(row).chunks_exact(NVFP4_BYTES)) {
            block[..NVFP4_BYTES].copy_from_slice(stored);
            block[NVFP4_BYTES..].copy_from_slice(&global);
        }
        Ok(())
    })
}

/// The other way: the blocks, and what multiplies each of the `experts`, or the whole if that is 1.
pub fn without_global_scales(scaled: &Tensor, experts: usize) -> Result<(Tensor, Vec<f32>), SourceError> {
    let multiplier = |row| {
        let global = f32::from_le_bytes(from_fn(|i| scaled.row(row)[NVFP4_BYTES + i]));
        if global.is_sign_negative() { -global.recip() } else { global }
    };
    let blocks = Tensor::from_rows(Format::Nvfp4, scaled.rows, scaled.columns, |row, _, bytes| {
        let blocks = scaled.row(row).chunks_exact(Format::ScaledNvfp4.block_bytes());
        bytes
            .chunks_exact_mut(NVFP4_BYTES)
            .zip(blocks)
            .for_each(|(out, block)| out.copy_from_slice(&block[..NVFP4_BYTES]));
        Ok(())
    })?;
    Ok((blocks, (0..scaled.rows).step_by(scaled.rows / experts).map(multiplier).collect()))
}
