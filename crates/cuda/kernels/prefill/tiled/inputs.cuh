// The inputs of a tiled product, which all of a block's warps share.
//
// `arrange` lays them out as the tensor cores read them from shared memory, so that a stage is one plain copy. A tile
// is TILE_ROWS rows, and its slices follow each other. A slice is 64 columns: a line of 128 bytes for each row, whose
// pieces are permuted as in cache.cuh.
#pragma once
#include "prefill/params.cuh"

constexpr u32 LINE_BYTES = 128;
constexpr u32 SLICE_UNITS = 2;

DEVICE u32 piece_in_slice(u32 row, u32 piece) { return row * LINE_BYTES + (piece ^ row % 8) * 16; }

// The four lanes of a row each have a piece. Lane j gets word j of each.
DEVICE uint4 transpose_pieces(uint4 v) {
  auto exchange = [](u32& low, u32& high, u32 step) {
    const bool upper = lane_id() & step;
    const u32 other = __shfl_xor_sync(FULL_WARP, upper ? low : high, step);
    low = upper ? other : low;
    high = upper ? high : other;
  };
  exchange(v.x, v.y, 1);
  exchange(v.z, v.w, 1);
  exchange(v.x, v.z, 2);
  exchange(v.y, v.w, 2);
  return v;
}

#ifdef TILE_ROWS
constexpr u32 THREADS = 32 * BLOCK_WARPS;
constexpr u32 SLICE_BYTES = TILE_ROWS * LINE_BYTES;
constexpr u32 STAGE_UNITS = STAGE_BYTES / SLICE_BYTES * SLICE_UNITS;

// Shared memory has the barriers, the inputs from a multiple of 1,024 bytes on, and then the weights.
constexpr u32 INPUTS_AT = 1024;
constexpr u32 WEIGHTS_AT = INPUTS_AT + STAGES * STAGE_BYTES;

// A ring of stages. With warpgroups, they do not wait for each other: the last warp to leave
// a stage fills it again.
struct Inputs {
  struct Barriers {
    u64 full[STAGES];
    u32 left[STAGES];
  };

  const char* from;
  u32 count;
  // The stages that have been entered, and the next one's slot and parity.
  u32 entered = 0, slot = 0, parity = 0;

  DEVICE static Barriers& barriers() { return *reinterpret_cast<Barriers*>(dynamic_shared()); }
  DEVICE static char* room(u32 slot) { return dynamic_shared() + INPUTS_AT + slot * STAGE_BYTES; }
  DEVICE u32 slot_before(u32 steps) const { return slot >= steps ? slot - steps : slot + STAGES - steps; }

  DEVICE const char* take() {
    while (!mbarrier_try(&barriers().full[slot], parity)) {
    }
    const char* stage = room(slot);
    entered++;
    parity ^= slot == STAGES - 1;
    slot = slot == STAGES - 1 ? 0 : slot + 1;
    return stage;
  }

#if WARPGROUPS
  DEVICE void fetch(u32 stage, u32 into) const {
    if (stage >= count) return;
    u64* full = &barriers().full[into];
    mbarrier_arrive_expecting(full, STAGE_BYTES);
    copy_bulk_and_keep(room(into), from + u64(stage) * STAGE_BYTES, STAGE_BYTES, full);
  }

  DEVICE void start() const {
    if (thread_id() == 0) {
      for (u32 stage = 0; stage < STAGES; stage++) {
        mbarrier_init(&barriers().full[stage], 1);
        barriers().left[stage] = 0;
      }
      fence_bulk_copies();
      for (u32 stage = 0; stage < STAGES; stage++) fetch(stage, stage);
    }
    __syncthreads();
  }

  DEVICE const char* enter() { return take(); }

  // Once the warp's products have ended for every stage but the one that it entered last.
  DEVICE void leave_previous() const {
    if (entered < 2) return;
    const u32 previous = slot_before(2);
    if (elect_one()) {
      if (atomicInc(&barriers().left[previous], BLOCK_WARPS - 1) == BLOCK_WARPS - 1)
        fetch(entered - 2 + STAGES, previous);
    }
    __syncwarp();
  }
#else
  DEVICE void fetch(u32 stage, u32 into) const {
    if (stage >= count) return;
#pragma unroll
    for (u32 at = 0; at < STAGE_BYTES; at += 16 * THREADS)
      copy_async(room(into) + at + 16 * thread_id(), from + u64(stage) * STAGE_BYTES + at + 16 * thread_id());
    mbarrier_arrive_after_copies(&barriers().full[into]);
  }

  DEVICE void start() const {
    if (thread_id() < STAGES) mbarrier_init(&barriers().full[thread_id()], THREADS);
    __syncthreads();
    for (u32 stage = 0; stage < STAGES - 1; stage++) fetch(stage, stage);
  }

  DEVICE const char* enter() {
    __syncthreads();
    fetch(entered + STAGES - 1, slot_before(1));
    return take();
  }

  DEVICE void leave_previous() const {}
#endif
};
#endif
