//! Products of int8 activations with repacked weights.
//!
//! Every path adds a group's exact integer dot product to an output with [`accumulate`], in order of depth. So the
//! bits depend neither on the path nor on how the work is cut.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::Repacked;
use super::activations::{BAND, Band, GROUP, Group};
use super::formats::{self, Quant, QuantRoutine};
use super::layout::{Header, Layout, Unpacked};
use crate::kernels::formats::Block;
use crate::kernels::matmul::Sums;
use crate::kernels::packed;
use crate::memory::Lines;
use crate::simd::{Floats, Int8, Int8Routine, LANES, LINE, Level, Line, Simd, prefetch, unrolled};

/// How far ahead a stream of weights is prefetched, in bytes.
const AHEAD: usize = 1024;

/// The most strips and groups in a panel, which keep it to 192 KiB of L2.
const PANEL_STRIPS: usize = packed::COLUMNS / LANES;
const PANEL_GROUPS: usize = 64;

/// The input times some of a weight's strips.
pub struct Product<'a> {
    pub input: &'a [Arc<Band>],
    pub weight: &'a Repacked,
    pub strips: Range<usize>,
    /// For each row of the input, a line for each strip.
    pub sums: &'a mut [Line],
    pub panel: &'a mut Lines,
}

impl Int8Routine for Product<'_> {
    fn run<D: Int8>(self, d: D) {
        formats::run(self.weight.format, (d, self));
    }
}

impl<D: Int8> QuantRoutine for (D, Product<'_>) {
    fn run<Q: Quant>(self) {
        let (d, product) = self;
        let rows: usize = product.input.iter().map(|band| band.rows).sum();
        // The conditions are constant so that no kernel is compiled for an instruction set that cannot use it.
        if const { D::Simd::REGISTERS >= 32 } {
            match rows {
                1 => return stream::<D, Q, 1, 4>(d, product),
                ..=4 => return stream::<D, Q, 4, 1>(d, product),
                _ => {}
            }
        } else if const { D::Simd::REGISTERS >= 8 } && rows == 1 {
            return stream::<D, Q, 1, 2>(d, product);
        }
        through_panels::<D, Q>(d, product);
    }
}

/// Adds the products of one group, for `N` strips and `M` rows. `(bits, scales)` are the layout's.
#[inline(always)]
fn accumulate<D: Int8, const M: usize, const N: usize>(
    d: D,
    (bits, scales): (usize, usize),
    weights: [&Unpacked; N],
    input: &[Group; M],
    sums: &mut [[Floats<D>; M]; N],
) {
    let s = d.simd();
    let mut dots = [[[d.zeros(); M]; N]; 2];
    unrolled!(for half in 2 => {
        unrolled!(for m in M => {
            unrolled!(for n in N => {
                let [a, b, c, e] = &weights[n].codes[half];
                let codes = [d.load_line(a), d.load_line(b), d.load_line(c), d.load_line(e)];
                let dot = &mut dots[half % scales][n][m];
                *dot = d.dot(*dot, bits, &codes, &input[m].codes[half]);
            });
        });
        if half + scales >= 2 {
            unrolled!(for m in M => {
                let x = &input[m];
                unrolled!(for n in N => {
                    let [scale, offset] = &weights[n].affine[half % scales];
                    let offset = s.mul(offset.load(s), s.splat(x.sums[if scales == 1 { 2 } else { half }]));
                    let value = s.mul_add(d.to_floats(dots[half % scales][n][m]), scale.load(s), offset);
                    sums[n][m] = s.mul_add(value, s.splat(x.scale), sums[n][m]);
                });
            });
        }
    });
}

