//! The formats whose runs of numbers are entries of a grid.
//!
//! IQ3_S gets a nibble for each number. The others are chosen to save memory, so they keep their indices: the low bytes
//! as `[run][row]`, and then their high bits in as many planes of that order as fit a byte. Scalar code looks a block's
//! entries up.

use std::array::from_fn;

use soliton_graph::Format;
use soliton_graph::fields::{Grid, unpack};

use super::formats::{Codes, Factors, Fields, Quant, factors};
use crate::simd::{LANES, Line};

const LEN: usize = 256;

/// For each 8 numbers of a block, a line with a word for each row. Its low nibbles are four digits, and its high ones
/// the next four.
pub type Digits = [Line; LEN / 8];

#[derive(Clone, Copy)]
pub struct Indexed {
    /// The runs in a block.
    runs: usize,
    /// Each entry as a word of [`Digits`]. Their count is a power of two.
    words: &'static [u32],
}

impl Indexed {
    const fn high_bits(self) -> usize {
        self.words.len().ilog2() as usize - 8
    }

    pub const fn bytes(self) -> usize {
        self.runs * LANES * (8 + self.high_bits()) / 8
    }

    /// Adds one row's indices to `out`, which started as zeros.
    pub fn write(self, indices: &[u16], lane: usize, out: &mut [u8]) {
        let (low, high) = out.split_at_mut(self.runs * LANES);
        for (at, &index) in (lane..low.len()).step_by(LANES).zip(indices) {
            low[at] = index as u8;
            if let Some(plane) = at.checked_div(high.len()) {
                high[at % high.len()] |= ((index >> 8) as u8) << (plane * self.high_bits());
            }
        }
    }
}

/// One copy serves every instruction set.
#[inline(never)]
pub fn look_up<Q: Quant>(stored: &[u8], out: &mut Digits) {
    let Some(indexed @ Indexed { runs, words }) = Q::INDEXED else { return };
    let (low, high) = stored[..indexed.bytes()].split_at(runs * LANES);
    let out: &mut [u32] = bytemuck::cast_slice_mut(out);
    let word = |index: usize| words[index % words.len()];
    if runs == LEN / 4 {
        let pairs = low.as_chunks::<LANES>().0.as_chunks::<2>().0;
        for (out, [first, second]) in out.as_chunks_mut::<LANES>().0.iter_mut().zip(pairs) {
            *out = from_fn(|lane| word(first[lane].into()) | (word(second[lane].into()) << 4));
        }
    } else if high.is_empty() {
        out.iter_mut().zip(low).for_each(|(out, &index)| *out = word(index.into()));
    } else {
        let mut indices = [0u16; LEN / 8 * LANES];
        let planes = indices.chunks_exact_mut(high.len()).zip(low.chunks_exact(high.len()));
        for (plane, (indices, low)) in planes.enumerate() {
            for (index, (&low, &high)) in indices.iter_mut().zip(low.iter().zip(high)) {
                let high = (high >> (plane * indexed.high_bits())) & ((1 << indexed.high_bits()) - 1);
                *index = u16::from(low) | (u16::from(high) << 8);
            }
        }
        for (out, &index) in out.iter_mut().zip(&indices) {
            // SAFETY: an index has 8 + `high_bits` bits, and there is a word for each such number.
            *out = unsafe { *words.get_unchecked(usize::from(index)) };
        }
    }
}

/// With this added, no level is negative.
pub const fn zero(grid: &Grid) -> i8 {
    let (mut largest, mut digit) = (0, 0);
    while digit < grid.levels.len() {
        if grid.levels[digit] > largest {
            largest = grid.levels[digit];
        }
        digit += 1;
    }
    largest
}

/// The level of each digit and sign, plus [`zero`].
pub const fn codes(grid: &Grid) -> [i8; 16] {
    let (mut codes, mut digit) = ([0; 16], 0);
    while digit < grid.levels.len() {
        codes[digit] = zero(grid) + grid.levels[digit];
        codes[8 + digit] = zero(grid) - grid.levels[digit];
        digit += 1;
    }
    codes
}

const fn words<const N: usize>(grid: &Grid) -> [u32; N] {
    let (mut words, mut at) = ([0; N], 0);
    while at < grid.digits.len() {
        let place = at % grid.run;
        words[at / grid.run] |= (grid.digits[at] as u32) << (place % 4 * 8 + place / 4 * 4);
        at += 1;
    }
    words
}

#[inline(always)]
fn read<Q: Quant>(grid: &Grid, block: &[u8], take: impl FnOnce(Fields<'_>)) {
    let parts = (grid.read)(block);
    let mut codes: [u8; LEN] = unpack::<1, 1, _>(&parts.signs);
    if Q::INDEXED.is_none() {
        for (codes, &index) in codes.chunks_exact_mut(grid.run).zip(&parts.indices) {
            codes.iter_mut().zip(grid.entry(index)).for_each(|(code, digit)| *code = (*code << 3) | digit);
        }
    }
    let step = Q::FACTORS.map_or(1, |kind| kind.group / 16);
    let factors: [u8; 16] = from_fn(|group| parts.factors[group * step % 16]);
    take(Fields { scales: &parts.scale.to_le_bytes(), factors: &factors, codes: &codes, indices: &parts.indices });
}

macro_rules! grids {
    ($($name:ident: $bits:literal, $group:literal;)*) => {$(
        pub struct $name;

        impl $name {
            const GRID: &Grid = Format::$name.grid().expect("it has a grid");
        }

        impl Quant for $name {
            const LEN: usize = LEN;
            const BITS: usize = $bits;
            const CODES: Codes = Codes::Digits(Self::GRID);
            const FACTORS: Option<Factors> = factors($group, 4, 0);
            const INDEXED: Option<Indexed> = {
                static WORDS: [u32; $name::GRID.entries()] = words($name::GRID);
                if $bits < 4 { Some(Indexed { runs: LEN / Self::GRID.run, words: &WORDS }) } else { None }
            };

            #[inline(always)]
            fn read(block: &[u8], take: impl FnOnce(Fields<'_>)) {
                read::<Self>(Self::GRID, block, take);
            }
        }
    )*};
}

// The bits that each number has to itself, and the numbers that share a factor.
grids! {
    Iq3S: 4, 32;
    Iq3Xxs: 1, 32;
    Iq2S: 1, 16;
    Iq2Xs: 1, 16;
    Iq2Xxs: 1, 32;
    Iq1S: 0, 32;
    Iq1M: 0, 16;
}
