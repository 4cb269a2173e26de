// An adapter's two products, for the rows of a chunk and one weight.
#include "lora.cuh"
#include "prefill/params.cuh"

constexpr u32 WARPS = Extent::THREADS / 32;

// A block takes one share of a few rows, a row for each warp, so that they meet the same factors in L1.
extern "C" __global__ void __launch_bounds__(Extent::THREADS) shrink_rows(const Shrink p) {
  const u32 share = blockIdx.x % SHRINK_SHARES;
  const u32 row = blockIdx.x / SHRINK_SHARES * WARPS + warp_id();
  if (row >= p.extent.rows) return;
  const LoraFactors factors = find_factors(p.table, u32(p.slot));
  const uint4* x = reinterpret_cast<const uint4*>(p.input.row(row));
  float* out = p.out.row(row);
  if (share == 0 && lane_id() == 0) leave_note(out, factors);
#pragma unroll 1
  for (u32 quad = share; quad < factors.quads; quad += SHRINK_SHARES) {
    float sums[4] = {};
    shrink_quad<32>(sums, factors.a, quad, p.extent.pieces, lane_id(), [&](u32 piece) { return x[piece]; });
    const float4 total = {warp_sum(sums[0]), warp_sum(sums[1]), warp_sum(sums[2]), warp_sum(sums[3])};
    if (lane_id() == 0) *reinterpret_cast<float4*>(out + word_of_quad(quad)) = total;
  }
}

extern "C" __global__ void __launch_bounds__(Extent::THREADS) expand_rows(const Expand p) {
  u32 row, column;
  if (!p.extent.locate<4>(row, column)) return;
  float4* out = reinterpret_cast<float4*>(p.out.row(row) + column);
  const float4 old = *out;
  float sums[4] = {old.x, old.y, old.z, old.w};
  expand<4>(sums, p.shrunk.row(row), column);
  *out = {sums[0], sums[1], sums[2], sums[3]};
}
