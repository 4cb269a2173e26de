//! How a weight's numbers are stored.
//!
//! A row is a run of blocks. The quantised blocks are ggml's, byte for byte, but for two in [`minifloat`]. Each has
//! one [`Codec`].

mod bits;
mod encode;
mod fit;
mod flat;
mod float;
mod grid;
mod minifloat;
mod nested;

pub(crate) use bits::set_half;
pub use flat::{IQ4_LEVELS, MXFP4_LEVELS};

/// Readers of a block's fields, for back ends that repack them.
pub mod fields {
    pub use super::bits::{join, unpack};
    pub use super::flat::five_bits;
    pub use super::grid::{Grid, Parts};
    pub use super::minifloat::{e4m3_to_f16, nvfp4_scales};
    pub use super::nested::six_bit_groups;
}

/// The encoding of a tensor's rows, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
    Iq3S,
    Iq3Xxs,
    Iq2S,
    Iq2Xs,
    Iq2Xxs,
    Iq1S,
    Iq1M,
    Nvfp4,
    ScaledNvfp4,
    Fp8,
}

/// All that is known of one format.
struct Codec {
    name: &'static str,
    block_len: usize,
    block_bytes: usize,
    factors: Option<Factors>,
    /// Takes whole blocks.
    decode: fn(&[u8], &mut [f32]),
    encode: Option<Encode>,
}

type Encode = fn(&[f32], &mut [u8]);

/// Where a quantised block keeps its scale and any f16 offset, in bytes. Its values are linear in them, and any bits
/// are valid in the rest of the block.
#[derive(Clone, Copy)]
pub(crate) struct Factors {
    pub scale: Scale,
    pub offset: Option<usize>,
    /// An f32 that all the blocks of a row have alike.
    pub row: Option<usize>,
}

impl Factors {
    const fn of(scale: Scale) -> Self {
        Self { scale, offset: None, row: None }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Scale {
    Half(usize),
    /// A power of two in one byte, as an f32's exponent is: E8M0.
    Exponent(usize),
    /// An f16 in the top nibbles of four u16.
    Scattered(usize),
    /// An f32.
    Single(usize),
    /// Four E4M3 codes, which start the block.
    Bytes,
}

impl Scale {
    /// Writes the nearest scale to `value`. A single byte has no sign, and those of a block are spread about `value`.
    pub fn set(self, block: &mut [u8], value: f32) {
        match self {
            Self::Half(at) => _ = set_half(block, at, value),
            Self::Exponent(at) => block[at] = (value.abs().log2().round() + 127.0) as u8,
            Self::Scattered(at) => {
                let bits = half::f16::from_f32(value).to_bits();
                for (nibble, byte) in block[at + 1..].iter_mut().step_by(2).enumerate() {
                    *byte = (*byte & 15) | ((bits >> (4 * nibble) << 4) as u8);
                }
            }
            Self::Single(at) => block[at..at + 4].copy_from_slice(&value.to_le_bytes()),
            Self::Bytes => {
                for byte in &mut block[..4] {
                    *byte = minifloat::to_e4m3(value * (0.75 + f32::from(*byte) / 512.0));
                }
            }
        }
    }
}

impl Format {
    pub const ALL: [Self; 26] = [
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
        Self::Iq3S,
        Self::Iq3Xxs,
        Self::Iq2S,
        Self::Iq2Xs,
        Self::Iq2Xxs,
        Self::Iq1S,
        Self::Iq1M,
        Self::Nvfp4,
        Self::ScaledNvfp4,
        Self::Fp8,
    ];

    const fn codec(self) -> &'static Codec {
        match self {
            Self::F32 => &float::F32,
            Self::F16 => &float::F16,
            Self::Bf16 => &float::BF16,
            Self::Q8_0 => &flat::Q8_0,
            Self::Q4_0 => &flat::Q4_0,
            Self::Q4_1 => &flat::Q4_1,
            Self::Q5_0 => &flat::Q5_0,
            Self::Q5_1 => &flat::Q5_1,
            Self::Q2K => &nested::Q2_K,
            Self::Q3K => &nested::Q3_K,
            Self::Q4K => &nested::Q4_K,
            Self::Q5K => &nested::Q5_K,
            Self::Q6K => &nested::Q6_K,
            Self::Iq4Nl => &flat::IQ4_NL,
            Self::Iq4Xs => &nested::IQ4_XS,
            Self::Mxfp4 => &flat::MXFP4,
            Self::Iq3S => &grid::IQ3_S,
            Self::Iq3Xxs => &grid::IQ3_XXS,
            Self::Iq2S => &grid::IQ2_S,
            Self::Iq2Xs => &grid::IQ2_XS,
            Self::Iq2Xxs => &grid::IQ2_XXS,
            Self::Iq1S => &grid::IQ1_S,
            Self::Iq1M => &grid::IQ1_M,
            Self::Nvfp4 => &minifloat::NVFP4,
            Self::ScaledNvfp4 => &minifloat::SCALED_NVFP4,
            Self::Fp8 => &minifloat::FP8,
        }
    }

    /// The codebook of an IQ1, IQ2 or IQ3 format.
    pub const fn grid(self) -> Option<&'static grid::Grid> {
        match self {
            Self::Iq3S => Some(&grid::IQ3_S_GRID),
            Self::Iq3Xxs => Some(&grid::IQ3_XXS_GRID),
            Self::Iq2S => Some(&grid::IQ2_S_GRID),
            Self::Iq2Xs => Some(&grid::IQ2_XS_GRID),
            Self::Iq2Xxs => Some(&grid::IQ2_XXS_GRID),
            Self::Iq1S => Some(&grid::IQ1_S_GRID),
            Self::Iq1M => Some(&grid::IQ1_M_GRID),
            _ => None,
        }
    }

