// One share of `a · x`, with each row's own adapter. The consumers divide the depth.
#pragma once
#include "megakernel/events.cuh"
#include "megakernel/linear/epilogue.cuh"

DEVICE bool run_shrink(const Context& c) {
  const Shrink& op = c.task.shrink;
  const u32 share = c.task.begin / SHARE_WORDS;
  auto factors_of = [&](u32 row) {
    return find_factors(c.params.rows[min(row, c.params.row_count - 1)].lora, op.slot);
  };
  LoraFactors factors = factors_of(c.task.row_begin);
  if (!await(c)) return false;
  u32 turn = 0;
#pragma unroll 1
  for (u32 row = c.task.row_begin; row < c.row_end(); row++) {
    if (row > c.task.row_begin) factors = factors_of(row);
    float* out = c.row_of<float>(op.out, row);
    if (share == 0 && thread_id() == 0) leave_note(out, factors);
#pragma unroll 1
    for (u32 quad = share; quad < factors.quads; quad += SHRINK_SHARES, turn ^= 1) {
      float sums[4] = {};
      auto input = [&](u32 piece) { return *reinterpret_cast<const uint4*>(c.input_at(op.input, row, 8 * piece)); };
      shrink_quad<CONSUMERS>(sums, factors.a, quad, div_up(op.depth, 8), thread_id(), input);
      const float scale = warp_id() ? 0.f : __shfl_sync(FULL_WARP, input_scales(c, op, row), row / 8);
      auto& space = shared().work.shrunk[turn];
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        const float sum = warp_sum(sums[i]);
        if (lane_id() == 0) space[warp_id()][i] = sum;
      }
      consumers_meet();
      float total = 0.f;
#pragma unroll
      for (u32 warp = 0; warp < WARPS; warp++) total += space[warp][lane_id() % 4];
      if (thread_id() < 4) out[word_of_quad(quad) + thread_id()] = total * scale;
    }
  }
  return true;
}
