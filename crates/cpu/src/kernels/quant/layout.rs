//! Repacked blocks: the same block of 16 rows, one row to a lane. Most take exactly the bytes that the 16 took before.
//!
//! | Field | Form |
//! |---|---|
//! | scale, then any offset | 16 f16 values each, 16 f32 values, or 16 bytes of exponent |
//! | any factors | `[factor][row]` bytes, with the last quarter (six bits) or half (four) in the top bits of the rest |
//! | any indices | See [`super::grid`] |
//! | codes, for each 32 numbers | a line for each bit of a code |
//!
//! A *quad* is four neighbouring codes of each row, which fill a vector. Codes are cut into *planes* of 8, 4, 2 or 1
//! bits. A plane of `w` bits takes `w` lines, and has quad `q` in line `q % w`, from bit `q / w * w` of each byte.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use soliton_graph::{IQ4_LEVELS, MXFP4_LEVELS};

use super::activations::GROUP;
use super::formats::{Codes, Quant};
use super::grid::{self, Digits};
use crate::kernels::formats::load_e4m3;
use crate::simd::{Floats, Int8, LANES, LINE, Line, Simd, unrolled};

/// With this added, the levels of `mxfp4` are five bits with no sign, which have a faster product than signed bytes.
const FP4_ZERO: i8 = 12;

const FP4_CODES: [i8; 16] = {
    let mut codes = MXFP4_LEVELS;
    let mut index = 0;
    while index < codes.len() {
        codes[index] += FP4_ZERO;
        index += 1;
    }
    codes
};

/// The most factors in a block.
const MAX_FACTORS: usize = 32;

/// 32 numbers of 16 rows, each of which is `scale * code + offset`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Unpacked {
    /// The quads of each half.
    pub codes: [[Line; 4]; 2],
    /// The scale and the offset of each half, or of both in the first.
    pub affine: [[Line; 2]; 2],
}

/// What a block's groups share, ready for use.
#[derive(Clone, Copy)]
pub struct Header<D: Int8> {
    scale: Floats<D>,
    offset: Floats<D>,
    factors: [[i8; LANES]; MAX_FACTORS],
    /// Only the formats that need it pay for filling it.
    digits: Option<Digits>,
}

impl<D: Int8> Header<D> {
    #[inline(always)]
    pub fn new(d: D) -> Self {
        let zero = d.simd().splat(0.0);
        Self { scale: zero, offset: zero, factors: [[0; LANES]; MAX_FACTORS], digits: None }
    }
}

pub struct Layout<Q>(PhantomData<Q>);

impl<Q: Quant> Layout<Q> {
    pub const BYTES: usize = Self::CODES_AT + Self::GROUPS * Q::BITS * LINE;
    /// Runs of 32 numbers in a block.
    pub const GROUPS: usize = Q::LEN / GROUP;
    /// Scales for each such run.
    pub const SCALES: usize = if let Some(factors) = Q::FACTORS { GROUP / factors.group } else { 1 };
    /// The bits of an unpacked code.
    pub const BITS: usize = match Q::CODES {
        Codes::Levels => 8,
        Codes::Fp4 | Codes::Nvfp4 => 5,
        Codes::Digits(grid) => (2 * grid::zero(grid)).ilog2() as usize + 1,
        Codes::Less(_) | Codes::WithOffset | Codes::Signed => Q::BITS,
    };

    const SCALE_BYTES: usize = match Q::CODES {
        Codes::Fp4 => 1,
        Codes::Nvfp4 => 4,
        _ => 2,
    };
    const HALVES: usize = if matches!(Q::CODES, Codes::WithOffset) { 2 } else { 1 };
    const FACTORS: usize = Self::HALVES * Self::GROUPS * Self::SCALES;
    const FACTORS_AT: usize = Self::HALVES * Self::SCALE_BYTES * LANES;
    const INDICES_AT: usize =
        Self::FACTORS_AT + if let Some(kind) = Q::FACTORS { Self::FACTORS * LANES * kind.bits / 8 } else { 0 };
    const CODES_AT: usize = Self::INDICES_AT + if let Some(indexed) = Q::INDEXED { indexed.bytes() } else { 0 };
    /// Each plane's lowest bit of a code, which is also its first line, and its width, which may be 0.
    const PLANES: [(usize, usize); 2] = {
        let low = if Q::BITS == 0 { 0 } else { 1 << Q::BITS.ilog2() };
        [(0, low), (low, Q::BITS - low)]
    };
    /// What a stored code becomes, unless it stays as it is.
    const TABLE: Option<[i8; 16]> = match Q::CODES {
        Codes::Levels => Some(IQ4_LEVELS),
        Codes::Fp4 | Codes::Nvfp4 => Some(FP4_CODES),
        Codes::Digits(grid) => Some(grid::codes(grid)),
        Codes::Less(_) | Codes::WithOffset | Codes::Signed => None,
    };

