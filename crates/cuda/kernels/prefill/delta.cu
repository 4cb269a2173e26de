// The gated delta rule over a chunk, in blocks of rows that end on the grid of pages.
//
// In a block, let D[i][j] be the decay from row j to row i, d[i] the decay from before the block, and S the state
// there. The rule's changes U then solve a triangular system, and
//
//   T = (I + strictly lower(beta K K' * D))^-1 beta      P = lower(Q K' * D)
//   U = T (V - d K S)      out = d Q S + P U      next S = d[last] S + K' (D[last] U)
//
// T and P do not depend on S, so delta_prepare makes them for all blocks at once. delta_scan then takes the blocks in
// order. The state, the sums and the solve are f32. Products have f16 inputs, which round an eighth as much as bf16:
// keys, queries, T and P are near 1 or below, and a value past f16's range ends in NaN. HEAD_TILES counts a key's
// tiles.
#include "prefill/params.cuh"
#include "prefill/tiles.cuh"

constexpr u32 THREADS = 128;
constexpr u32 ROWS = PAGE_POSITIONS;

// One block of one value head, from the first kernel to the second. Rows past the block's end are zero.
struct __align__(16) Record {
  char keys[HEAD_TILES * TILE_BYTES], queries[HEAD_TILES * TILE_BYTES];
  char solve[TILE_BYTES], mix[TILE_BYTES];  // T and P
  float from_start[ROWS], to_end[ROWS];     // d and D[last]
};
static_assert(sizeof(Record) == RECORD_BYTES, "the host sizes records as the kernels do");

// A block's rows end where the next one's begin.
DEVICE u32 first_row(const Delta& p, u32 block) { return block ? min(block * ROWS - p.position % ROWS, p.rows) : 0; }

// A thread's share of 16 rows by COLUMNS, as fragments of mma's c; and where each of its numbers lies.
template <u32 COLUMNS>
using Band = float[COLUMNS / 8][4];
DEVICE u32 band_row(u32 i) { return lane_id() / 4 + i / 2 * 8; }
DEVICE u32 band_column(u32 n, u32 i) { return 8 * n + lane_id() % 4 * 2 + i % 2; }

// ---- All blocks at once

struct Preparation {
  Record record;
  float lower[ROWS][ROWS + 4];  // beta K K' * D
  float log_decay[ROWS];        // log2 of d
  float beta[ROWS];
};
static_assert(sizeof(Preparation) == PREPARE_BYTES, "the host gives a block this much shared memory");

DEVICE void put(char* tile, u32 row, u32 column, float x) {
  *reinterpret_cast<u16*>(tile + element_offset(row, column)) = u16(pack_f16(x, 0.f));
}

// Puts this warp's 16 rows of one head into tiles, each with the length `scale`.
DEVICE void normalise(const float* head, u64 pitch, u32 count, u32 dim, float scale, char* tiles) {
  constexpr u32 AT_ONCE = 8;
#pragma unroll 1
  for (u32 first = 16 * warp_id(); first < 16 * warp_id() + 16; first += AT_ONCE) {
    float x[AT_ONCE][2 * HEAD_TILES];
#pragma unroll
    for (u32 row = 0; row < AT_ONCE; row++)
#pragma unroll
      for (u32 i = 0; i < 2 * HEAD_TILES; i++) {
        u32 d = i / 2 * TILE_DIMS + 2 * lane_id() + i % 2;
        x[row][i] = first + row < count && d < dim ? head[(first + row) * pitch + d] : 0.f;
      }
#pragma unroll
    for (u32 row = 0; row < AT_ONCE; row++) {
      float squares = 0.f;
#pragma unroll
      for (u32 i = 0; i < 2 * HEAD_TILES; i++) squares = fmaf(x[row][i], x[row][i], squares);
      float factor = scale * rsqrtf(warp_sum(squares) + 1e-6f);
#pragma unroll
      for (u32 tile = 0; tile < HEAD_TILES; tile++)
        *reinterpret_cast<u32*>(tiles + tile * TILE_BYTES + element_offset(first + row, 2 * lane_id())) =
            pack_f16(x[row][2 * tile] * factor, x[row][2 * tile + 1] * factor);
    }
  }
}

// For one warp, whose lanes take two rows each.
DEVICE void find_decays(const Delta& p, u32 head, u32 first, u32 count, Preparation& s) {
  // A row that decays faster forgets everything anyway, and would leave the running sum no bits for later rows.
  constexpr float FASTEST = -40.f;
  const float rate = -LOG2_E * expf(p.log_rate[head]);
  float own[2];
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    u32 row = 2 * lane_id() + i;
    u32 at = first + min(row, count - 1);
    float step = p.a.row(at)[head] + p.step_bias[head];
    float log_decay = rate * (fmaxf(step, 0.f) + log1pf(expf(-fabsf(step))));
    own[i] = row >= count ? 0.f : log_decay < FASTEST ? FASTEST : log_decay;
    s.beta[row] = row >= count ? 0.f : sigmoid(p.b.row(at)[head]);
  }
  float sum = own[0] + own[1];
