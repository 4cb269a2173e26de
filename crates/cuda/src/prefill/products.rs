//! A linear step's products: by the tiled kernel, or for a long chunk of a dense matrix by cuBLASLt.
//! Its launches are sound for the reasons that [`super::steps`] gives.

use std::collections::HashMap;

use soliton_graph::Activation;
use soliton_plan::{BufferId, COLUMN_GROUP, Element, Epilogue, Error, Linear, Part, Plan, Step, StepKind};

use super::Workspace;
use super::gemm::{Product, ROW_MULTIPLE};
use super::kernels::{STREAMING, source};
use super::params::{self, Extent, Matrix};
use super::steps::Pass;
use super::tiled::{Family, Kernel, LARGEST_TILE, Shape, TILE_ROWS, arranged_bytes};
use super::workspace::fetched_rows;
use crate::compile::Source;
use crate::device::{Arch, Device};
use crate::function::Function;
use crate::quant::{BLOB_COLUMNS, Packing, Weight};
use crate::weights::Layout;

/// What a product's launches take, whatever its size.
const LAUNCH_NANOSECONDS: usize = 6000;

/// The most rows for which the tiled kernel takes a matrix. Beyond a few, cuBLASLt is faster on a dense one. The two
/// are known to give the same bits only on Hopper.
fn most_tiled_rows(arch: Arch, dense: bool) -> usize {
    match (dense, arch.has_warpgroups()) {
        (false, _) => usize::MAX,
        (true, true) => 64,
        (true, false) => 0,
    }
}

/// A step's parts, in runs that are all dense or all packed.
fn runs<'a>(linear: &'a Linear, layout: &'a Layout) -> impl Iterator<Item = (bool, &'a [Part])> {
    let is_dense = |part: &Part| layout.packing(part.weight) == Packing::DENSE;
    linear.parts.chunk_by(move |a, b| is_dense(a) == is_dense(b)).map(move |run| (is_dense(&run[0]), run))
}

fn padded(part: &Part) -> usize {
    part.width.next_multiple_of(COLUMN_GROUP)
}

fn width(parts: &[Part]) -> usize {
    parts.iter().map(padded).sum()
}

pub fn arrange_source() -> Source {
    source("prefill/arrange.cu")
}

pub struct Kernels {
    arrange: Function,
    /// For packed matrices, and for dense ones.
    tiled: [Vec<Kernel>; 2],
    /// The buffers of gates and ups that are never written, each with the output of their GLU.
    gated: HashMap<BufferId, BufferId>,
}

impl Kernels {
    pub fn load(device: &Device, plan: &Plan, layout: &Layout) -> Result<Self, Error> {
        let (activation, gated) = find_gated(plan, layout);
        // For packed and dense matrices: their formats, and each width with its most rows.
        let mut wanted = [(0, Vec::new()), (0, Vec::new())];
        for step in &plan.steps {
            let StepKind::Linear(linear) = &step.kind else { continue };
            for (dense, run) in runs(linear, layout) {
                let (formats, sizes) = &mut wanted[usize::from(dense)];
                *formats = run.iter().fold(*formats, |bits, part| bits | layout.packing(part.weight).bit());
                sizes.push((width(run), plan.rows(step).min(most_tiled_rows(device.arch, dense))));
            }
        }
        let [packed, dense] = wanted.map(|(formats, mut sizes)| {
            let family = Family { formats, activation, projections: plan.target.projections };
            let shapes: Vec<_> = TILE_ROWS.into_iter().filter_map(|rows| family.shape(device.arch, rows)).collect();
            sizes.sort_unstable();
            sizes.dedup();
            let is_chosen = |shape: &&Shape| {
                sizes.iter().any(|&(width, most)| {
                    let cheapest = |rows| shapes.iter().min_by_key(|shape| shape.cost(device.info.sms, rows, width));
                    (1..=most).step_by(TILE_ROWS[0]).any(|rows| cheapest(rows) == Some(shape))
                })
            };
            shapes.iter().filter(is_chosen).map(|&shape| Kernel::load(device, family, shape)).collect::<Result<_, _>>()
        });
        let arrange = Function::load(device, &arrange_source(), c"arrange", STREAMING)?;
        Ok(Self { arrange, tiled: [packed?, dense?], gated })
    }

    /// Whether the product that would fill this buffer has applied its GLU already.
    pub fn has_gated(&self, gates: BufferId) -> bool {
        self.gated.contains_key(&gates)
    }
}

