//! Blocks of 32 numbers with one scale. Each comment lists the fields, with their bytes.

use std::array::from_fn;

use super::bits::{centred, half, join, unpack};
use super::{Codec, Factors, Scale, codec, encode, scale_and_offset_at, scale_at};

/// What the four-bit codes of `iq4_nl` and `iq4_xs` stand for.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice what the four-bit floats (E2M1) of `mxfp4` stand for.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Scale (2), signed codes (32).
pub const Q8_0: Codec = codec!("q8_0", 32 in 34, scale_at(0), |block| {
    let scale = half(block, 0);
    from_fn(|i| scale * f32::from(block[2 + i] as i8))
}, encode::q8_0);

/// Scale (2), nibbles (16).
pub const Q4_0: Codec = codec!("q4_0", 32 in 18, scale_at(0), |block| {
    let scale = half(block, 0);
    nibbles(&block[2..]).map(|code| scale * centred(code, 8))
}, encode::q4_0);

/// Scale (2), offset (2), nibbles (16).
pub const Q4_1: Codec =
    codec!("q4_1", 32 in 20, scale_and_offset_at(0), |block| with_offset(block, nibbles(&block[4..])));

/// Scale (2), fifth bits (4), nibbles (16).
pub const Q5_0: Codec = codec!("q5_0", 32 in 22, scale_at(0), |block| {
    let scale = half(block, 0);
    five_bits(&block[2..]).map(|code| scale * centred(code, 16))
}, encode::q5_0);

/// Scale (2), offset (2), fifth bits (4), nibbles (16).
pub const Q5_1: Codec =
    codec!("q5_1", 32 in 24, scale_and_offset_at(0), |block| with_offset(block, five_bits(&block[4..])));

/// Scale (2), nibbles (16).
pub const IQ4_NL: Codec = codec!("iq4_nl", 32 in 18, scale_at(0), |block| {
    let scale = half(block, 0);
    nibbles(&block[2..]).map(|code| scale * f32::from(IQ4_LEVELS[usize::from(code)]))
});

/// Exponent (1), nibbles (16).
pub const MXFP4: Codec = codec!("mxfp4", 32 in 17, Some(Factors::of(Scale::Exponent(0))), |block| {
    // Half of 2^(exponent - 127), which is subnormal for the two lowest exponents.
    let exponent = u32::from(block[0]);
    let scale = f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 });
    nibbles(&block[1..]).map(|code| scale * f32::from(MXFP4_LEVELS[usize::from(code)]))
});

#[inline]
fn nibbles(bytes: &[u8]) -> [u8; 32] {
    unpack::<4, 16, _>(bytes)
}

/// Reads 32 fifth bits, then their nibbles.
#[inline]
pub fn five_bits(bytes: &[u8]) -> [u8; 32] {
    join(nibbles(&bytes[4..]), 4, unpack::<1, 1, _>(bytes))
}

fn with_offset(block: &[u8], codes: [u8; 32]) -> [f32; 32] {
    let (scale, offset) = (half(block, 0), half(block, 2));
    codes.map(|code| scale * f32::from(code) + offset)
}
