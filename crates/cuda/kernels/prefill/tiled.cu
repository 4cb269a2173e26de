// The tiled product: a block multiplies TILE_ROWS rows by 16 of a matrix's rows for each of its warps, which it reads
// as they are stored and decodes in registers.
//
// An output is one chain of products in order of depth, so its bits do not depend on the tile, or on what else is in
// it.
#include "activation.cuh"
#include "prefill/tiled/weights.cuh"

constexpr u32 OCTETS = TILE_ROWS / 8;
using Sums = float[OCTETS][4];

// The units that are decoded together, while the products of those before them run.
constexpr u32 BATCH = TILE_ROWS <= 64 ? 4 : WARPGROUPS && RESIDENT_BLOCKS > 1 ? 1 : 2;
static_assert(STAGE_UNITS % BATCH == 0, "a batch lies in one stage");

// Where the products find a stage.
#if WARPGROUPS
struct Stage {
  u64 start = 0;
  // The maximum tells the compiler that the warp has one value, which then stays in uniform registers.
  DEVICE void set(const char* at) {
    start = describe_tile(at);
    start = start >> 32 << 32 | warp_max(u32(start));
  }
  DEVICE u64 at(u32 offset) const { return start + offset / 16; }
};
#else
struct Stage {
  const char* start = nullptr;
  DEVICE void set(const char* at) { start = at; }
  DEVICE const char* at(u32 offset) const { return start + offset; }
};
#endif

// `unit` counts from the stage's first.
DEVICE void multiply(Sums& sums, uint4 (&weights)[BATCH][2], Stage stage, u32 unit) {
#if WARPGROUPS
#pragma unroll
  for (u32 i = 0; i < 2 * BATCH; i++) pin(weights[i / 2][i % 2]);
  fence_products();
#pragma unroll
  for (u32 i = 0; i < 2 * BATCH; i++) {
    const u32 half = 2 * unit + i;
    group_mma_by_rows(sums, weights[i / 2][i % 2], stage.at(half / 4 * SLICE_BYTES + half % 4 * 32));
  }
  commit_products();
  wait_products<1>();
#else
#pragma unroll
  for (u32 i = 0; i < BATCH; i++) {
    const u32 piece = (unit + i) % SLICE_UNITS * 4 + lane_id() / 8;
    const char* first = stage.at((unit + i) / SLICE_UNITS * SLICE_BYTES + piece_in_slice(lane_id() % 8, piece));
#pragma unroll
    for (u32 octet = 0; octet < OCTETS; octet++) {
      const uint4 x = load_matrices(first + 8 * octet * LINE_BYTES);
      mma(sums[octet], weights[i][0], x.x, x.y);
      mma(sums[octet], weights[i][1], x.z, x.w);
    }
  }
#endif
}

// The warp's groups start at `group` of the part: two neighbours, or a gate's and an up's.
template <class F>
DEVICE void multiply_all(Sums& sums, const Tiled& p, const TiledPart& part, u32 group, u32 tile) {
  const u32 last = part.groups - 1;
  Weights<F> weights{{{part.weight, min(group, last)}, {p.gates ? p.ups : part.weight, min(group + !p.gates, last)}},
                     p.depth,
                     p.warp_bytes};
  weights.start();
  await_earlier_kernels();
  const u32 blobs = div_up(p.depth, BLOB_COLUMNS);
  const u32 stages = blobs * (8 / STAGE_UNITS);
  Inputs inputs{p.arranged + u64(tile) * stages * STAGE_BYTES, stages};
  inputs.start();
  weights.enter(0);
#pragma unroll 1
  for (u32 blob = 0; blob < blobs; blob++) {
    Stage stage;
#pragma unroll
    for (u32 unit = 0; unit < 8; unit += BATCH) {
      uint4 fragments[BATCH][2];
      weights.fragments(blob, unit, fragments);
      if (unit % STAGE_UNITS == 0) stage.set(inputs.enter());
      multiply(sums, fragments, stage, unit % STAGE_UNITS);
      if (unit % STAGE_UNITS == 0) inputs.leave_previous();
    }
  }
#if WARPGROUPS
  wait_products<0>();
  pin(sums);
#endif
}

// The sums pass through shared memory, a row of them for each row of the tile, so that they leave in whole pieces.
constexpr u32 SUMS_PITCH = 16 * BLOCK_WARPS + 4;

DEVICE float* parked(u32 row) { return reinterpret_cast<float*>(dynamic_shared() + INPUTS_AT) + row * SUMS_PITCH; }