#pragma unroll
  for (u32 step = 1; step < 32; step *= 2) {
    float before = __shfl_up_sync(FULL_WARP, sum, step);
    if (lane_id() >= step) sum += before;
  }
  const float total = __shfl_sync(FULL_WARP, sum, 31);
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    u32 row = 2 * lane_id() + i;
    s.log_decay[row] = i ? sum : sum - own[1];
    s.record.from_start[row] = fast_exp2(s.log_decay[row]);
    s.record.to_end[row] = fast_exp2(total - s.log_decay[row]);
  }
}

// This warp's 16 rows of P, and of the system's matrix.
DEVICE void compare_rows(Preparation& s) {
  Band<ROWS> kk = {}, qk = {};
#pragma unroll
  for (u32 step = 0; step < PADDED_DIM / 16; step++) {
    uint4 k = load_matrices(square(s.record.keys, TILE_BYTES, 16 * warp_id(), step, a_lane()));
    uint4 q = load_matrices(square(s.record.queries, TILE_BYTES, 16 * warp_id(), step, a_lane()));
#pragma unroll
    for (u32 n = 0; n < ROWS / 16; n++) {
      uint4 b = load_matrices(square(s.record.keys, TILE_BYTES, 16 * n, step, b_lane()));
      mma_f16(kk[2 * n], k, b.x, b.y);
      mma_f16(kk[2 * n + 1], k, b.z, b.w);
      mma_f16(qk[2 * n], q, b.x, b.y);
      mma_f16(qk[2 * n + 1], q, b.z, b.w);
    }
  }
#pragma unroll
  for (u32 n = 0; n < ROWS / 8; n++)
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      u32 row = 16 * warp_id() + band_row(i);
      u32 column = band_column(n, i);
      float decay = column <= row ? fast_exp2(s.log_decay[row] - s.log_decay[column]) : 0.f;
      s.lower[row][column] = s.beta[row] * decay * kk[n][i];
      put(s.record.mix, row, column, decay * qk[n][i]);
    }
}

// One column of T, by forward substitution. It reads only what lies below the diagonal.
DEVICE void solve_column(Preparation& s, u32 column) {
  float x[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    float sums[2] = {row == column ? s.beta[row] : 0.f, 0.f};
#pragma unroll
    for (u32 j = 0; j < ROWS; j++)
      if (j < row) sums[j % 2] = fmaf(-s.lower[row][j], x[j], sums[j % 2]);
    x[row] = sums[0] + sums[1];
    put(s.record.solve, row, column, x[row]);
  }
}

// A block of threads for each record.
extern "C" __global__ void __launch_bounds__(THREADS) delta_prepare(const Delta p) {
  Preparation& s = *reinterpret_cast<Preparation*>(dynamic_shared());
  const u32 block = blockIdx.x / p.value_heads;
  const u32 head = blockIdx.x % p.value_heads;
  const u32 first = first_row(p, block);
  const u32 count = first_row(p, block + 1) - first;
  const float* query = p.qkv.row(first) + head / p.key_divisor % p.key_heads * p.key_dim;
  if (warp_id() == 0) find_decays(p, head, first, count, s);
  normalise(query, p.qkv.pitch, count, p.key_dim, rsqrtf(float(p.key_dim)), s.record.queries);
  normalise(query + p.key_heads * p.key_dim, p.qkv.pitch, count, p.key_dim, 1.f, s.record.keys);
  __syncthreads();
  compare_rows(s);
  __syncthreads();
  if (threadIdx.x < ROWS) solve_column(s, threadIdx.x);
  __syncthreads();
#pragma unroll 4
  for (u32 i = threadIdx.x; i < sizeof(Record) / 16; i += THREADS)
    reinterpret_cast<uint4*>(p.records + blockIdx.x)[i] = reinterpret_cast<const uint4*>(&s.record)[i];
}

// ---- The blocks in order
//
// A warp keeps 16 value dimensions of the state in registers. All its matrices are transposed, with a row for
// each of those dimensions, so one product's sums are the next one's operand and warps exchange nothing.

// out += x * tiles'. If the tiles are LOWER triangular, their squares of zeros are skipped.
template <u32 DEPTH, bool LOWER>
DEVICE void multiply(const Band<DEPTH>& x, const char* tiles, Band<ROWS>& out) {
#pragma unroll
  for (u32 step = 0; step < DEPTH / 16; step++) {
    uint4 a = as_operand<pack_f16>(x[2 * step], x[2 * step + 1]);
#pragma unroll
    for (u32 n = 0; n < ROWS / 16; n++) {
      if (LOWER && n < step) continue;
      uint4 b = load_matrices(square(tiles, TILE_BYTES, 16 * n, step, b_lane()));
      mma_f16(out[2 * n], a, b.x, b.y);
      mma_f16(out[2 * n + 1], a, b.z, b.w);
    }
  }
}