    /// Repacks one block of each row.
    pub fn write(blocks: [&[u8]; LANES], out: &mut [u8]) {
        let (header, lines) = out[..Self::BYTES].split_at_mut(Self::CODES_AT);
        let (header, indices) = header.split_at_mut(Self::INDICES_AT);
        indices.fill(0);
        let (scales, packed) = header.split_at_mut(Self::FACTORS_AT);
        let mut factors = [[0; LANES]; MAX_FACTORS];
        for (lane, block) in blocks.into_iter().enumerate() {
            Q::read(block, |fields| {
                let size = Self::SCALE_BYTES;
                for (out, scale) in scales.chunks_exact_mut(size * LANES).zip(fields.scales.chunks(size)) {
                    out[size * lane..][..size].copy_from_slice(scale);
                }
                factors.iter_mut().zip(fields.factors).for_each(|(out, &factor)| out[lane] = factor);
                if let Some(indexed) = Q::INDEXED {
                    indexed.write(fields.indices, lane, indices);
                }
                for (group, codes) in fields.codes.as_chunks::<GROUP>().0.iter().enumerate() {
                    let lines = &mut lines[group * Q::BITS * LINE..][..Q::BITS * LINE];
                    let words = Self::planes(bytemuck::cast(*codes));
                    for (line, word) in lines.chunks_exact_mut(LINE).zip(words) {
                        line[4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
                    }
                }
            });
        }
        if let Some(kind) = Q::FACTORS {
            let (low, high) = factors[..Self::FACTORS].as_flattened().split_at(packed.len());
            packed.copy_from_slice(low);
            if kind.bits < 8 {
                for (piece, packed) in packed.chunks_exact_mut(high.len()).enumerate() {
                    for (byte, high) in packed.iter_mut().zip(high) {
                        *byte |= high >> (piece * (8 - kind.bits)) << kind.bits;
                    }
                }
            }
        }
    }

    /// One row's part of each line.
    #[inline(always)]
    fn planes(quads: [u32; 8]) -> [u32; 8] {
        let mut words = [0; 8];
        for (first, width) in Self::PLANES {
            for (index, quad) in quads.into_iter().enumerate().filter(|_| width > 0) {
                let mask = ((1 << width) - 1) * 0x0101_0101;
                words[first + index % width] |= ((quad >> first) & mask) << (index / width * width);
            }
        }
        words
    }

    #[inline(always)]
    pub fn read_header<D: Int8>(d: D, block: &[u8], header: &mut Header<D>) {
        if const { matches!(Q::CODES, Codes::Fp4) } {
            header.scale = half_powers(d, &block.as_chunks().0[0]);
            return;
        }
        let (s, halves) = (d.simd(), block.as_chunks().0);
        if const { matches!(Q::CODES, Codes::Nvfp4) } {
            header.scale = s.load(&bytemuck::pod_read_unaligned(&block[..LINE]));
        } else {
            header.scale = s.load_f16(&halves[0]);
        }
        if let Codes::Digits(grid) = Q::CODES {
            header.scale = s.mul(header.scale, s.splat(grid.unit));
        }
        if const { Q::INDEXED.is_some() } {
            grid::look_up::<Q>(
                &block[Self::INDICES_AT..Self::CODES_AT],
                header.digits.get_or_insert_with(Zeroable::zeroed),
            );
        }
        if Self::HALVES == 2 {
            header.offset = s.load_f16(&halves[1]);
        }
        let Some(kind) = Q::FACTORS else { return };
        if Self::HALVES == 2 {
            header.offset = s.sub(s.splat(0.0), header.offset);
        }
        let packed = &block[Self::FACTORS_AT..Self::INDICES_AT];
        let (low, high) = header.factors[..Self::FACTORS].as_flattened_mut().split_at_mut(packed.len());
        for (factor, byte) in low.iter_mut().zip(packed) {
            *factor = (byte & (u8::MAX >> (8 - kind.bits))).wrapping_sub(kind.zero) as i8;
        }
        let (run, spare) = (high.len(), 8 - kind.bits);
        for (index, factor) in high.iter_mut().enumerate() {
            let mut bits = 0;
            for piece in 0..kind.bits / spare {
                bits |= packed[piece * run + index] >> kind.bits << (piece * spare);
            }
            *factor = bits.wrapping_sub(kind.zero) as i8;
        }
    }

    /// Leaves alone what the format does not use of `out`.
    #[inline(always)]
    pub fn read_group<D: Int8>(d: D, block: &[u8], header: &Header<D>, group: usize, out: &mut Unpacked) {
        let s = d.simd();
        let lines = block[Self::CODES_AT + group * Q::BITS * LINE..][..Q::BITS * LINE].as_chunks().0;
        let flipped = D::UNSIGNED && Self::BITS == 8;
        unrolled!(for quad in 8 => {
            let mut codes = if const { Q::INDEXED.is_some() } {
                let digits = d.load_line(&header.digits.as_ref().expect("the header has been read")[4 * group + quad / 2]);
                d.field(digits, -4 * (quad % 2) as i32, 7)
            } else {
                Self::plane(d, lines, quad, Self::PLANES[0])
            };
            if const { Q::INDEXED.is_some() && Q::BITS == 1 } {
                codes = d.xor(codes, d.field(d.load_bytes(&lines[0]), 3 - quad as i32, 8));
            }
            if const { Self::PLANES[1].1 > 0 } {
                codes = d.xor(codes, Self::plane(d, lines, quad, Self::PLANES[1]));
            }
            if let Some(table) = &Self::TABLE {
                codes = d.look_up(codes, table);
            }
            if flipped {
                codes = d.xor(codes, d.load_bytes(&[0x80; LINE]));
            }
            out.codes[quad / 4][quad % 4] = d.to_line(codes);
        });
        for half in 0..Self::SCALES {
            let (index, mut scale) = (group * Self::SCALES + half, header.scale);
            if Q::FACTORS.is_some() {
                scale = s.mul(scale, Self::factor(d, &header.factors[index]));
            }
            let offset = match Q::CODES {
                Codes::WithOffset if Q::FACTORS.is_none() => header.offset,
                Codes::WithOffset => s.mul(header.offset, d.load_i8(&header.factors[Self::FACTORS / 2 + index])),
                Codes::Less(zero) => s.mul(scale, s.splat(-f32::from(zero))),
                Codes::Fp4 | Codes::Nvfp4 => s.mul(scale, s.splat(-f32::from(FP4_ZERO))),
                Codes::Digits(grid) => s.mul(scale, s.splat(-f32::from(grid::zero(grid)))),
                Codes::Signed | Codes::Levels if flipped => s.mul(scale, s.splat(-128.0)),
                Codes::Signed | Codes::Levels => s.splat(0.0),
            };
            out.affine[half] = [Line(s.to_array(scale)), Line(s.to_array(offset))];
        }
    }

    /// What each row's factor of a scale stands for.
    #[inline(always)]
    fn factor<D: Int8>(d: D, stored: &[i8; LANES]) -> Floats<D> {
        let s = d.simd();
        match Q::CODES {
            // The levels are doubled.
            Codes::Nvfp4 => s.mul(load_e4m3(s, bytemuck::cast_ref(stored)), s.splat(128.0)),
            Codes::Digits(_) => s.mul_add(d.load_i8(stored), s.splat(2.0), s.splat(1.0)),
            _ => d.load_i8(stored),
        }
    }

    /// A plane's bits of a quad, in their places.
    #[inline(always)]
    fn plane<D: Int8>(d: D, lines: &[[u8; LINE]], quad: usize, (first, width): (usize, usize)) -> D::Bytes {
        let (shift, mask) = (first as i32 - (quad / width * width) as i32, u8::MAX >> (8 - width) << first);
        d.field(d.load_bytes(&lines[first + quad % width]), shift, mask)
    }
}

/// Half of 2^(exponent - 127) in each lane. The least of them, which is subnormal, becomes zero.
#[inline(always)]
fn half_powers<D: Int8>(d: D, exponents: &[u8; LANES]) -> Floats<D> {
    /// Adding this leaves a signed byte, plus 128, in the lowest bits.
    const LOWEST_BITS: f32 = 12_582_912.0 + 128.0;
    let s = d.simd();
    let signed = (u128::from_ne_bytes(*exponents) ^ u128::from_ne_bytes([0x80; LANES])).to_ne_bytes();
    let powers = s.shift_to_exponent(s.add(d.load_i8(&bytemuck::cast(signed)), s.splat(LOWEST_BITS)));
    s.mul(powers, s.splat(0.5))
}
