//! The steps of an attention layer: RoPE with the cache's append, and attention itself.
//! Their launches are sound for the reasons that [`super::steps`] gives.

use soliton_graph::{AttentionSpec, CacheFormat, Heads, KvLayerId, RopePosition};
use soliton_plan::{BufferId, Element, Error, Rope};

use super::kernels::{ROW_THREADS, projections_define};
use super::params;
use super::steps::Pass;
use crate::cache::{self, TILE_BYTES, TILE_DIMS};
use crate::compile::Source;
use crate::device::{Arch, Device};
use crate::function::{Block, Function};

/// How a block of `attend` divides its work. It changes speed, and no order of sums.
#[derive(Clone, Copy)]
struct Tiling {
    /// Whether it multiplies by `wgmma`.
    warpgroups: bool,
    threads: usize,
    /// Each is one head of one row. There are as many as leave their sums in registers.
    queries: usize,
    /// The sets of warps that share the outputs' columns. Each finds all the scores for itself.
    column_parts: usize,
    /// The tiles of keys, or of values, in one buffer of shared memory.
    slice_tiles: usize,
    buffers: usize,
    /// On an SM, as far as registers go.
    resident_blocks: usize,
}

impl Tiling {
    fn of(arch: Arch, tiles: usize) -> Self {
        let mma = Self {
            warpgroups: false,
            threads: 128,
            queries: 128,
            column_parts: 1,
            slice_tiles: tiles,
            buffers: 2,
            resident_blocks: 2,
        };
        let wgmma = Self { warpgroups: true, threads: 256, buffers: 4, ..mma };
        let is_hopper = arch.has_warpgroups();
        match (is_hopper, tiles) {
            (true, ..=2) => wgmma,
            (true, 3..=4) => Self { resident_blocks: 1, ..wgmma },
            (true, 5..) => Self { queries: 64, column_parts: 2, slice_tiles: 4, resident_blocks: 1, ..wgmma },
            (false, ..=2) => mma,
            (false, 3..=4) => Self { queries: 64, ..mma },
            (false, 5..) => {
                Self { threads: 256, queries: 64, column_parts: 2, slice_tiles: 2, resident_blocks: 1, ..mma }
            }
        }
    }

    /// The buffers, and then the queries.
    fn shared_bytes(self, tiles: usize) -> usize {
        self.buffers * self.slice_tiles * TILE_BYTES + self.queries * tiles * TILE_DIMS * Element::Bf16.bytes()
    }
}

/// What `attend` is specialised for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    tiles: usize,
    format: CacheFormat,
    windowed: bool,
    sinks: bool,
}

impl Variant {
    pub fn of(spec: AttentionSpec, format: CacheFormat) -> Self {
        Self {
            tiles: cache::head_tiles(spec.heads),
            format,
            windowed: spec.window.is_some(),
            sinks: spec.sinks.is_some(),
        }
    }

    fn source(self, arch: Arch) -> Source {
        let tiling = Tiling::of(arch, self.tiles);
        let defines = vec![
            ("HEAD_TILES", self.tiles),
            format_define(self.format),
            ("WINDOWED", self.windowed.into()),
            ("SINKS", self.sinks.into()),
            ("WARPGROUPS", tiling.warpgroups.into()),
            ("BLOCK_THREADS", tiling.threads),
            ("BLOCK_QUERIES", tiling.queries),
            ("COLUMN_PARTS", tiling.column_parts),
            ("SLICE_TILES", tiling.slice_tiles),
            ("BUFFERS", tiling.buffers),
            ("RESIDENT_BLOCKS", tiling.resident_blocks),
        ];
        Source { file: "prefill/attend.cu", defines }
    }

    pub fn load(self, device: &Device) -> Result<Function, Error> {
        let tiling = Tiling::of(device.arch, self.tiles);
        let block = Block { threads: tiling.threads, shared_bytes: tiling.shared_bytes(self.tiles) };
        Function::load(device, &self.source(device.arch), c"attend", block)
    }
}

fn format_define(format: CacheFormat) -> (&'static str, usize) {
    match format {
        CacheFormat::Bf16 => ("Q8_CACHE", 0),
        CacheFormat::Q8 => ("Q8_CACHE", 1),
    }
}

fn append_source(tiles: usize, format: CacheFormat, projections: Element) -> Source {
    let defines = vec![("HEAD_TILES", tiles), format_define(format), projections_define(projections)];
    Source { file: "prefill/append.cu", defines }
}

pub fn load_append(
    device: &Device,
    tiles: usize,
    format: CacheFormat,
    projections: Element,
) -> Result<Function, Error> {
    // Two factors for each dimension of a query and a key.
    let block = Block { threads: ROW_THREADS, shared_bytes: 2 * 2 * tiles * TILE_DIMS * size_of::<f32>() };
    Function::load(device, &append_source(tiles, format, projections), c"append", block)
}

