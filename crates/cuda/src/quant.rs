//! Quantised weights on the device: their sizes, and the kernels that pack and decode them.
//! `kernels/quant/blob.cuh` has the layout.

use soliton_graph::Format;
use soliton_plan::{COLUMN_GROUP, Error};

use crate::abi::{self, shared_struct};
use crate::compile::Source;
use crate::device::Device;
use crate::function::{Block, Function};

/// A blob is a group of 8 rows by this many columns.
pub const BLOB_COLUMNS: usize = 256;

const BLOCK: Block = Block { threads: 256, shared_bytes: 0 };

/// The columns that a block of `unpack` takes.
const UNPACK_COLUMNS: usize = 4 * BLOB_COLUMNS;

/// The formats of each layout with the bytes of its blob, in the order of `AllFormats` in `kernels/quant/formats.cuh`.
const PACKED: [(&[Format], u16); 19] = [
    (&[Format::Q8_0], 2176),
    (&[Format::Q4_0], 1152),
    (&[Format::Q4_1], 1280),
    (&[Format::Q5_0], 1408),
    (&[Format::Q5_1], 1536),
    (&[Format::Q2K], 672),
    (&[Format::Q3K], 928),
    (&[Format::Q4K], 1184),
    (&[Format::Q5K], 1440),
    (&[Format::Q6K], 1696),
    (&[Format::Iq4Nl], 1152),
    (&[Format::Iq4Xs], 1184),
    (&[Format::Mxfp4], 1088),
    (&[Format::Iq3S], 1120),
    (&[Format::Iq3Xxs], 864),
    (&[Format::Iq2S, Format::Iq2Xs, Format::Iq2Xxs], 672),
    (&[Format::Iq1S, Format::Iq1M], 480),
    (&[Format::Nvfp4, Format::ScaledNvfp4], 1184),
    (&[Format::Fp8], 2176),
];

/// How a matrix is held on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The kernels' number for the layout.
    pub id: u8,
    pub blob_bytes: u16,
    /// Of a block that is packed, which tells apart the formats that share a layout.
    block_bytes: u8,
}

impl Packing {
    /// Row-major bf16, which every float format becomes.
    pub const DENSE: Self = Self { id: 0, blob_bytes: 0, block_bytes: 0 };

    /// The same numbers in 12 bits each. See [`crate::weights::twelve`].
    pub const TWELVE: Self = Self { id: PACKED.len() as u8 + 1, blob_bytes: 3104, block_bytes: 0 };

    pub fn of(format: Format) -> Self {
        if !format.is_quantised() {
            return Self::DENSE;
        }
        let index =
            PACKED.iter().position(|(formats, _)| formats.contains(&format)).expect("every quantised format is listed");
        Self { id: index as u8 + 1, blob_bytes: PACKED[index].1, block_bytes: format.block_bytes() as u8 }
    }

    /// This packing's bit in a kernel's `FORMATS`.
    pub fn bit(self) -> usize {
        1 << self.id
    }

    pub fn converter_source(self) -> Source {
        Source {
            file: "quant/convert.cu",
            defines: vec![("FORMATS", self.bit()), ("BLOB_BYTES", self.blob_bytes.into())],
        }
    }

    /// The packings that have a bit in `formats`.
    pub fn each_of(formats: usize) -> impl Iterator<Item = Self> {
        [Self::DENSE, Self::TWELVE].into_iter().chain(Self::all_packed()).filter(move |own| own.bit() & formats != 0)
    }

    /// One for each layout of the quantised formats.
    pub fn all_packed() -> impl Iterator<Item = Self> {
        PACKED.into_iter().map(|(formats, _)| Self::of(formats[0]))
    }
}

shared_struct! {
    /// A matrix as kernels take it. A group is 8 rows in either kind of format.
    struct Weight {
        address: u64 as "const char*",
        group_bytes: u32,
        format: u32,
    }
}

pub fn header() -> String {
    abi::header(
        &["types.cuh"],
        &[Weight::definition(), format!("constexpr u32 TWELVE_ID = {};\n", Packing::TWELVE.id), grids()],
    )
}

