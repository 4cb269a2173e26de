//! Linear steps. A task takes a block of rows through some panels, and finishes each panel's sums while they are hot.

use std::ops::Range;

use soliton_plan::encode::{Epilogue, Linear, Part};
use soliton_plan::{Error, cut};

use super::Run;
use super::weights::Lane;
use crate::kernels::formats::{Bf16, Block};
use crate::kernels::linear::add_bias;
use crate::kernels::matmul::{Matrix, Panel, Sums, multiply};
use crate::kernels::packed::{COLUMNS, DEPTH};
use crate::memory::Lines;
use crate::simd::math::activate;
use crate::simd::{LANES, Line, Simd};

/// The height of a register block.
const BAND: usize = 6;

/// The most rows in a task. Their inputs stay in L2 beside a panel.
const ROWS: usize = 32 * BAND;

/// So that a step's last tasks leave no worker idle for long.
const TASKS_PER_WORKER: usize = 8;

impl<S: Simd> Run<'_, S> {
    pub(super) fn linear(&self, linear: &Linear, rows: usize) -> Result<(), Error> {
        let blocks: Vec<_> = cut(rows, rows.div_ceil(ROWS), BAND).collect();
        let pieces = (TASKS_PER_WORKER * self.workers.count()).div_ceil(blocks.len() * linear.parts.len());
        let mut shares = Vec::new();
        for part in &linear.parts {
            let panels = self.weights.matrix(part.projection.weight).panels();
            shares.extend(cut(panels, pieces.min(panels), 1).map(|panels| (part, panels)));
        }
        let cost = rows * linear.x.width * linear.parts.iter().map(|part| part.out.width).sum::<usize>();
        self.workers.each(blocks.len() * shares.len(), cost, &|task, workspace| {
            let (part, panels) = shares[task % shares.len()].clone();
            self.project(linear, part, blocks[task / shares.len()].clone(), panels, &mut workspace.temporary);
        })
    }

    fn project(&self, linear: &Linear, part: &Part, rows: Range<usize>, panels: Range<usize>, memory: &mut Lines) {
        let (s, weight, out) = (self.s, self.weights.matrix(part.projection.weight), self.view(part.out));
        // SAFETY: the step only reads its input.
        let x = unsafe { self.view(linear.x).matrix(rows.clone()) };
        let pair_pitch = if weight.lane == Lane::Pair { x.width.div_ceil(2 * LANES) } else { 0 };
        let (pairs, sums) = memory.take(x.rows * (pair_pitch + COLUMNS / LANES)).split_at_mut(x.rows * pair_pitch);
        for panel in panels.clone() {
            let outputs = weight.outputs(panel);
            let strips = outputs.len().div_ceil(LANES);
            let sums = &mut sums[..x.rows * strips];
            match weight.lane {
                Lane::F32 => product::<S, Line>(s, x, weight.panel(panel), sums),
                Lane::Bf16 => product::<S, Bf16>(s, x, weight.panel(panel), sums),
                Lane::Pair => paired_product(x, pairs, panel == panels.start, weight.panel(panel), sums),
            }
            if let Some(bias) = part.projection.bias {
                add_bias(s, &self.weights.vector(bias)[outputs.clone()], sums);
            }
            s.enter(
                #[inline(always)]
                || {
                    for (row, sums) in rows.clone().zip(sums.chunks(strips)) {
                        // SAFETY: each task has its own rows of its panels' columns.
                        let out = unsafe { out.write(row, outputs.clone()) };
                        for (out, sum) in out.chunks_mut(LANES).zip(sums) {
                            let value = match linear.epilogue {
                                Epilogue::Store(None) => sum.load(s),
                                Epilogue::Store(Some(function)) => activate(s, function, sum.load(s)),
                                Epilogue::Residual => s.add(s.load_or(out, 0.0), sum.load(s)),
                            };
                            s.store(value, out);
                        }
                    }
                },
            );
        }
    }
}

fn product<S: Simd, B: Block>(s: S, x: Matrix<'_>, panel: Panel<'_, B>, sums: &mut [Line]) {
    for depth in cut(x.width, x.width.div_ceil(DEPTH), LANES) {
        let stretch = Panel { blocks: &panel.blocks[depth.start * panel.strips..], ..panel };
        multiply(
            s,
            x.columns(depth.clone()),
            stretch,
            Sums { lines: sums, pitch: panel.strips, resume: depth.start > 0 },
        );
    }
}

/// A task's `first` panel rounds `x` to `pairs`, for all of them.
#[cfg(target_arch = "x86_64")]
fn paired_product(x: Matrix<'_>, pairs: &mut [Line], first: bool, panel: Panel<'_, Line>, sums: &mut [Line]) {
    let s = crate::simd::Bf16Pairs::find().expect("the back end has checked its instruction set");
    let pitch = pairs.len() / x.rows;
    if first {
        crate::kernels::packed::round_to_pairs(s, x, pairs, pitch);
    }
    let x = Matrix { values: bytemuck::cast_slice(pairs), rows: x.rows, width: x.width / 2, pitch: pitch * LANES };
    product(s, x, panel, sums);
}

#[cfg(not(target_arch = "x86_64"))]
fn paired_product(_: Matrix<'_>, _: &mut [Line], _: bool, _: Panel<'_, Line>, _: &mut [Line]) {
    unreachable!("only AVX-512 multiplies pairs")
}
