//! Packs bf16 matrices in 12 bits as they load. `kernels/quant/twelve.cuh` has the layout.

use soliton_graph::{Graph, TensorSource, WeightRole};
use soliton_plan::{COLUMN_GROUP, Error};

use crate::compile::Source;
use crate::device::Device;
use crate::function::{Block, Function};
use crate::memory::DeviceBuffer;
use crate::quant::{BLOB_COLUMNS, Packing, Rows};

/// From this width of the residual on, decode is bound by memory, and gains more than prefill loses.
const LEAST_WIDTH: usize = 2048;

/// Patched pieces that are not in their blobs go to pools of at least this many.
const POOL_PIECES: usize = 1 << 16;
const PIECE_BYTES: usize = 16;
pub const POOL_BYTES: usize = POOL_PIECES * PIECE_BYTES;

/// Whether a model's matrices take 12 bits. They can if it has no quantised matrix and no experts, and then they do as
/// `wanted`, or by default if it is wide. An MTP layer has no say: if it is quantised, it is decoded.
pub fn applies(graph: &Graph, source: &dyn TensorSource, wanted: Option<bool>) -> Result<bool, Error> {
    let mut wide = true;
    let matrices = graph.slots().map(|(_, spec)| spec).filter(|spec| spec.role == WeightRole::Matrix);
    for spec in matrices.filter(|spec| !graph.mtp_weights().contains(spec)) {
        if source.format(spec)?.is_quantised() {
            return Ok(false);
        }
        wide &= spec.rows.max(spec.columns) >= LEAST_WIDTH;
    }
    Ok(graph.expert_stacks().next().is_none() && wanted.unwrap_or(wide))
}

pub fn source() -> Source {
    Source { file: "quant/twelve.cu", defines: vec![("FORMATS", Packing::TWELVE.bit())] }
}

pub struct Packer {
    kernel: Function,
    /// How many pieces the last rows have brought the newest pool to, and how many of theirs are near.
    counts: DeviceBuffer,
    pools: Vec<DeviceBuffer>,
    /// Rows that may have found the newest pool full, and where they came from.
    unsettled: Option<(u64, Rows)>,
    used: u32,
    pieces: usize,
    patched_pieces: u64,
    device: Device,
}

impl Packer {
    pub fn new(device: &Device) -> Result<Self, Error> {
        let block = Block { threads: 256, shared_bytes: 64 };
        Ok(Self {
            kernel: Function::load(device, &source(), c"pack_twelve", block)?,
            counts: DeviceBuffer::zeroed(device, 2 * size_of::<u32>(), "loading weights")?,
            pools: vec![pool(device, POOL_PIECES)?],
            unsettled: None,
            used: 0,
            pieces: 0,
            patched_pieces: 0,
            device: device.clone(),
        })
    }

    /// Queues the packing of the bf16 rows at `from`, which are padded to whole pieces.
    ///
    /// # Safety
    /// Both are device memory of that shape, and stay as they are until [`Self::settle`].
    pub unsafe fn pack(&mut self, from: u64, rows: Rows) -> Result<(), Error> {
        let pool = self.pools.last().expect("there is always one");
        let pieces = rows.columns.div_ceil(8);
        let sizes = [pool.bytes() / PIECE_BYTES, rows.count, pieces, pieces * PIECE_BYTES].map(|size| size as u32);
        let [first, second] = bytemuck::cast(sizes);
        let parameter = [from, rows.weight.address, pool.address(), self.counts.address(), first, second];
        self.counts.write(0, &[self.used, 0])?;
        self.unsettled = Some((from, rows));
        let blobs = rows.count.div_ceil(COLUMN_GROUP) * rows.columns.div_ceil(BLOB_COLUMNS);
        // SAFETY: the parameter is `PackTwelve`; the rest is the caller's promise.
        unsafe { self.kernel.launch(blobs, &parameter) }
    }

    /// Waits for the last rows, and packs them again with a new pool if they filled theirs.
    pub fn settle(&mut self) -> Result<(), Error> {
        while let Some((from, rows)) = self.unsettled.take() {
            let [used, near] = self.counts.read::<[u32; 2]>(0, 1)?[0];
            let far = used - self.used;
            if used as usize * PIECE_BYTES <= self.pools.last().expect("there is always one").bytes() {
                self.used = used;
                self.pieces += rows.count * rows.columns.div_ceil(8);
                self.patched_pieces += u64::from(near + far);
            } else {
                self.pools.push(pool(&self.device, POOL_PIECES.max(far as usize))?);
                self.used = 0;
                // SAFETY: the promise that was made for these rows still holds.
                unsafe { self.pack(from, rows)? };
            }
        }
        Ok(())
    }

    /// The memory that the blobs point into.
    pub fn finish(mut self) -> Result<Vec<DeviceBuffer>, Error> {
        self.settle()?;
        let patched = 100.0 * self.patched_pieces as f64 / self.pieces.max(1) as f64;
        tracing::info!("holding the matrices in 12 bits, with {patched:.3}% of their pieces patched");
        Ok(self.pools)
    }
}

fn pool(device: &Device, pieces: usize) -> Result<DeviceBuffer, Error> {
    DeviceBuffer::zeroed(device, pieces * PIECE_BYTES, "the weights that do not fit in 12 bits")
}

#[cfg(test)]
mod tests {
    use soliton_conformance::Edited;
    use soliton_graph::{Format, RandomWeights, Scope, Tensor, WeightId, WeightSpec};

    use super::*;
    use crate::prefill::kernels::{Embed, Extent, Matrix, STREAMING, embed_source};
    use crate::{Options, Weights};

    /// In order, few are patched. Shuffled, most are, and they overflow the first pool.
    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn every_bf16_comes_back_from_twelve_bits() {
        const COLUMNS: usize = 520;
        const ROWS: usize = 1300;
        let value = |index: usize| (if index < 1 << 16 { index } else { index * 40503 }) as u16;
        let random = RandomWeights { seed: 1, format: Format::Bf16 };
        let source = Edited(&random, |_: &WeightSpec, _: &Tensor, data: &mut [u8]| {
            data.chunks_mut(2).enumerate().for_each(|(index, to)| to.copy_from_slice(&value(index).to_le_bytes()));
        });
        let mut graph = Graph::new();
        graph.embedding(Scope::root().get("embed"), ROWS, COLUMNS);
        let options = Options { twelve_bits: Some(true), ..Options::default() };
        let device = options.open().unwrap();
        let weights = Weights::load(&device, &graph, &source, &options).unwrap();
        assert_eq!((weights.packing(WeightId(0)), weights._patches.len()), (Packing::TWELVE, 2));

        let tokens = DeviceBuffer::from_slice(&device, &Vec::from_iter(0..ROWS as u32), "a test").unwrap();
        let out = DeviceBuffer::zeroed(&device, ROWS * COLUMNS * size_of::<f32>(), "a test").unwrap();
        let embed = Embed {
            table: weights.matrix(WeightId(0)),
            residual: Matrix { address: out.address(), pitch: COLUMNS as u64 },
            tokens: tokens.address(),
            extent: Extent::new(ROWS, COLUMNS),
        };
        let kernel = Function::load(&device, &embed_source(Packing::TWELVE), c"embed", STREAMING).unwrap();
        // SAFETY: the table, the tokens and the output have these shapes.
        unsafe { kernel.launch(embed.extent.blocks(), &embed).unwrap() };
        for (index, bits) in out.read::<u32>(0, ROWS * COLUMNS).unwrap().into_iter().enumerate() {
            assert_eq!(bits, u32::from(value(index)) << 16, "weight {index}");
        }
    }
}