// Calls visit(number, value dimension within the warp's, column) for this thread's share.
template <u32 COLUMNS, class Visit>
DEVICE void each(Band<COLUMNS>& band, Visit visit) {
#pragma unroll
  for (u32 n = 0; n < COLUMNS / 8; n++)
#pragma unroll
    for (u32 i = 0; i < 4; i++) visit(band[n][i], band_row(i), band_column(n, i));
}

// `column` is the warp's first among all value heads' dimensions, and `dims` of its 16 exist.
DEVICE void advance(const Delta& p, const Record& r, u32 block, u32 column, u32 dims, Band<PADDED_DIM>& state) {
  const u32 first = first_row(p, block);
  const u32 count = first_row(p, block + 1) - first;
  const float* values = p.qkv.row(first) + 2 * p.key_heads * p.key_dim + column;
  float* to = p.out.row(first) + column;
  const u32 value_pitch = u32(p.qkv.pitch);
  const u32 out_pitch = u32(p.out.pitch);

  Band<ROWS> errors, recalled = {}, changes = {}, out = {};
  each<ROWS>(errors,
             [&](float& x, u32 d, u32 row) { x = d < dims && row < count ? values[row * value_pitch + d] : 0.f; });
  multiply<PADDED_DIM, false>(state, r.keys, recalled);
#pragma unroll
  for (u32 n = 0; n < ROWS / 8; n++)
#pragma unroll
    for (u32 i = 0; i < 4; i++) errors[n][i] = fmaf(-r.from_start[band_column(n, i)], recalled[n][i], errors[n][i]);
  multiply<ROWS, true>(errors, r.solve, changes);

  multiply<PADDED_DIM, false>(state, r.queries, out);
  each<ROWS>(out, [&](float& x, u32, u32 row) { x *= r.from_start[row]; });
  multiply<ROWS, true>(changes, r.mix, out);
  each<ROWS>(out, [&](float& x, u32 d, u32 row) {
    if (d < dims && row < count) to[row * out_pitch + d] = x;
  });

  const float decay = r.from_start[ROWS - 1];
  each<PADDED_DIM>(state, [&](float& x, u32, u32) { x *= decay; });
  each<ROWS>(changes, [&](float& x, u32, u32 row) { x *= r.to_end[row]; });
#pragma unroll
  for (u32 k = 0; k < ROWS / 16; k++) {
    uint4 a = as_operand<pack_f16>(changes[2 * k], changes[2 * k + 1]);
#pragma unroll
    for (u32 step = 0; step < PADDED_DIM / 16; step++) {
      uint4 b = load_matrices_transposed(square(r.keys, TILE_BYTES, 16 * k, step, a_lane()));
      mma_f16(state[2 * step], a, b.x, b.y);
      mma_f16(state[2 * step + 1], a, b.z, b.w);
    }
  }
}

// A block of threads for each 64 dimensions of each value head. Shared memory holds STAGES records: 1 or 2.
extern "C" __global__ void __launch_bounds__(THREADS) delta_scan(const Delta p) {
  Record* const stages = reinterpret_cast<Record*>(dynamic_shared());
  const u32 head = blockIdx.x % p.value_heads;
  const u32 first_dim = blockIdx.x / p.value_heads * 64 + 16 * warp_id();
  const u32 column = head * p.value_dim + first_dim;
  const u32 dims = p.value_dim - min(first_dim, p.value_dim);
  auto fetch = [&](u32 block) {
    if (block >= p.blocks) return;
    const char* from = reinterpret_cast<const char*>(p.records + block * p.value_heads + head);
#pragma unroll 4
    for (u32 at = 16 * threadIdx.x; at < sizeof(Record); at += 16 * THREADS)
      copy_async(reinterpret_cast<char*>(stages + block % STAGES) + at, from + at);
    commit_copies();
  };
  fetch(0);

  float* const memory = p.memory.row(column);
  const u32 pitch = u32(p.memory.pitch);
  Band<PADDED_DIM> state;
  each<PADDED_DIM>(
      state, [&](float& x, u32 d, u32 k) { x = p.position && d < dims && k < pitch ? memory[d * pitch + k] : 0.f; });
  auto store = [&](float* to) {
    each<PADDED_DIM>(state, [&](float& x, u32 d, u32 k) {
      if (d < dims && k < pitch) to[d * pitch + k] = x;
    });
  };
#pragma unroll 1
  for (u32 block = 0; block < p.blocks; block++) {
    float* const snapshot = snapshot_at(p.snapshots, p.position + first_row(p, block + 1));
    wait_copies<0>();
    __syncthreads();
    if (STAGES == 2) fetch(block + 1);
    if (dims) advance(p, stages[block % STAGES], block, column, dims, state);
    if (snapshot) store(snapshot + column * pitch);
    if (STAGES == 1) {
      __syncthreads();
      fetch(block + 1);
    }
  }
  store(memory);
}
