//! Blocks of 256 numbers in which each run of 4 or 8 is an entry of a codebook, the *grid*: IQ1, IQ2 and IQ3.
//!
//! A number is `scale * (2 * factor + 1) * unit * level`, negated if its sign is set. Every product is exact in f32.
//! Each reader's comment lists the fields, with their bytes.

use std::array::from_fn;

use half::f16;

use super::bits::unpack;
use super::{Codec, Factors, Scale, codec, scale_at};

/// ggml's six grids, under `grids.LICENSE`, as `tests/make_format_fixtures.py` writes them. An entry is a u16 with the
/// digits of its run, the first in the lowest bits.
const ENTRIES: &[u8; 2 * 4608] = include_bytes!("grids.bin");

/// What a format's indices stand for.
pub struct Grid {
    /// The numbers in an entry: 4 or 8.
    pub run: usize,
    /// Each entry's digits, end to end.
    pub digits: &'static [u8],
    /// By digit. There are at most 8.
    pub levels: &'static [i8],
    pub unit: f32,
    pub read: fn(&[u8]) -> Parts,
}

/// One block, taken apart.
pub struct Parts {
    pub scale: f16,
    /// Four bits for each 16 numbers.
    pub factors: [u8; 16],
    /// An entry for each run. With runs of 8, the second half is not used.
    pub indices: [u16; 64],
    /// A bit for each number.
    pub signs: [u8; 32],
}

impl Grid {
    pub const fn entries(&self) -> usize {
        self.digits.len() / self.run
    }

    pub fn entry(&self, index: u16) -> &[u8] {
        &self.digits[usize::from(index) * self.run..][..self.run]
    }

    /// What multiplies the levels of each 16 numbers.
    pub fn scales(&self, parts: &Parts) -> [f32; 16] {
        let scale = parts.scale.to_f32() * self.unit;
        parts.factors.map(|factor| scale * f32::from(2 * factor + 1))
    }

    #[inline(always)]
    fn decode(&self, block: &[u8]) -> [f32; 256] {
        let parts = (self.read)(block);
        let (scales, mut out) = (self.scales(&parts), [0.0; 256]);
        for (run, (out, &index)) in out.chunks_exact_mut(self.run).zip(&parts.indices).enumerate() {
            let first = run * self.run;
            let signs = u32::from(parts.signs[first / 8] >> (first % 8));
            for (i, (out, &digit)) in out.iter_mut().zip(self.entry(index)).enumerate() {
                let value = scales[first / 16] * f32::from(self.levels[usize::from(digit)]);
                *out = f32::from_bits(value.to_bits() ^ (signs >> i << 31));
            }
        }
        out
    }
}

/// The digits of the entries from `first` on.
const fn digits<const N: usize>(first: usize, run: usize) -> [u8; N] {
    let (mut digits, mut at, bits) = ([0; N], 0, 16 / run);
    while at < N {
        let entry = 2 * (first + at / run);
        let entry = u16::from_le_bytes([ENTRIES[entry], ENTRIES[entry + 1]]);
        digits[at] = (entry >> (at % run * bits)) as u8 & ((1 << bits) - 1);
        at += 1;
    }
    digits
}

/// IQ1's numbers are -1, 0 or 1, plus or less an eighth. Here that choice is an index's twelfth bit, so its grid comes
/// twice, the second time with the next three levels.
static IQ1_DIGITS: [u8; 4096 * 8] = {
    let (once, mut twice, mut at) = (digits::<{ 2048 * 8 }>(2560, 8), [0; _], 0);
    while at < once.len() {
        twice[at] = once[at];
        twice[once.len() + at] = once[at] + 3;
        at += 1;
    }
    twice
};

const fn iq1(read: fn(&[u8]) -> Parts) -> Grid {
    Grid { run: 8, digits: &IQ1_DIGITS, levels: &[-7, 1, 9, -9, -1, 7], unit: 0.125, read }
}

const fn iq2(digits: &'static [u8], read: fn(&[u8]) -> Parts) -> Grid {
    Grid { run: 8, digits, levels: &[8, 25, 43], unit: 0.125, read }
}

pub const IQ2_XXS_GRID: Grid = iq2(&digits::<{ 256 * 8 }>(0, 8), iq2_xxs);
pub const IQ2_XS_GRID: Grid = iq2(&digits::<{ 512 * 8 }>(256, 8), iq2_xs);
pub const IQ2_S_GRID: Grid = iq2(&digits::<{ 1024 * 8 }>(768, 8), iq2_s);
pub const IQ3_XXS_GRID: Grid = Grid {
    run: 4,
    digits: &digits::<{ 256 * 4 }>(1792, 4),
    levels: &[4, 12, 20, 28, 36, 44, 52, 62],
    unit: 0.25,
    read: iq3_xxs,
};
pub const IQ3_S_GRID: Grid = Grid {
    run: 4,
    digits: &digits::<{ 512 * 4 }>(2048, 4),
    levels: &[1, 3, 5, 7, 9, 11, 13, 15],
    unit: 1.0,
    read: iq3_s,
};
pub const IQ1_S_GRID: Grid = iq1(iq1_s);
pub const IQ1_M_GRID: Grid = iq1(iq1_m);

