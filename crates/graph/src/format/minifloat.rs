//! Blocks of 64 numbers that are made of floats of four bits (E2M1) and of eight (E4M3). Each comment lists the fields,
//! with their bytes.
//!
//! Files keep a second kind of scale in a tensor of its own. The blocks that carry a copy of it are Soliton's, and let
//! a matrix be cut and stacked as any other is.

use std::array::from_fn;

use half::f16;

use super::bits::unpack;
use super::{Codec, Factors, MXFP4_LEVELS, Scale, codec};

/// A scale for each 16 numbers (4), nibbles (32).
pub const NVFP4: Codec =
    codec!("nvfp4", 64 in 36, Some(Factors::of(Scale::Bytes)), |block| nvfp4(block, |scale| scale));

/// An `nvfp4` block (36), and an f32 that multiplies its scales (4). If that is negative, they are divided by its
/// magnitude instead. It is the same in every block of a row.
pub const SCALED_NVFP4: Codec = codec!("scaled_nvfp4", 64 in 40, Some(Factors { row: Some(36), ..Factors::of(Scale::Bytes) }), |block| {
    let global = single(block, 36);
    nvfp4(block, |scale| if global.is_sign_negative() { scale / -global } else { scale * global })
});

/// Codes (64), and their scale as an f32 (4).
pub const FP8: Codec = codec!("fp8", 64 in 68, Some(Factors::of(Scale::Single(64))), |block| {
    let scale = single(block, 64);
    from_fn(|i| E4M3[usize::from(block[i])] * scale)
});

/// The two codes that files use for NaN are ±480 here, so any bits are a number.
const E4M3: [f32; 256] = {
    let (mut values, mut code) = ([0.0; 256], 0);
    while code < values.len() {
        values[code] = f16::from_bits(e4m3_to_f16(code as u8)).to_f32_const() * 256.0;
        code += 1;
    }
    values
};

/// The f16 of a 256th of the code's value.
#[inline(always)]
pub const fn e4m3_to_f16(code: u8) -> u16 {
    ((code as i8 as u16) << 7) & 0xbf80
}

/// The nearest code to `value`'s magnitude.
pub(super) fn to_e4m3(value: f32) -> u8 {
    ((f16::from_f32(value.abs() / 256.0).to_bits() + 64) >> 7).min(0x7e) as u8
}

/// The E4M3 codes of the scales of an `nvfp4` block. ggml ignores their signs, and takes one code of NaN as zero.
#[inline]
pub fn nvfp4_scales(block: &[u8]) -> [u8; 4] {
    from_fn(|group| if block[group] == 0x7f { 0 } else { block[group] & 0x7f })
}

fn nvfp4(block: &[u8], rescale: impl Fn(f32) -> f32) -> [f32; 64] {
    let scales = nvfp4_scales(block).map(|code| 0.5 * rescale(E4M3[usize::from(code)]));
    let codes: [u8; 64] = unpack::<4, 8, _>(&block[4..]);
    from_fn(|i| scales[i / 16] * f32::from(MXFP4_LEVELS[usize::from(codes[i])]))
}

fn single(block: &[u8], at: usize) -> f32 {
    f32::from_le_bytes(from_fn(|i| block[at + i]))
}