/// The GLUs that their products can finish, and the one activation that these have. Such a step comes straight after its
/// product, whose gates and ups are packed alike and have no bias or adapter.
fn find_gated(plan: &Plan, layout: &Layout) -> (Activation, HashMap<BufferId, BufferId>) {
    let mut shared = None;
    let mut finishes = |product: &Step, next: &Step| {
        let (StepKind::Linear(linear), &StepKind::Glu { activation, gate, up, out }) = (&product.kind, &next.kind)
        else {
            return None;
        };
        let [gates, ups] = linear.parts[..] else { return None };
        let reads = [(gate, gates), (up, ups)].iter().all(|(read, part)| {
            (read.buffer, read.column, part.bias) == (linear.out, part.column, None) && part.width == gates.width
        });
        let packing = layout.packing(gates.weight);
        let alike = packing != Packing::DENSE && packing.id == layout.packing(ups.weight).id;
        let plain = linear.epilogue == Epilogue::Store
            && linear.scale == 1.0
            && linear.shrunk.is_none()
            && product.rows == next.rows;
        let found = product.slot.is_some() || !linear.parts.iter().any(|part| layout.is_offloaded(part.weight));
        (reads && alike && plain && found && *shared.get_or_insert(activation) == activation).then_some(out)
    };
    // The halves of a wavefront share their buffers, so both must qualify.
    let mut outs = HashMap::new();
    for pair in plan.steps.windows(2) {
        if let StepKind::Linear(linear) = &pair[0].kind {
            let out = finishes(&pair[0], &pair[1]);
            outs.entry(linear.out).and_modify(|known: &mut Option<_>| *known = known.and(out)).or_insert(out);
        }
    }
    let gated = outs.into_iter().filter_map(|(gates, out)| Some((gates, out?))).collect();
    (shared.unwrap_or(Activation::Silu), gated)
}

/// Where a step's products go. It has the shape of the step's own output.
#[derive(Clone, Copy)]
pub struct Destination {
    pub matrix: Matrix,
    pub element: Element,
    pub accumulates: bool,
}

impl Destination {
    fn below(self, rows: usize) -> Self {
        Self { matrix: self.at_column(rows * self.matrix.pitch as usize), ..self }
    }

    pub fn at_column(self, column: usize) -> Matrix {
        Matrix { address: self.matrix.address + (column * self.element.bytes()) as u64, ..self.matrix }
    }
}

/// Rows of a matrix that kernels can reach, and the first of their columns in the output.
#[derive(Clone, Copy)]
struct Span {
    weight: Weight,
    width: usize,
    column: usize,
}

/// A tiled kernel, and where its input is arranged.
#[derive(Clone, Copy)]
struct Tiling<'a> {
    kernel: &'a Kernel,
    arranged: u64,
}