#[cfg(test)]
fn every_count_of_tiles() -> impl Iterator<Item = usize> {
    (1..=cache::MOST_NARROW_TILES).chain([soliton_graph::MAX_HEAD_DIM / TILE_DIMS])
}

/// Every size of head, with no option and with all.
#[cfg(test)]
pub fn variants(arch: Arch) -> Vec<Source> {
    let mut sources = Vec::new();
    for tiles in every_count_of_tiles() {
        sources.push(append_source(tiles, CacheFormat::Bf16, Element::Bf16));
        sources.push(append_source(tiles, CacheFormat::Q8, Element::F32));
        sources.push(Variant { tiles, format: CacheFormat::Bf16, windowed: false, sinks: false }.source(arch));
        sources.push(Variant { tiles, format: CacheFormat::Q8, windowed: true, sinks: true }.source(arch));
    }
    sources
}

impl Pass<'_> {
    /// With no `layer`, it has no pages.
    fn paged(&self, layer: Option<KvLayerId>, heads: Heads) -> params::Paged {
        let mut paged = params::Paged {
            pages: 0,
            layer_offset: 0,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            dim: heads.dim as u32,
            position: self.sequence.position as u32,
        };
        if let Some(layer) = layer {
            let site = self.program.cache_layout.layer(layer);
            paged.pages = self.sequence.page_tables + site.group as u64 * self.sequence.table_bytes;
            paged.layer_offset = site.offset as u64;
        }
        paged
    }

    pub fn append(&self, rope: &Rope, queries: BufferId) -> Result<(), Error> {
        let (query_gain, query_eps) = self.gain_and_eps(rope.query_norm);
        let mut append = params::Append {
            cache: self.paged(rope.append.map(|kv| kv.layer), rope.heads),
            qkv: self.matrix(rope.qkv),
            queries: self.matrix(queries),
            query_gain,
            query_eps,
            ..Default::default()
        };
        let RopePosition { base, cell } = self.pictures.rope_position(self.sequence.position - self.sequence.rope_lag);
        append.rope_base = base as u32;
        if let Some((grid, cell)) = cell {
            append.grid_columns = grid.columns as u32;
            append.grid_sections = grid.sections.map(|count| count as u32);
            append.first_cell = cell as u64;
        }
        if let Some(id) = rope.rotary {
            let rotary = &self.program.plan.graph.rotaries()[id.index()];
            append.frequencies = self.weights.frequencies(id);
            append.pairs = rotary.frequencies.len() as u32;
            append.scale = rotary.scale;
        }
        if let Some(kv) = rope.append {
            (append.key_gain, append.key_eps) = self.gain_and_eps(kv.key_norm);
            append.norms_values = kv.value_norm.is_some().into();
            append.value_eps = kv.value_norm.unwrap_or(0.0);
            append.key_column = kv.key_column as u32;
            append.value_column = kv.value_column as u32;
        }
        let kernel = &self.program.kernels.append[&cache::head_tiles(rope.heads)];
        // SAFETY: see the module's comment.
        unsafe { kernel.launch_early(self.rows.len(), &append) }
    }

    pub fn attend(&self, spec: AttentionSpec, queries: BufferId, out: BufferId) -> Result<(), Error> {
        let device = &self.program.device;
        let variant = Variant::of(spec, self.program.plan.graph.cache_format());
        let rows = self.rows.len();
        let position = self.sequence.position;
        let horizon = Some(self.pictures.horizon(position)).filter(|&end| spec.window.is_some() && end > position + 1);
        // A longer window hides no more, and might not fit the kernel's integers.
        let context = horizon.unwrap_or(position + rows);
        let attend = params::Attend {
            cache: self.paged(Some(spec.layer), spec.heads),
            queries: self.matrix(queries),
            out: self.matrix(out),
            sinks: spec.sinks.map_or(0, |sinks| self.weights.address(sinks)),
            rows: rows as u32,
            scale: spec.scale,
            window: spec.window.map_or(context, |window| window.min(context)) as u32,
            sms: device.info.sms as u32,
            horizon: horizon.unwrap_or(0) as u64,
        };
        let block_queries = Tiling::of(device.arch, variant.tiles).queries;
        let blocks = (rows * spec.heads.group()).div_ceil(block_queries) * spec.heads.kv;
        // SAFETY: see the module's comment.
        unsafe { self.program.kernels.attend[&variant].launch_early(blocks, &attend) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::PORTABLE_SHARED_BYTES;

    #[test]
    fn attention_fits_each_card_at_every_head_size() {
        let hopper = |forced| Arch::new(90, 227 * 1024, forced);
        for arch in [Arch::new(86, PORTABLE_SHARED_BYTES, false), hopper(false), hopper(true)] {
            for tiles in every_count_of_tiles() {
                assert!(Tiling::of(arch, tiles).shared_bytes(tiles) <= arch.shared_bytes, "{tiles} tiles on {arch:?}");
            }
        }
    }
}
