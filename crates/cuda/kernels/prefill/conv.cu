// The causal convolution before the delta rule, and the norm after it.
#include "prefill/params.cuh"

constexpr u32 MAX_TAPS = 4;
constexpr u32 RUN_ROWS = 16;

// Only a chunk's first run needs the history, so its thread also writes the new one.
extern "C" __global__ void __launch_bounds__(Extent::THREADS) conv(const Conv p) {
  constexpr u32 BEFORE = MAX_TAPS - 1;
  u32 run, column;
  if (!p.extent.locate<4>(run, column)) return;
  const u32 first = run * RUN_ROWS;
  auto history = [&](u32 position) { return reinterpret_cast<float4*>(p.history.row(position % MAX_TAPS) + column); };
  auto input = [&](u32 row) { return load_four(p.input.row(row) + column); };

  float4 x[BEFORE + RUN_ROWS];
#pragma unroll
  for (u32 i = 0; i < RUN_ROWS; i++) x[BEFORE + i] = input(min(first + i, p.rows - 1));
#pragma unroll
  for (u32 back = 1; back <= BEFORE; back++)
    x[BEFORE - back] = run ? input(first - back) : back <= p.position ? *history(p.position - back) : float4{};

  // By how many rows back each applies.
  float4 weights[MAX_TAPS];
#pragma unroll
  for (u32 back = 0; back < MAX_TAPS; back++) {
    auto tap = [&](u32 channel) {
      return back < p.taps && channel < p.channels ? p.weights[(channel + 1) * p.taps - 1 - back] : 0.f;
    };
    weights[back] = {tap(column), tap(column + 1), tap(column + 2), tap(column + 3)};
  }

#pragma unroll
  for (u32 i = 0; i < RUN_ROWS; i++) {
    float4 sum = {};
#pragma unroll
    for (u32 back = 0; back < MAX_TAPS; back++) {
      float4 w = weights[back], v = x[BEFORE + i - back];
      sum = {fmaf(w.x, v.x, sum.x), fmaf(w.y, v.y, sum.y), fmaf(w.z, v.z, sum.z), fmaf(w.w, v.w, sum.w)};
    }
    if (first + i < p.rows)
      *reinterpret_cast<float4*>(p.out.row(first + i) + column) = {silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)};
  }
  // At most one of the run's rows ends a page, and then the history's rows lie in order.
  const u32 until_end = SNAPSHOT_GRID - (p.position + first) % SNAPSHOT_GRID;
  const bool ends_page = until_end <= min(RUN_ROWS, p.rows - first);
  if (float* snapshot = ends_page ? snapshot_at(p.snapshots, p.position + first + until_end) : nullptr) {
#pragma unroll
    for (u32 i = 0; i < BEFORE + RUN_ROWS; i++) {
      const u32 row = i + 1 - until_end;
      if (row < MAX_TAPS) *reinterpret_cast<float4*>(snapshot + row * p.history.pitch + column) = x[i];
    }
  }
  if (run == 0)
    for (u32 row = p.rows - min(p.rows, MAX_TAPS); row < p.rows; row++) *history(p.position + row) = input(row);
}

// A warp for each head of each row.
extern "C" __global__ void __launch_bounds__(Extent::THREADS) gated_norm(const GatedNorm p) {
  constexpr u32 EACH = 256 / 32;
  const u32 index = blockIdx.x * (Extent::THREADS / 32) + warp_id();
  const u32 row = index / p.heads;
  const u32 start = index % p.heads * p.dim;
  if (row >= p.rows) return;
  float x[EACH], gate[EACH], squares = 0.f;
#pragma unroll
  for (u32 i = 0; i < EACH; i++) {
    u32 d = 32 * i + lane_id();
    x[i] = d < p.dim ? p.input.row(row)[start + d] : 0.f;
    gate[i] = d < p.dim ? p.gates.row(row)[start + d] : 0.f;
  }
#pragma unroll
  for (u32 i = 0; i < EACH; i++) squares = fmaf(x[i], x[i], squares);
  const float scale = rsqrtf(__fdividef(warp_sum(squares), float(p.dim)) + p.eps);
  bf16* out = p.out.row(row) + start;
#pragma unroll
  for (u32 i = 0; i < EACH; i++) {
    u32 d = 32 * i + lane_id();
    if (d < p.dim) out[d] = to_bf16(x[i] * scale * p.gain[d] * silu(gate[i]));
  }
  const u32 width = p.heads * p.dim;
  if (start + p.dim == width && width + lane_id() < div_up(width, PIECE) * PIECE) out[p.dim + lane_id()] = 0;
}