/// The grids of the IQ formats, as `kernels/quant/grids.cuh` reads them.
fn grids() -> String {
    let table = |declaration: &str, formats: &[Format], entries: usize, field: fn(usize, i8) -> u64| {
        let grids = formats.iter().map(|format| format.grid().expect("it has a grid"));
        let words = grids.flat_map(|grid| {
            let word = |digits: &[u8]| {
                digits.iter().enumerate().map(|(i, &digit)| field(i, grid.levels[usize::from(digit)])).sum()
            };
            grid.digits.chunks(grid.run).map(word).collect::<Vec<u64>>()
        });
        let words: String = words.take(entries).map(|word| format!("{word:#x},")).collect();
        format!("static __device__ const {declaration}[{entries}] = {{{words}}};\n")
    };
    let magnitude = |i, level| (level as u64) << (8 * i);
    let odd_level = |i, level| ((level + 15) as u64 / 2) << (i % 2 * 16 + i / 2 * 4);
    let tables = [
        table("u32 IQ3_S_GRID", &[Format::Iq3S], 512, magnitude),
        table("u32 IQ3_XXS_GRID", &[Format::Iq3Xxs], 256, magnitude),
        table("u64 IQ2_GRIDS", &[Format::Iq2Xxs, Format::Iq2Xs, Format::Iq2S], 1792, magnitude),
        table("u32 IQ1_GRID", &[Format::Iq1S], 2048, odd_level),
    ];
    tables.concat()
}

impl Weight {
    /// The matrix from `row` on, which is a multiple of 8.
    pub fn below(self, row: usize) -> Self {
        Self { address: self.address + (row / COLUMN_GROUP) as u64 * u64::from(self.group_bytes), ..self }
    }
}

/// A run of a matrix's rows.
#[derive(Clone, Copy)]
pub struct Rows {
    pub weight: Weight,
    pub count: usize,
    pub columns: usize,
}

/// The kernels of one quantised format.
pub struct Converter {
    pack: Function,
    unpack: Function,
    block_bytes: u64,
}

impl Converter {
    pub fn load(device: &Device, packing: Packing) -> Result<Self, Error> {
        let load = |name| Function::load(device, &packing.converter_source(), name, BLOCK);
        Ok(Self { pack: load(c"pack")?, unpack: load(c"unpack")?, block_bytes: packing.block_bytes.into() })
    }

    /// Queues the packing of the blocks at `from` into `rows`.
    ///
    /// # Safety
    /// Both are device memory of that shape in this format, and `rows` is zeroed.
    pub unsafe fn pack(&self, from: u64, rows: Rows) -> Result<(), Error> {
        let blobs = rows.count.div_ceil(COLUMN_GROUP) * rows.columns.div_ceil(BLOB_COLUMNS);
        let parameter = [from, rows.weight.address, words(rows.count, rows.columns), self.block_bytes];
        // SAFETY: the parameter is `Pack`; the rest is the caller's promise.
        unsafe { self.pack.launch(blobs, &parameter) }
    }

    /// Queues the decoding of `rows`, and of the rest of their last group, to bf16 with no padding at `to`.
    ///
    /// # Safety
    /// Both are device memory of that shape, and `rows` is in this format.
    pub unsafe fn unpack(&self, rows: Rows, to: u64) -> Result<(), Error> {
        let (across, [address, shape]) = (rows.columns.div_ceil(UNPACK_COLUMNS), bytemuck::cast(rows.weight));
        let parameter = [address, shape, to, rows.columns as u64, words(rows.columns / 8, across)];
        // SAFETY: the parameter is `Unpack`; the rest is the caller's promise.
        unsafe { self.unpack.launch(rows.count.div_ceil(COLUMN_GROUP) * across, &parameter) }
    }
}

/// Two adjacent `u32` fields of a parameter.
fn words(first: usize, second: usize) -> u64 {
    bytemuck::cast([first as u32, second as u32])
}
