//! What each quantised format is made of. The kernels know nothing else about one.
//!
//! The fields' places in a block are described in `soliton_graph`'s decoders.

use std::array::from_fn;

use soliton_graph::Format;
use soliton_graph::fields::{Grid, five_bits, join, nvfp4_scales, six_bit_groups, unpack};

use super::grid::{self, Indexed};

/// What a code stands for, before it is scaled.
#[derive(Clone, Copy)]
pub enum Codes {
    /// Itself, less this.
    Less(u8),
    /// Itself, to which the group's offset is added after scaling.
    WithOffset,
    /// An i8.
    Signed,
    /// One of `IQ4_LEVELS`.
    Levels,
    /// One of `MXFP4_LEVELS`, halved. The block's scale is then one byte of exponent.
    Fp4,
    /// The same. The block's scale is then an f32, and its factors are E4M3 codes.
    Nvfp4,
    /// A digit of the grid, with a sign above it. Factor `f` stands for `2f + 1`.
    Digits(&'static Grid),
}

/// The small integers that multiply a block's scale, and its offset, in each of its groups. They are subtracted
/// where they multiply the offset.
#[derive(Clone, Copy)]
pub struct Factors {
    /// The numbers in a group: 16 or 32.
    pub group: usize,
    /// 4, 6 or 8. Eight-bit factors are signed.
    pub bits: usize,
    /// What is taken from each.
    pub zero: u8,
}

/// One block, taken apart.
pub struct Fields<'a> {
    /// The scale, then any offset, and whatever follows them.
    pub scales: &'a [u8],
    /// Those of the scale, then those of any offset.
    pub factors: &'a [u8],
    pub codes: &'a [u8],
    /// If the format is [`Quant::INDEXED`].
    pub indices: &'a [u16],
}

pub trait Quant {
    /// The numbers in a block.
    const LEN: usize;
    /// The bits of a code that are stored for each number.
    const BITS: usize;
    const CODES: Codes;
    const FACTORS: Option<Factors>;
    /// With this, digits are stored as entries of the grid, and only their signs for each number.
    const INDEXED: Option<Indexed> = None;

    fn read(block: &[u8], take: impl FnOnce(Fields<'_>));
}

/// Code that is written once for every format.
pub trait QuantRoutine {
    fn run<Q: Quant>(self);
}

macro_rules! formats {
    ($($name:ident: $bits:literal, $codes:expr, $factors:expr, |$block:ident| $fields:expr;)*) => {
        $(
            struct $name;

            impl Quant for $name {
                const LEN: usize = Format::$name.block_len();
                const BITS: usize = $bits;
                const CODES: Codes = $codes;
                const FACTORS: Option<Factors> = $factors;

                #[inline(always)]
                fn read($block: &[u8], take: impl FnOnce(Fields<'_>)) {
                    let (scales, factors, codes): (usize, _, [u8; Format::$name.block_len()]) = $fields;
                    take(Fields { scales: &$block[scales..], factors: &factors, codes: &codes, indices: &[] });
                }
            }
        )*

        /// Panics unless `format` has integer levels.
        pub fn run(format: Format, routine: impl QuantRoutine) {
            match format {
                $(Format::$name => routine.run::<$name>(),)*
                Format::Nvfp4 | Format::ScaledNvfp4 => routine.run::<Nvfp4>(),
                Format::Iq3S => routine.run::<grid::Iq3S>(),
                Format::Iq3Xxs => routine.run::<grid::Iq3Xxs>(),
                Format::Iq2S => routine.run::<grid::Iq2S>(),
                Format::Iq2Xs => routine.run::<grid::Iq2Xs>(),
                Format::Iq2Xxs => routine.run::<grid::Iq2Xxs>(),
                Format::Iq1S => routine.run::<grid::Iq1S>(),
                Format::Iq1M => routine.run::<grid::Iq1M>(),
                Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 => unreachable!("floats are never repacked"),
            }
        }
    };
}

// Bits of a code, its meaning, the factors, and from a block: where its scales are, its factors and its codes.
formats! {
    Q8_0: 8, Codes::Signed, None, |b| (0, [], bytes(&b[2..]));
    Q4_0: 4, Codes::Less(8), None, |b| (0, [], unpack::<4, 16, _>(&b[2..]));
    Q4_1: 4, Codes::WithOffset, None, |b| (0, [], unpack::<4, 16, _>(&b[4..]));
    Q5_0: 5, Codes::Less(16), None, |b| (0, [], five_bits(&b[2..]));
    Q5_1: 5, Codes::WithOffset, None, |b| (0, [], five_bits(&b[4..]));
    Iq4Nl: 4, Codes::Levels, None, |b| (0, [], unpack::<4, 16, _>(&b[2..]));
    Mxfp4: 4, Codes::Fp4, None, |b| (0, [], unpack::<4, 16, _>(&b[1..]));
    Q2K: 2, Codes::WithOffset, factors(16, 4, 0), |b| (80, unpack::<4, 16, 32>(b), unpack::<2, 32, _>(&b[16..]));
    Q3K: 3, Codes::Less(4), factors(16, 6, 32), |b| {
        let factors = join::<16>(unpack::<4, 8, _>(&b[96..]), 4, unpack::<2, 4, _>(&b[104..]));
        (108, factors, join(unpack::<2, 32, _>(&b[32..]), 2, unpack::<1, 32, _>(b)))
    };
    Q4K: 4, Codes::WithOffset, factors(32, 6, 0), |b| (0, six_bit_factors(&b[4..]), unpack::<4, 32, _>(&b[16..]));
    Q5K: 5, Codes::WithOffset, factors(32, 6, 0), |b| {
        (0, six_bit_factors(&b[4..]), join(unpack::<4, 32, _>(&b[48..]), 4, unpack::<1, 32, _>(&b[16..])))
    };
    Q6K: 6, Codes::Less(32), factors(16, 8, 0), |b| {
        (208, bytes::<16>(&b[192..]), join(unpack::<4, 64, _>(b), 4, unpack::<2, 32, _>(&b[128..])))
    };
    Iq4Xs: 4, Codes::Levels, factors(32, 6, 32), |b| {
        (0, join::<8>(unpack::<4, 1, _>(&b[4..]), 4, unpack::<2, 1, _>(&b[2..])), unpack::<4, 16, _>(&b[8..]))
    };
}

/// Both kinds of block.
struct Nvfp4;

impl Quant for Nvfp4 {
    const LEN: usize = Format::Nvfp4.block_len();
    const BITS: usize = 4;
    const CODES: Codes = Codes::Nvfp4;
    const FACTORS: Option<Factors> = factors(16, 8, 0);

    #[inline(always)]
    fn read(block: &[u8], take: impl FnOnce(Fields<'_>)) {
        let global = block[Format::Nvfp4.block_bytes()..].try_into().map_or(1.0, f32::from_le_bytes);
        let scale = if global.is_sign_negative() { -global.recip() } else { global };
        let codes: [u8; Self::LEN] = unpack::<4, 8, _>(&block[4..]);
        take(Fields { scales: &scale.to_le_bytes(), factors: &nvfp4_scales(block), codes: &codes, indices: &[] });
    }
}

pub const fn factors(group: usize, bits: usize, zero: u8) -> Option<Factors> {
    Some(Factors { group, bits, zero })
}

fn bytes<const N: usize>(field: &[u8]) -> [u8; N] {
    from_fn(|i| field[i])
}

fn six_bit_factors(bytes: &[u8]) -> [u8; 16] {
    let groups = six_bit_groups(bytes);
    from_fn(|i| if i < 8 { groups[i].0 } else { groups[i - 8].1 })
}