/// Unpacks in registers, for up to `M` rows. The strips are cut into `N` streams, since those that
/// lie apart engage more of the hardware's prefetchers than one does.
fn stream<D: Int8, Q: Quant, const M: usize, const N: usize>(d: D, product: Product<'_>) {
    let Product { input, weight, strips, sums, .. } = product;
    let (band, length) = (&*input[0], strips.len().div_ceil(N));
    for index in 0..length {
        let places: [usize; N] = from_fn(|n| (n * length + index).min(strips.len() - 1));
        let weights = places.map(|place| weight.strip(strips.start + place));
        for (place, lines) in places.iter().zip(dots::<D, Q, M, N>(d, &band.groups, band.pitch(), weights)) {
            (0..band.rows).zip(lines).for_each(|(row, line)| sums[row * strips.len() + place] = line);
        }
    }
}

#[inline(always)]
fn dots<D: Int8, Q: Quant, const M: usize, const N: usize>(
    d: D,
    input: &[Group],
    pitch: usize,
    strips: [&[u8]; N],
) -> [[Line; M]; N] {
    d.enter(
        #[inline(always)]
        move || {
            let (s, bytes, groups) = (d.simd(), Layout::<Q>::BYTES, Layout::<Q>::GROUPS);
            let (mut sums, mut headers) = ([[[s.splat(0.0); M]; 1]; N], [Header::new(d); N]);
            let (mut weights, count) = (Unpacked::zeroed(), strips[0].len() / bytes);
            assert!(strips.iter().all(|strip| strip.len() == count * bytes));
            assert!(input.len() >= count * groups * pitch && pitch >= M);
            for index in 0..count {
                // SAFETY: every strip has `count` blocks.
                let block = |n: usize| unsafe { strips[n].get_unchecked(index * bytes..(index + 1) * bytes) };
                unrolled!(for n in N => {
                    Layout::<Q>::read_header(d, block(n), &mut headers[n]);
                });
                for group in 0..groups {
                    // SAFETY: the input has `pitch` rows of each group.
                    let input = unsafe { &*input.as_ptr().add((index * groups + group) * pitch).cast() };
                    unrolled!(for n in N => {
                        for line in 0..(bytes / groups).div_ceil(LINE) {
                            let ahead = AHEAD + group * (bytes / groups) + line * LINE;
                            prefetch(block(n).as_ptr().wrapping_add(ahead), Level::L1);
                        }
                        Layout::<Q>::read_group(d, block(n), &headers[n], group, &mut weights);
                        accumulate(d, (Layout::<Q>::BITS, Layout::<Q>::SCALES), [&weights], input, &mut sums[n]);
                    });
                }
            }
            let mut lines = [[Line([0.0; LANES]); M]; N];
            for (line, &sum) in lines.as_flattened_mut().iter_mut().zip(sums.as_flattened().as_flattened()) {
                line.0 = s.to_array(sum);
            }
            lines
        },
    )
}

/// Unpacks once, into panels of `[strip][group]` that every row then shares.
fn through_panels<D: Int8, Q: Quant>(d: D, product: Product<'_>) {
    let Product { input, weight, strips, sums, panel } = product;
    let groups = weight.columns / GROUP;
    // Formats that unpack alike share a kernel.
    let multiply = match (Layout::<Q>::BITS, Layout::<Q>::SCALES) {
        (..=5, 1) => multiply::<D, 5, 1>,
        (_, 1) => multiply::<D, 8, 1>,
        (..=6, 2) => multiply::<D, 6, 2>,
        (7, 2) => multiply::<D, 7, 2>,
        _ => unreachable!("no format has signed bytes in groups of 16"),
    };
    for first in strips.clone().step_by(PANEL_STRIPS) {
        let count = PANEL_STRIPS.min(strips.end - first);
        for depth in soliton_plan::cut(groups, groups.div_ceil(PANEL_GROUPS), Layout::<Q>::GROUPS) {
            let panel = bytemuck::cast_slice_mut(panel.take(count * depth.len() * size_of::<Unpacked>() / LINE));
            for (strip, out) in (first..).zip(panel.chunks_mut(depth.len())) {
                unpack::<D, Q>(d, &weight.strip(strip)[depth.start / Layout::<Q>::GROUPS * Layout::<Q>::BYTES..], out);
            }
            let sums = Sums { lines: &mut sums[first - strips.start..], pitch: strips.len(), resume: depth.start > 0 };
            multiply(d, input, depth, panel, sums);
        }
    }
}