impl Pass<'_> {
    /// The output's padding gets the products of the weights' zero rows, so it needs no care later.
    pub fn multiply(
        &self,
        workspace: &mut Workspace,
        linear: &Linear,
        slot: Option<usize>,
        out: Destination,
    ) -> Result<(), Error> {
        for (dense, run) in runs(linear, self.weights.layout()) {
            let depth = self.depth(linear.input);
            let cut = self.choose_cut(dense, width(run), depth);
            let mut bands = Vec::new();
            // A GLU's output may lie on the input, so all of that is arranged before anything is multiplied.
            for rows in [0..cut, cut..self.rows.len()].into_iter().filter(|rows| !rows.is_empty()) {
                let pass = Pass { rows: self.rows.start + rows.start..self.rows.start + rows.end, ..*self };
                let arranged = workspace.arranged.address() + arranged_bytes(rows.start, depth) as u64;
                let tiling =
                    self.choose_kernel(dense, rows.len(), width(run)).map(|(kernel, _)| Tiling { kernel, arranged });
                tiling.map_or(Ok(()), |tiling| pass.arrange(tiling, linear.input, run[0]))?;
                bands.push((pass, tiling, out.below(rows.start)));
            }
            for (pass, tiling, out) in bands {
                pass.multiply_run(workspace, tiling, (linear, run), slot, out)?;
            }
        }
        Ok(())
    }

    fn multiply_run(
        &self,
        workspace: &mut Workspace,
        tiling: Option<Tiling<'_>>,
        (linear, run): (&Linear, &[Part]),
        slot: Option<usize>,
        out: Destination,
    ) -> Result<(), Error> {
        let launch = |workspace: &mut Workspace, spans: &[Span]| match tiling {
            Some(tiling) => self.launch_tiled(tiling, linear, spans, out),
            None => self.launch_library(workspace, linear, spans, out),
        };
        let mut found = Vec::new();
        for part in run {
            if let Some(weight) = workspace.find(self.weights, part.weight, slot) {
                found.push(Span { weight, width: padded(part), column: part.column });
                continue;
            }
            for rows in fetched_rows(self.weights.layout(), part.weight, padded(part)) {
                let weight = workspace.fetch(self.weights, part.weight, &rows)?;
                launch(workspace, &[Span { weight, width: rows.len(), column: part.column + rows.start }])?;
            }
        }
        launch(workspace, &found)
    }

    /// With its cost. There is none if the library takes the product.
    fn choose_kernel(&self, dense: bool, rows: usize, width: usize) -> Option<(&Kernel, usize)> {
        let (device, kernels) = (&self.program.device, &self.program.kernels.products.tiled[usize::from(dense)]);
        let costs = kernels.iter().map(|kernel| (kernel, kernel.shape.cost(device.info.sms, rows, width)));
        let cheapest = || costs.min_by_key(|&(_, cost)| cost).expect("some shape fits every card");
        (rows <= most_tiled_rows(device.arch, dense)).then(cheapest)
    }

    /// Rows that would only start another wave of large tiles are better in a launch of their own, with small ones.
    fn choose_cut(&self, dense: bool, width: usize, depth: usize) -> usize {
        let time = |rows| {
            let kernel = self.choose_kernel(dense, rows, width).filter(|_| rows > 0);
            kernel.map_or(0, |(_, cost)| LAUNCH_NANOSECONDS + cost * depth.div_ceil(BLOB_COLUMNS))
        };
        let cuts = (0..if dense { 0 } else { self.rows.len() }).step_by(LARGEST_TILE);
        cuts.min_by_key(|&cut| time(cut) + time(self.rows.len() - cut)).unwrap_or(0)
    }

    fn depth(&self, input: BufferId) -> usize {
        self.width(input).next_multiple_of(COLUMN_GROUP)
    }

    fn arrange(&self, Tiling { kernel, arranged }: Tiling<'_>, input: BufferId, part: Part) -> Result<(), Error> {
        let arrange = params::Arrange {
            input: self.matrix(input),
            arranged,
            extent: Extent::new(self.rows.len(), self.width(input).next_multiple_of(BLOB_COLUMNS)),
            depth: self.depth(input) as u32,
            tile_rows: kernel.shape.tile_rows as u32,
            by_pieces: (![Packing::DENSE, Packing::TWELVE].contains(&self.weights.packing(part.weight))).into(),
        };
        // SAFETY: see the module's comment. The workspace has room for the rows, in whole tiles.
        unsafe { self.program.kernels.products.arrange.launch_early(arrange.extent.blocks(), &arrange) }
    }

    fn launch_tiled(
        &self,
        Tiling { kernel, arranged }: Tiling<'_>,
        linear: &Linear,
        mut spans: &[Span],
        out: Destination,
    ) -> Result<(), Error> {
        let mut tiled = params::Tiled {
            arranged,
            out: out.matrix,
            rows: self.rows.len() as u32,
            depth: self.depth(linear.input) as u32,
            in_f32: (out.element == Element::F32).into(),
            accumulates: out.accumulates.into(),
            ..Default::default()
        };
        if let Some(&hidden) = self.program.kernels.products.gated.get(&linear.out) {
            tiled = params::Tiled { ups: spans[1].weight, out: self.matrix(hidden), gates: 1, ..tiled };
            spans = &spans[..1];
        }
        for spans in spans.chunks(tiled.parts.len()) {
            let mut across = 0;
            tiled.parts.fill(params::TiledPart { first_block: u32::MAX, ..Default::default() });
            for (part, &Span { weight, width, column }) in tiled.parts.iter_mut().zip(spans) {
                let groups = (width / COLUMN_GROUP) as u32;
                *part = params::TiledPart { weight, first_block: across as u32, groups, column: column as u64 };
                across += kernel.shape.blocks_across(width, tiled.gates != 0);
            }
            let blocks = across * self.rows.len().div_ceil(kernel.shape.tile_rows);
            let (function, warp_bytes) = kernel.for_blocks(blocks, self.program.device.info.sms);
            // SAFETY: see the module's comment. The last tile's extra rows hold anything, and reach no other row.
            unsafe { function.launch_early(blocks, &params::Tiled { warp_bytes: *warp_bytes as u32, ..tiled })? };
        }
        Ok(())
    }

    /// Matrices that continue each other, as their outputs do, are one product.
    fn launch_library(
        &self,
        workspace: &mut Workspace,
        linear: &Linear,
        spans: &[Span],
        out: Destination,
    ) -> Result<(), Error> {
        let continues =
            |a: &Span, b: &Span| a.weight.below(a.width).address == b.weight.address && a.column + a.width == b.column;
        for spans in spans.chunk_by(continues) {
            let Span { weight, column, .. } = spans[0];
            let pitch = weight.group_bytes as usize / COLUMN_GROUP / Element::Bf16.bytes();
            let product = Product {
                weight: Matrix { address: weight.address, pitch: pitch as u64 },
                input: self.matrix(linear.input),
                out: out.at_column(column),
                out_element: out.element,
                rows: self.rows.len().next_multiple_of(ROW_MULTIPLE),
                depth: self.depth(linear.input),
                width: spans.iter().map(|span| span.width).sum(),
                accumulate: out.accumulates,
            };
            // SAFETY: see the module's comment. The extra rows hold anything, and reach no other row.
            unsafe { workspace.gemm.run(&product)? };
        }
        Ok(())
    }
}
