// The layouts whose codes are floats of four bits (E2M1) or of eight (E4M3). Moved into the fields of a bf16, a code is
// a power of two times its value, subnormals and all.
#pragma once
#include "quant/parts.cuh"

// ---- Eight four-bit floats in one word, arranged so that it takes 8 instructions to make them bf16
//
// With its sign in bit 15 and its other bits in 8 to 6, a code is the bf16 of 2^-126 times its value. Three pairs of
// codes lie in that pattern, each at its own rotation. No rotation fits the bits that remain (15, 14, 8 and 7 of each
// half), so the fourth pair is read from each half with its high byte xored into its low one.

constexpr u32 FP4_BITS = 0x81c081c0;

DEVICE u32 rotate_right(u32 word, u32 by) { return word >> by | word << (32 - by); }

// The piece as bf16, times a pair of scales.
DEVICE uint4 scale_fp4(u32 word, u32 scales) {
  auto pair = [&](u32 bits) { return fma_bf16(bits & FP4_BITS, scales, BF16_SIGNS); };
  return {pair(word << 6), pair(word << 2), pair(rotate_right(word, 4)), pair(word ^ permute_bytes(word, 0, 0x4341))};
}

// The word of a piece, from the low or the high nibbles of eight bytes.
DEVICE u32 gather_fp4(const u8* bytes, bool high) {
  auto pair = [&](u32 j) {
    u32 codes = (bytes[2 * j] | bytes[2 * j + 1] << 16) >> 4 * high;
    return (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6;
  };
  u32 last = pair(3);
  u32 word = pair(0) >> 6 | pair(1) >> 2 | rotate_right(pair(2), 28) | (last & 0x81008100);
  word |= (last ^ last >> 8) & 0x00800080;
  return word | ((last ^ word) & 0x00400040) << 8;
}

// A weight is its code's value times 2^(exponent - 127). So the scale is 2^(exponent - 1) times SHRUNK, and `local` is
// its exponent as a bf16. Past 2^33 a block's scale is infinite.
struct MXFP4 : Bespoke {
  using Local = u8;
  static constexpr u32 LENGTH = 32;

  DEVICE static PackedPiece read(const u8* b, u32, u32 k) {
    return {gather_fp4(b + 1 + k % 16, k >= 16), 0, min(b[0] + 94u, 255u), 0, 0};
  }
  DEVICE static Factors factors(u32 local, u32, u32) { return {local * 0x00800080, 0}; }
  DEVICE static uint4 weights(const char*, u32, u32 low, Factors factors) { return scale_fp4(low, factors.first); }
};

// `local` has an E4M3 scale for each 16 weights, and `super` is the f32 that multiplies a row's.
struct NVFP4 : Bespoke {
  static constexpr u32 LENGTH = 64, UNSCALED_BYTES = 36;
  static constexpr bool HAS_SUPER = true, HALVES = true;

  DEVICE static PackedPiece read(const u8* b, u32 bytes, u32 k) {
    auto scale = [&](u32 half) {
      u32 code = b[k / 32 * 2 + half];
      return code == 0x7f ? 0 : code & 0x7f;
    };
    float global = bytes == UNSCALED_BYTES ? 1.f : __uint_as_float(read32(b + UNSCALED_BYTES));
    if (global < 0.f) global = -1.f / global;
    return {gather_fp4(b + 4 + k / 16 * 8, k % 16 >= 8), 0, scale(0) | scale(1) << 8, 0, __float_as_uint(global)};
  }

  // Shifted into an f16, an E4M3 code is a 256th of its value.
  DEVICE static Factors factors(u32 local, u32, u32 super) {
    float global = __uint_as_float(super) * (SHRUNK * 0x1p126f * 256.f);
    return {pack_bf16(from_f16((local & 0xff) << 7) * global, from_f16(local >> 8 << 7) * global), 0};
  }
  DEVICE static uint4 weights(const char*, u32 thread, u32 low, Factors factors) {
    return scale_fp4(low, own_half(factors.first, thread));
  }
};

// With its sign in bit 15 and its other bits in 10 to 4, a code is the bf16 of 2^-120 times its value. `local` is the
// scale as a bf16.
struct FP8 : Bespoke {
  static constexpr u32 LENGTH = 64, LOW = 8;

  DEVICE static PackedPiece read(const u8* b, u32, u32 k) {
    float scale = __uint_as_float(read32(b + LENGTH)) * (0x1p120f * SHRUNK);
    return {read32(b + k) | u64(read32(b + k + 4)) << 32, 0, to_bf16(scale), 0, 0};
  }
  DEVICE static Factors factors(u32 local, u32, u32) { return {local, 0}; }
  DEVICE static uint4 weights(const char* blob, u32 thread, u32, Factors factors) {
    uint2 codes = reinterpret_cast<const uint2*>(blob)[thread];
    // Each code is first widened with copies of its sign.
    auto pair = [&](u32 word, u32 selector) {
      return fma_bf16(permute_bytes(word, 0, selector) << 4 & 0x87f087f0, low_twice(factors.first), BF16_SIGNS);
    };
    return {pair(codes.x, 0x9180), pair(codes.x, 0xb3a2), pair(codes.y, 0x9180), pair(codes.y, 0xb3a2)};
  }
};