/// Fills `out` from the start of `blocks`.
pub fn unpack<D: Int8, Q: Quant>(d: D, blocks: &[u8], out: &mut [Unpacked]) {
    d.enter(
        #[inline(always)]
        move || {
            let mut header = Header::new(d);
            for (block, out) in blocks.chunks_exact(Layout::<Q>::BYTES).zip(out.chunks_exact_mut(Layout::<Q>::GROUPS)) {
                for line in (0..Layout::<Q>::BYTES).step_by(LINE) {
                    prefetch(block.as_ptr().wrapping_add(4 * AHEAD + line), Level::L2);
                }
                Layout::<Q>::read_header(d, block, &mut header);
                for (group, out) in out.iter_mut().enumerate() {
                    Layout::<Q>::read_group(d, block, &header, group, out);
                }
            }
        },
    );
}

/// Multiplies every row by a panel, which covers these groups of depth.
fn multiply<D: Int8, const BITS: usize, const SCALES: usize>(
    d: D,
    input: &[Arc<Band>],
    depth: Range<usize>,
    panel: &[Unpacked],
    Sums { lines, pitch, resume }: Sums<'_>,
) {
    let strips = panel.len() / depth.len();
    for (band, lines) in input.iter().zip(lines.chunks_mut(BAND * pitch)) {
        let (groups, mut strip) = (&band.groups[depth.start * band.pitch()..depth.end * band.pitch()], 0);
        while strip < strips {
            let (panel, mut row) = (&panel[strip * depth.len()..], 0);
            let width = if D::Simd::REGISTERS >= 32 && strip + 1 < strips { 2 } else { 1 };
            while row < band.rows {
                let input = Rows { groups: &groups[row..], pitch: band.pitch(), depth: depth.len() };
                let sums = Sums { lines: &mut lines[row * pitch + strip..], pitch, resume };
                let tall = band.rows - row >= 4;
                row += if const { D::Simd::REGISTERS >= 32 } && width == 2 {
                    let block = if tall { block::<D, BITS, SCALES, 4, 2> } else { block::<D, BITS, SCALES, 1, 2> };
                    block(d, input, panel, sums)
                } else if const { D::Simd::REGISTERS >= 8 } && tall {
                    block::<D, BITS, SCALES, 4, 1>(d, input, panel, sums)
                } else {
                    block::<D, BITS, SCALES, 1, 1>(d, input, panel, sums)
                };
            }
            strip += width;
        }
    }
}

/// Part of a band: `depth` groups, `pitch` apart, each followed by those of the next rows.
struct Rows<'a> {
    groups: &'a [Group],
    pitch: usize,
    depth: usize,
}

/// Computes `M` rows of `N` strips in registers, and returns `M`.
fn block<D: Int8, const BITS: usize, const SCALES: usize, const M: usize, const N: usize>(
    d: D,
    Rows { groups, pitch: step, depth }: Rows<'_>,
    panel: &[Unpacked],
    Sums { lines, pitch, resume }: Sums<'_>,
) -> usize {
    let (groups, panel) = (&groups[..(depth - 1) * step + M], &panel[..N * depth]);
    let lines = &mut lines[..(M - 1) * pitch + N];
    d.enter(
        #[inline(always)]
        move || {
            let s = d.simd();
            let mut sums = [[s.splat(0.0); M]; N];
            if resume {
                for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                    *sum = lines[index % M * pitch + index / M].load(s);
                }
            }
            for group in 0..depth {
                // SAFETY: the panel was sliced to `N` strips.
                let weights = from_fn(|n| unsafe { panel.get_unchecked(n * depth + group) });
                // SAFETY: the groups were sliced to reach the last one's rows.
                let input = unsafe { &*groups.as_ptr().add(group * step).cast() };
                accumulate(d, (BITS, SCALES), weights, input, &mut sums);
            }
            for (index, &sum) in sums.as_flattened().iter().enumerate() {
                lines[index % M * pitch + index / M].0 = s.to_array(sum);
            }
        },
    );
    M
}
