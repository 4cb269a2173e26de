// The parameters of prefill's kernels. src/prefill/params.rs defines them, and says what each field means.
#pragma once
#include "prefill/piece.cuh"

// What a linear step hands to the steps after it.
#if F32_PROJECTIONS
using Projected = float;
#else
using Projected = bf16;
#endif

// What a gate multiplies.
#if F32_UPS
using Up = float;
#else
using Up = bf16;
#endif

#include "generated/prefill.cuh"

constexpr u32 SNAPSHOT_GRID = 64;

// Where the part goes once it has seen so many positions, or null.
DEVICE float* snapshot_at(const Snapshots& snapshots, u32 seen) {
  char* state = seen % SNAPSHOT_GRID ? nullptr : snapshots.states[seen / SNAPSHOT_GRID - 1];
  return state ? reinterpret_cast<float*>(state + snapshots.offset) : nullptr;
}
