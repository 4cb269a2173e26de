//! The variants of the tiled product, and the choice among them. No choice changes a bit.

use soliton_graph::Activation;
use soliton_plan::{COLUMN_GROUP, Element, Error};

use super::kernels::projections_define;
use crate::compile::Source;
use crate::device::{Arch, Device};
use crate::function::{Block, Function};
use crate::quant::{BLOB_COLUMNS, Packing};

/// The rows of a tile, in each size that there is.
pub const TILE_ROWS: [usize; 4] = [32, 64, 128, LARGEST_TILE];
pub const LARGEST_TILE: usize = 256;

/// Before the inputs, in shared memory.
const BARRIER_BYTES: usize = 1024;

/// What the driver takes of an SM's shared memory for each block.
const RESERVED_BYTES: usize = 1024;

/// What a model's `tiled` kernels are specialised for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Family {
    /// A bit for each packing. Dense matrices and those in 12 bits are each by themselves.
    pub formats: usize,
    /// Of the gated linear units that it finishes.
    pub activation: Activation,
    pub projections: Element,
}

/// The shape of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tile_rows: usize,
    warps: usize,
    stages: usize,
    /// On one SM.
    resident_blocks: usize,
    /// See [`Family::costs`].
    costs: [usize; 2],
}

impl Family {
    /// The first shape that leaves each warp room for two blobs of its weights, if there is one.
    pub fn shape(self, arch: Arch, tile_rows: usize) -> Option<Shape> {
        let shapes: &[[usize; 3]] = match (tile_rows, arch.has_warpgroups()) {
            (32 | 64, true) => &[[4, 3, 3], [4, 3, 2], [4, 4, 1]],
            (32 | 64, false) => &[[4, 3, 1], [4, 2, 1]],
            (128, true) => &[[8, 3, 2], [8, 4, 1]],
            (128, false) => &[[8, 3, 1], [4, 3, 1]],
            (_, true) => &[[8, 4, 1]],
            (_, false) => &[],
        };
        let blob_bytes = Packing::each_of(self.formats).map(group_bytes).max()?;
        let costs = self.costs(tile_rows);
        let shape =
            |&[warps, stages, resident_blocks]: &[usize; 3]| Shape { tile_rows, warps, stages, resident_blocks, costs };
        shapes.iter().map(shape).find(|shape| shape.warp_bytes(arch, shape.resident_blocks) >= 4 * blob_bytes)
    }

    /// The nanoseconds that Hopper takes for each blob of depth: at least, and for each block that an SM gets.
    fn costs(self, tile_rows: usize) -> [usize; 2] {
        let size = TILE_ROWS.iter().position(|&rows| rows == tile_rows).expect("it is one of the sizes");
        if self.formats == Packing::TWELVE.bit() {
            [[450, 730], [500, 860], [0, 2250], [0, 2900]][size]
        } else {
            [[160, 400], [270, 520], [350, 1300], [0, 2500]][size]
        }
    }

    pub fn source(self, arch: Arch, shape: Shape) -> Source {
        let defines = vec![
            ("FORMATS", self.formats),
            ("GLU_ACTIVATION", self.activation as usize),
            projections_define(self.projections),
            ("WARPGROUPS", arch.has_warpgroups().into()),
            ("TILE_ROWS", shape.tile_rows),
            ("BLOCK_WARPS", shape.warps),
            ("STAGES", shape.stages),
            ("STAGE_BYTES", shape.stage_bytes()),
            ("RESIDENT_BLOCKS", shape.resident_blocks),
        ];
        Source { file: "prefill/tiled.cu", defines }
    }
}

impl Shape {
    fn stage_bytes(self) -> usize {
        self.tile_rows.max(128) * 128
    }

    /// A warp's room for weights, with so many blocks on an SM.
    fn warp_bytes(self, arch: Arch, blocks: usize) -> usize {
        let left = shared_bytes(arch, blocks).saturating_sub(BARRIER_BYTES + self.stages * self.stage_bytes());
        left / self.warps / 16 * 16
    }

    /// Blocks across a matrix of this many rows, or across the gates and ups for this many columns.
    pub fn blocks_across(self, width: usize, gates: bool) -> usize {
        width.div_ceil(self.warps * COLUMN_GROUP * if gates { 1 } else { 2 })
    }

    /// The nanoseconds that Hopper takes for each blob of a product's depth.
    pub fn cost(self, sms: usize, rows: usize, width: usize) -> usize {
        let [first, each] = self.costs;
        let each = if self.tile_rows > 64 { each * self.warps / 8 } else { each };
        first + each * (rows.div_ceil(self.tile_rows) * self.blocks_across(width, false)).div_ceil(sms)
    }
}

fn shared_bytes(arch: Arch, blocks: usize) -> usize {
    ((arch.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES) / 128 * 128
}

pub struct Kernel {
    pub shape: Shape,
    /// For each count of blocks on an SM, with a warp's room. Fewer blocks each have more weights under way.
    functions: Vec<(Function, usize)>,
}

impl Kernel {
    pub fn load(device: &Device, family: Family, shape: Shape) -> Result<Self, Error> {
        let source = family.source(device.arch, shape);
        let load = |blocks| {
            let block = Block { threads: 32 * shape.warps, shared_bytes: shared_bytes(device.arch, blocks) };
            Ok((Function::load(device, &source, c"tiled", block)?, shape.warp_bytes(device.arch, blocks)))
        };
        Ok(Self { shape, functions: (1..=shape.resident_blocks).map(load).collect::<Result<_, Error>>()? })
    }

    /// The function for a launch of so many blocks, and a warp's room in it.
    pub fn for_blocks(&self, blocks: usize, sms: usize) -> &(Function, usize) {
        &self.functions[blocks.div_ceil(sms).min(self.functions.len()) - 1]
    }
}

/// Of 8 rows by a blob's columns, in shared memory.
fn group_bytes(packing: Packing) -> usize {
    match packing {
        Packing::DENSE => COLUMN_GROUP * (BLOB_COLUMNS * Element::Bf16.bytes() + 16),
        packed => packed.blob_bytes.into(),
    }
}

/// The room for a product's arranged input.
pub fn arranged_bytes(rows: usize, depth: usize) -> usize {
    rows.next_multiple_of(LARGEST_TILE) * depth.next_multiple_of(BLOB_COLUMNS) * Element::Bf16.bytes()
}

/// Every shape for dense matrices, for 12 bits, for all quantised formats at once, and for Q4_K_M.
#[cfg(test)]
pub fn variants(arch: Arch) -> Vec<Source> {
    use soliton_graph::Format;

    let q4_k_m = Packing::of(Format::Q4K).bit() | Packing::of(Format::Q6K).bit();
    let every_format = Packing::all_packed().map(Packing::bit).sum();
    let shapes = |formats| {
        let family = Family { formats, activation: Activation::Silu, projections: Element::Bf16 };
        TILE_ROWS.into_iter().filter_map(move |rows| Some(family.source(arch, family.shape(arch, rows)?)))
    };
    [Packing::DENSE.bit(), Packing::TWELVE.bit(), every_format, q4_k_m].into_iter().flat_map(shapes).collect()
}
