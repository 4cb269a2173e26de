//! How each format becomes vectors.

use bytemuck::{Pod, Zeroable};
use soliton_graph::fields::e4m3_to_f16;

use crate::simd::{LANES, Line, Simd};

/// The stored form of one vector, or of a few that share a scale. Rows of those are whole blocks.
pub trait Block: Pod {
    const VECTORS: usize = 1;

    /// The first vector.
    fn load<S: Simd>(&self, s: S) -> S::Vector;

    #[inline(always)]
    fn load_nth<S: Simd>(&self, s: S, _vector: usize) -> S::Vector {
        self.load(s)
    }

    /// Splits a row into whole blocks and what is left.
    #[inline(always)]
    fn split(row: &[u8]) -> (&[Self], &[u8]) {
        let (whole, rest) = row.split_at(row.len() - row.len() % size_of::<Self>());
        (bytemuck::cast_slice(whole), rest)
    }

    /// Loads the block that starts `bytes`, with zeros for any numbers past their end.
    #[inline(always)]
    fn load_padded<S: Simd>(s: S, bytes: &[u8]) -> S::Vector {
        if let Some(whole) = bytes.get(..size_of::<Self>()) {
            return bytemuck::from_bytes::<Self>(whole).load(s);
        }
        let mut block = Self::zeroed();
        bytemuck::bytes_of_mut(&mut block)[..bytes.len()].copy_from_slice(bytes);
        block.load(s)
    }
}

// Weights are bytes, since a mapped tensor may have any alignment.

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F32([u8; 4 * LANES]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F16([u8; 2 * LANES]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bf16([u8; 2 * LANES]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Fp8 {
    codes: [[u8; LANES]; 4],
    scale: [u8; 4],
}

impl Block for Fp8 {
    const VECTORS: usize = 4;

    #[inline(always)]
    fn load<S: Simd>(&self, s: S) -> S::Vector {
        self.load_nth(s, 0)
    }

    #[inline(always)]
    fn load_nth<S: Simd>(&self, s: S, vector: usize) -> S::Vector {
        s.mul(load_e4m3(s, &self.codes[vector]), s.splat(256.0 * f32::from_le_bytes(self.scale)))
    }
}

/// A 256th of each code's value.
#[inline(always)]
pub fn load_e4m3<S: Simd>(s: S, codes: &[u8; LANES]) -> S::Vector {
    let mut halves = [0; LANES];
    for (half, &code) in halves.iter_mut().zip(codes) {
        *half = e4m3_to_f16(code);
    }
    s.load_f16(bytemuck::cast_ref(&halves))
}

impl Block for F32 {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S) -> S::Vector {
        s.load(&bytemuck::cast(self.0))
    }
}

impl Block for F16 {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S) -> S::Vector {
        s.load_f16(&self.0)
    }
}

impl Block for Bf16 {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S) -> S::Vector {
        s.load_bf16(&self.0)
    }
}

impl Block for Line {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S) -> S::Vector {
        s.load(&self.0)
    }
}
