// From the output rows' logits to their tokens.
#include "prefill/params.cuh"
#include "sample.cuh"

DEVICE Summary* summaries_of(const Commit& p, u32 row) { return reinterpret_cast<Summary*>(p.summaries.row(row)); }

// A warp for each segment; a block stays within one row.
extern "C" __global__ void __launch_bounds__(PICKERS) scan_rows(const Commit p) {
  constexpr u32 WARPS = PICKERS / 32;
  const u32 segments = div_up(p.vocab, SEGMENT);
  const u32 blocks = div_up(segments, WARPS);
  const u32 row = blockIdx.x / blocks;
  const u32 segment = blockIdx.x % blocks * WARPS + warp_id();
  if (segment >= segments) return;
  float x[8];
  load_segment(p.logits.row(row), p.vocab, segment * SEGMENT + lane_id() * 8, x);
  scan_segment(p.logits.row(row), x, p.vocab, segment, p.choices[row], p.position + row, summaries_of(p, row));
}

static_assert(sizeof(PickSpace) <= 2048, "the host gives a block this much shared memory");

// A block for each row.
extern "C" __global__ void __launch_bounds__(PICKERS) pick_rows(const Commit p) {
  u32 row = blockIdx.x;
  PickSpace& space = *reinterpret_cast<PickSpace*>(dynamic_shared());
  Picked sampled = pick(p.logits.row(row), p.vocab, summaries_of(p, row), p.choices[row], p.position + row, space);
  if (threadIdx.x == 0) p.picked[row] = sampled;
}

constexpr u32 RANK_THREADS = 1024;

// Larger for a larger logit, and among equals for a lower id. It is never 0.
DEVICE u64 rank_of(float logit, u32 token) {
  const u32 bits = __float_as_uint(logit + 0.0f);  // -0 is 0
  return u64(bits ^ (bits >> 31 ? ~0u : 1u << 31)) << 32 | ~token;
}

// The highest rank under `limit` among this thread's tokens, or 0 if there is none.
DEVICE u64 best_rank(const float* logits, u32 vocab, u64 limit) {
  u64 best = 0;
#pragma unroll 16
  for (u32 token = threadIdx.x; token < vocab; token += RANK_THREADS) {
    const u64 rank = rank_of(logits[token], token);
    if (rank < limit && rank > best) best = rank;
  }
  return best;
}

// A block for each row. Each round takes the best of the threads' best, and its thread finds its next.
extern "C" __global__ void __launch_bounds__(RANK_THREADS) rank_rows(const Rank p) {
  static_assert(RANK_THREADS == 32 * 32, "a lane reads each warp's best");
  u64* warp_bests = reinterpret_cast<u64*>(dynamic_shared());
  const float* logits = p.logits.row(blockIdx.x);
  Picked* ranked = p.ranked + blockIdx.x * (1 + p.count);
  if (threadIdx.x == 0) {
    const u32 token = p.picked[blockIdx.x].token;
    ranked[0] = Picked{token, logits[token]};
  }
  const auto warp_best = [](u64 rank) {
    for (int step = 16; step; step /= 2) {
      const u64 other = __shfl_xor_sync(FULL_WARP, rank, step);
      if (other > rank) rank = other;
    }
    return rank;
  };
  u64 own = best_rank(logits, p.vocab, ~u64(0));
  for (u32 place = 1; place <= p.count; place++) {
    const u64 in_warp = warp_best(own);
    if (lane_id() == 0) warp_bests[warp_id()] = in_warp;
    __syncthreads();
    const u64 best = warp_best(warp_bests[lane_id()]);
    if (own == best && best != 0) {
      const u32 token = ~u32(best);
      ranked[place] = Picked{token, logits[token]};
      own = best_rank(logits, p.vocab, best);
    }
    __syncthreads();
  }
}