    /// ggml's name, if it has one, in lower case.
    pub const fn name(self) -> &'static str {
        self.codec().name
    }

    /// The numbers in a block: 1, 32, 64 or 256.
    pub const fn block_len(self) -> usize {
        self.codec().block_len
    }

    pub const fn block_bytes(self) -> usize {
        self.codec().block_bytes
    }

    pub const fn is_quantised(self) -> bool {
        self.block_len() > 1
    }

    /// Whether each number is a group's scale times a whole number that fits a byte, plus any offset.
    pub const fn has_integer_levels(self) -> bool {
        self.is_quantised() && !matches!(self, Self::Fp8)
    }

    /// Whether a row of `columns` numbers is whole blocks.
    pub const fn fits(self, columns: usize) -> bool {
        columns.is_multiple_of(self.block_len())
    }

    /// The bytes of a row of `columns` numbers, which must [fit](Self::fits).
    pub const fn row_bytes(self, columns: usize) -> usize {
        debug_assert!(self.fits(columns));
        columns / self.block_len() * self.block_bytes()
    }

    /// Decodes `out.len()` numbers. `bytes` may have any alignment.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(self.fits(out.len()) && bytes.len() == self.row_bytes(out.len()));
        (self.codec().decode)(bytes, out);
    }

    pub const fn can_encode(self) -> bool {
        self.codec().encode.is_some()
    }

    /// Encodes `values` as closely as it can. Panics for a format that Soliton only reads.
    pub fn encode(self, values: &[f32], out: &mut [u8]) {
        assert!(self.fits(values.len()) && out.len() == self.row_bytes(values.len()));
        self.codec().encode.expect("no recipe chooses a format that has no encoder")(values, out);
    }

    pub(crate) fn factors(self) -> Option<Factors> {
        self.codec().factors
    }
}

/// Makes a [`Codec`] from the functions for one block, whose array types must agree with the sizes.
macro_rules! codec {
    ($name:literal, $len:literal in $bytes:literal, $factors:expr, $decode:expr $(, $encode:expr)?) => {
        $crate::format::Codec {
            name: $name,
            block_len: $len,
            block_bytes: $bytes,
            factors: $factors,
            decode: |bytes, out| $crate::format::each::<_, _, $bytes, $len>(bytes, out, $decode),
            encode: codec!(@encode $len $bytes $($encode)?),
        }
    };
    (@encode $len:literal $bytes:literal) => { None };
    (@encode $len:literal $bytes:literal $encode:expr) => {
        Some(|values, out| $crate::format::each::<_, _, $len, $bytes>(values, out, $encode))
    };
}
use codec;

fn each<A, B, const M: usize, const N: usize>(from: &[A], to: &mut [B], convert: impl Fn(&[A; M]) -> [B; N]) {
    for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *to = convert(from);
    }
}

const fn scale_at(scale: usize) -> Option<Factors> {
    Some(Factors::of(Scale::Half(scale)))
}

const fn scale_and_offset_at(scale: usize) -> Option<Factors> {
    Some(Factors { offset: Some(scale + 2), ..Factors::of(Scale::Half(scale)) })
}