DEVICE void park(const Sums& sums, float scale) {
  float* first = parked(lane_id() % 4 * 2) + 16 * warp_id() + lane_id() / 4;
#pragma unroll
  for (u32 i = 0; i < 4 * OCTETS; i++)
    first[(i / 4 * 8 + i % 2) * SUMS_PITCH + i / 2 % 2 * 8] = sums[i / 4][i % 4] * scale;
}

// `first` is the block's first group in its part, and `top` its first row.
template <class T>
DEVICE void store_sums(const Tiled& p, const TiledPart& part, u32 first, u32 top) {
  constexpr u32 ACROSS = 2 * BLOCK_WARPS, DOWN = THREADS / ACROSS,
                AT_ONCE = TILE_ROWS / DOWN < 8 ? TILE_ROWS / DOWN : 8;
  const u32 group = thread_id() % ACROSS;
  const u32 rows = first + group < part.groups ? min(p.rows - top, TILE_ROWS) : 0;
  T* out = static_cast<T*>(p.out.data) + top * p.out.pitch + part.column + 8 * (first + group);
#pragma unroll 1
  for (u32 row = thread_id() / ACROSS; row < rows; row += AT_ONCE * DOWN) {
    Piece old[AT_ONCE] = {};
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++)
      if (sizeof(T) == 4 && p.accumulates && row + i * DOWN < rows)
        old[i] = load_piece(out + (row + i * DOWN) * p.out.pitch);
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      Piece x = load_piece(parked(row + i * DOWN) + 8 * group);
#pragma unroll
      for (u32 j = 0; j < PIECE && sizeof(T) == 4; j++) x.at[j] = p.accumulates ? x.at[j] + old[i].at[j] : x.at[j];
      if (row + i * DOWN < rows) store_piece(out + (row + i * DOWN) * p.out.pitch, x);
    }
  }
}

// Gates and ups are rounded as if they had been stored, so the bits are those of the `glu` kernel.
DEVICE void store_gated(const Tiled& p, const TiledPart& part, const Sums& sums, float scale, u32 first, u32 top) {
  constexpr u32 PITCH = 8 * BLOCK_WARPS + 8;
  bf16* tile = reinterpret_cast<bf16*>(parked(0));
  bf16* own = tile + lane_id() % 4 * 2 * PITCH + 8 * warp_id() + lane_id() / 4;
#pragma unroll
  for (u32 i = 0; i < 2 * OCTETS; i++) {
    float gate = sums[i / 2][i % 2] * scale, up = sums[i / 2][2 + i % 2] * scale;
    if (sizeof(Projected) == sizeof(bf16)) {
      const u32 stored = pack_bf16(gate, up);
      gate = low_bf16(stored);
      up = high_bf16(stored);
    }
    own[(i / 2 * 8 + i % 2) * PITCH] = to_bf16(activate<Activation(GLU_ACTIVATION)>(gate, up));
  }
  __syncthreads();
  const u32 group = thread_id() % BLOCK_WARPS;
  const u32 rows = first + group < part.groups ? p.rows - top : 0;
  bf16* out = static_cast<bf16*>(p.out.data) + top * p.out.pitch + 8 * (first + group);
#pragma unroll
  for (u32 i = 0; i < TILE_ROWS / 32; i++) {
    const u32 row = 32 * i + thread_id() / BLOCK_WARPS;
    const uint4 piece = *reinterpret_cast<const uint4*>(tile + row * PITCH + 8 * group);
    if (row < rows) *reinterpret_cast<uint4*>(out + row * p.out.pitch) = piece;
  }
}

// Blocks that run together share their weights: a part's blocks take all the tiles of some columns, and then the next.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) tiled(const Tiled p) {
  const u32 tiles = div_up(p.rows, TILE_ROWS);
  const u32 tile = blockIdx.x % tiles;
  const u32 across = blockIdx.x / tiles;
  TiledPart part = p.parts[0];
#pragma unroll
  for (u32 i = 1; i < sizeof(p.parts) / sizeof(part); i++)
    if (across >= p.parts[i].first_block) part = p.parts[i];
  const u32 warp_groups = p.gates ? 1 : 2;
  const u32 first = (across - part.first_block) * BLOCK_WARPS * warp_groups;

  Sums sums = {};
  float scale = 1.f;
  with_format(part.weight.format, [&](auto format) {
    multiply_all<decltype(format)>(sums, p, part, first + warp_id() * warp_groups, tile);
    scale = Reader<decltype(format)>::SCALE;
  });
  __syncthreads();
  if (p.gates) return store_gated(p, part, sums, scale, first, tile * TILE_ROWS);
  park(sums, scale);
  __syncthreads();
  if (p.in_f32) return store_sums<float>(p, part, first, tile * TILE_ROWS);
  store_sums<bf16>(p, part, first, tile * TILE_ROWS);
}
