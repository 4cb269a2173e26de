// What this build of the megakernel is specialised for. src/megakernel/variant.rs sets these:
//
//   ROWS              1, 8, 16, 32 or 64
//   HEAD_SIZES        a bit for each count of tiles that a head has
//   KEY_WORDS         a recurrence's padded key length over 32, or 0 if there is none
//   EXPERTS           a bound on a layer's experts, in whole 128s, or 0 for a dense model
//   CHOSEN            a bound on a row's choices
//   FORMATS           a bit for each format of the weights
//   ACTIVATIONS       a bit for each Activation that a linear task applies
//   GATE_ACTIVATIONS  the same for GATE tasks
//   FEATURES          a bit for each Feature
//   CONSTANT_SETS     the size of the table of steps' constants
//   SHARED_BYTES      the block's shared memory
//   WARPGROUPS        whether the consumers take registers from the other warps
#pragma once
#include "activation.cuh"
#include "cache.cuh"
#include "generated/params.cuh"
#include "generated/task.cuh"

constexpr bool HAS_DENSE = FORMATS % 2;
constexpr bool HAS_BLOBS = FORMATS > 1;

DEVICE constexpr bool has(Feature feature) { return FEATURES >> feature & 1; }

DEVICE constexpr u32 highest_bit(u32 bits) { return bits > 1 ? 1 + highest_bit(bits / 2) : 0; }
constexpr u32 MOST_HEAD_TILES = highest_bit(HEAD_SIZES);

// A tile of the KV cache, and one position's share of it without any scales.
constexpr u32 CACHE_TILE_BYTES = has(Q8_CACHE) ? Q8_TILE_BYTES : TILE_BYTES;
constexpr u32 CACHE_ROW_BYTES = has(Q8_CACHE) ? Q8_ROW_BYTES : TILE_ROW_BYTES;