pub const IQ2_XXS: Codec = codec!("iq2_xxs", 256 in 66, scale_at(0), |block| IQ2_XXS_GRID.decode(block));
pub const IQ2_XS: Codec = codec!("iq2_xs", 256 in 74, scale_at(0), |block| IQ2_XS_GRID.decode(block));
pub const IQ2_S: Codec = codec!("iq2_s", 256 in 82, scale_at(0), |block| IQ2_S_GRID.decode(block));
pub const IQ3_XXS: Codec = codec!("iq3_xxs", 256 in 98, scale_at(0), |block| IQ3_XXS_GRID.decode(block));
pub const IQ3_S: Codec = codec!("iq3_s", 256 in 110, scale_at(0), |block| IQ3_S_GRID.decode(block));
pub const IQ1_S: Codec = codec!("iq1_s", 256 in 50, scale_at(0), |block| IQ1_S_GRID.decode(block));
pub const IQ1_M: Codec = codec!("iq1_m", 256 in 56, Some(Factors::of(Scale::Scattered(48))), |block| {
    IQ1_M_GRID.decode(block)
});

/// Scale (2), and for each 32 numbers: indices (4) and a [`signs_and_factors`] word (4).
fn iq2_xxs(block: &[u8]) -> Parts {
    let (signs, factors) = signs_and_factors(|group| &block[6 + 8 * group..]);
    let indices = runs_of_8(|run| block[2 + run / 4 * 8 + run % 4].into());
    Parts { scale: scale(block), factors, indices, signs }
}

/// Scale (2), for each run nine bits of index and seven of signs (64), factors (8).
fn iq2_xs(block: &[u8]) -> Parts {
    let code = |run: usize| short(block, 2 + 2 * run);
    let signs = from_fn(|run| with_parity((code(run) >> 9) as u8));
    let indices = runs_of_8(|run| code(run) & 511);
    Parts { scale: scale(block), factors: unpack::<4, 1, _>(&block[66..]), indices, signs }
}

/// Scale (2), indices (32), signs (32), the indices' top two bits (8), factors (8).
fn iq2_s(block: &[u8]) -> Parts {
    let high: [_; 32] = unpack::<2, 1, _>(&block[66..]);
    let indices = runs_of_8(|run| u16::from_le_bytes([block[2 + run], high[run]]));
    Parts { scale: scale(block), factors: unpack::<4, 1, _>(&block[74..]), indices, signs: from_fn(|i| block[34 + i]) }
}

/// Scale (2), indices (64), a [`signs_and_factors`] word for each 32 numbers (32).
fn iq3_xxs(block: &[u8]) -> Parts {
    let (signs, factors) = signs_and_factors(|group| &block[66 + 4 * group..]);
    Parts { scale: scale(block), factors, indices: from_fn(|run| block[2 + run].into()), signs }
}

/// Scale (2), indices (64), their ninth bits (8), signs (32), a factor for each 32 numbers (4).
fn iq3_s(block: &[u8]) -> Parts {
    let high: [_; 64] = unpack::<1, 1, _>(&block[66..]);
    let factors: [_; 8] = unpack::<4, 1, _>(&block[106..]);
    let indices = from_fn(|run| u16::from_le_bytes([block[2 + run], high[run]]));
    Parts { scale: scale(block), factors: from_fn(|i| factors[i / 2]), indices, signs: from_fn(|i| block[74 + i]) }
}

/// Scale (2), indices (32), and a u16 for each 32 numbers (16): three more bits of each index, a factor of three bits,
/// and the twelfth bit of all four.
fn iq1_s(block: &[u8]) -> Parts {
    let rest = |group: usize| short(block, 34 + 2 * group);
    let high = |run: usize| ((rest(run / 4) >> (3 * (run % 4))) & 7) | (rest(run / 4) >> 15 << 3);
    let indices = runs_of_8(|run| u16::from(block[2 + run]) | (high(run) << 8));
    Parts { scale: scale(block), factors: from_fn(|i| (rest(i / 2) >> 12) as u8 & 7), indices, signs: [0; _] }
}

/// Indices (32), their top four bits (16), and four u16 (8), each with four factors of three bits and a nibble of the
/// scale.
fn iq1_m(block: &[u8]) -> Parts {
    let rest = |quarter: usize| short(block, 48 + 2 * quarter);
    let high: [_; 32] = unpack::<4, 1, _>(&block[32..]);
    Parts {
        scale: f16::from_bits((0..4).map(|quarter| rest(quarter) >> 12 << (4 * quarter)).sum()),
        factors: from_fn(|i| (rest(i / 4) >> (3 * (i % 4))) as u8 & 7),
        indices: runs_of_8(|run| u16::from_le_bytes([block[run], high[run]])),
        signs: [0; _],
    }
}

fn short(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

fn scale(block: &[u8]) -> f16 {
    f16::from_bits(short(block, 0))
}

fn runs_of_8(index: impl Fn(usize) -> u16) -> [u16; 64] {
    from_fn(|run| if run < 32 { index(run) } else { 0 })
}

/// From a u32 for each 32 numbers: seven signs of each 8, and then their factor.
fn signs_and_factors<'a>(field: impl Fn(usize) -> &'a [u8]) -> ([u8; 32], [u8; 16]) {
    let words: [_; 8] = from_fn(|group| u32::from_le_bytes(from_fn(|i| field(group)[i])));
    let signs = from_fn(|run| with_parity((words[run / 4] >> (7 * (run % 4))) as u8 & 127));
    (signs, from_fn(|i| (words[i / 2] >> 28) as u8))
}

/// The eighth sign makes the count of them even.
fn with_parity(seven: u8) -> u8 {
    seven | ((seven.count_ones() as u8) << 7)
}
