// The list of quantised layouts, and those in which a weight is scale * (code - ZERO) + offset. Each of these says how
// to read ggml's block, and how its scales combine; quant/blob.cuh does the rest.
//
//   LENGTH         the weights of ggml's block
//   LOW, HIGH      the bits of a code, in two planes
//   code(b, k)     the code of weight k
//   local(b, j)    the scale bits of weights 32j to 32j + 31
//   super(b)       the scale bits of the whole block, if HAS_SUPER
//   affine(local, super, half)  the scale times CODE_SCALE and the offset times SHRUNK, of each 16 weights if HALVES
#pragma once
#include "quant/grids.cuh"
#include "quant/minifloats.cuh"
#include "quant/twelve.cuh"

// ---- Blocks of 32, which start with an f16 scale

DEVICE u32 nibble_of_32(const u8* codes, u32 k) { return codes[k % 16] >> k / 16 * 4 & 15; }
DEVICE u32 fifth_bit(const u8* bits, u32 k) { return (bits[k / 8] >> k % 8 & 1) << 4; }

struct Scaled : Defaults {
  static constexpr u32 LENGTH = 32;
  DEVICE static u32 local(const u8* b, u32) { return read16(b); }
  DEVICE static float2 affine(u32 local, u32, u32) { return {from_f16(local) * CODE_SCALE, 0.f}; }
};

struct Shifted : Defaults {
  using Local = u32;
  static constexpr u32 LENGTH = 32;
  static constexpr bool HAS_OFFSET = true;
  DEVICE static u32 local(const u8* b, u32) { return read32(b); }
  DEVICE static float2 affine(u32 local, u32, u32) {
    return {from_f16(local) * CODE_SCALE, from_f16(local >> 16) * SHRUNK};
  }
};

struct Q8_0 : Scaled {
  static constexpr u32 LOW = 8, ZERO = 128;
  DEVICE static u32 code(const u8* b, u32 k) { return b[2 + k] ^ 0x80; }
};

struct Q4_0 : Scaled {
  static constexpr u32 ZERO = 8;
  DEVICE static u32 code(const u8* b, u32 k) { return nibble_of_32(b + 2, k); }
};

struct Q4_1 : Shifted {
  DEVICE static u32 code(const u8* b, u32 k) { return nibble_of_32(b + 4, k); }
};

struct Q5_0 : Scaled {
  static constexpr u32 HIGH = 1, ZERO = 16;
  DEVICE static u32 code(const u8* b, u32 k) { return nibble_of_32(b + 6, k) | fifth_bit(b + 2, k); }
};

struct Q5_1 : Shifted {
  static constexpr u32 HIGH = 1;
  DEVICE static u32 code(const u8* b, u32 k) { return nibble_of_32(b + 8, k) | fifth_bit(b + 4, k); }
};

// Its codes index a table of signed bytes.
struct IQ4_NL : Scaled {
  static constexpr bool LOOKS_UP = true;
  DEVICE static u32 code(const u8* b, u32 k) { return nibble_of_32(b + 2, k); }
};

// ---- Blocks of 256, whose integer scales multiply an f16

struct TwoLevel : Defaults {
  static constexpr u32 LENGTH = 256;
  static constexpr bool HAS_SUPER = true;
};

DEVICE u32 crumb_of_256(const u8* codes, u32 k) { return codes[k / 128 * 32 + k % 32] >> k % 128 / 32 * 2 & 3; }

struct Q2_K : TwoLevel {
  static constexpr u32 LOW = 2;
  static constexpr bool HAS_OFFSET = true, HALVES = true;
  DEVICE static u32 code(const u8* b, u32 k) { return crumb_of_256(b + 16, k); }
  DEVICE static u32 local(const u8* b, u32 j) { return read16(b + 2 * j); }
  DEVICE static u32 super(const u8* b) { return read32(b + 80); }
  DEVICE static float2 affine(u32 local, u32 super, u32 half) {
    return {from_f16(super) * unsigned_byte(local & 0x0f0f, half, CODE_SCALE),
            from_f16(super >> 16) * unsigned_byte(local & 0xf0f0, half, -SHRUNK / 16)};
  }
};

// A signed byte of scale for each 16 weights.
struct SignedHalves : TwoLevel {
  static constexpr bool HALVES = true;
  DEVICE static float2 affine(u32 local, u32 super, u32 half) {
    return {from_f16(super) * signed_byte(local, half, CODE_SCALE), 0.f};
  }
};

struct Q3_K : SignedHalves {
  static constexpr u32 LOW = 2, HIGH = 1, ZERO = 4;
  DEVICE static u32 code(const u8* b, u32 k) { return crumb_of_256(b + 32, k) | (b[k % 32] >> k / 32 & 1) << 2; }
  DEVICE static u32 scale(const u8* b, u32 i) {
    return u8((b[96 + i % 8] >> i / 8 * 4 & 15) + (b[104 + i % 4] >> i / 4 * 2 & 3) * 16 - 32);
  }
  DEVICE static u32 local(const u8* b, u32 j) { return scale(b, 2 * j) | scale(b, 2 * j + 1) << 8; }
  DEVICE static u32 super(const u8* b) { return read16(b + 108); }
};

struct Q6_K : SignedHalves {
  static constexpr u32 HIGH = 2, ZERO = 32;
  DEVICE static u32 code(const u8* b, u32 k) {
    return (b[k / 128 * 64 + k % 64] >> k % 128 / 64 * 4 & 15) | crumb_of_256(b + 128, k) << 4;
  }
  DEVICE static u32 local(const u8* b, u32 j) { return read16(b + 192 + 2 * j); }
  DEVICE static u32 super(const u8* b) { return read16(b + 208); }
};

// Six bits of scale and six of offset for each 32 weights, in 12 bytes.
struct SixBitPairs : TwoLevel {
  static constexpr bool HAS_OFFSET = true;
  DEVICE static u32 nibble(const u8* codes, u32 k) { return codes[k / 64 * 32 + k % 32] >> k % 64 / 32 * 4 & 15; }
  DEVICE static u32 local(const u8* b, u32 j) {
    const u8* s = b + 4 + j % 4;
    return j < 4 ? (s[0] & 63) | (s[4] & 63) << 8 : (s[8] & 15) | s[0] >> 6 << 4 | (s[8] >> 4 | s[4] >> 6 << 4) << 8;
  }
  DEVICE static u32 super(const u8* b) { return read32(b); }
  DEVICE static float2 affine(u32 local, u32 super, u32) {
    return {from_f16(super) * unsigned_byte(local, 0, CODE_SCALE),
            from_f16(super >> 16) * unsigned_byte(local, 1, -SHRUNK)};
  }
};

struct Q4_K : SixBitPairs {
  DEVICE static u32 code(const u8* b, u32 k) { return nibble(b + 16, k); }
};

struct Q5_K : SixBitPairs {
  static constexpr u32 HIGH = 1;
  DEVICE static u32 code(const u8* b, u32 k) { return nibble(b + 48, k) | (b[16 + k % 32] >> k / 32 & 1) << 4; }
};

struct IQ4_XS : TwoLevel {
  static constexpr bool LOOKS_UP = true;
  DEVICE static u32 code(const u8* b, u32 k) { return nibble_of_32(b + 8 + k / 32 * 16, k % 32); }
  DEVICE static u32 local(const u8* b, u32 j) {
    return u8((b[4 + j / 2] >> j % 2 * 4 & 15) + (read16(b + 2) >> 2 * j & 3) * 16 - 32);
  }
  DEVICE static u32 super(const u8* b) { return read16(b); }
  DEVICE static float2 affine(u32 local, u32 super, u32) {
    return {from_f16(super) * signed_byte(local, 0, CODE_SCALE), 0.f};
  }
};

// Row-major bf16, which is not packed.
struct Dense {};

template <class... Formats>
struct FormatList {};

// src/quant.rs numbers them in the same order.
using AllFormats = FormatList<Dense, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
                              IQ3_S, IQ3_XXS, IQ2, IQ1, NVFP4, FP8, Twelve>;

template <u32 POSSIBLE, u32 ID, class F, class... Rest, class Work>
DEVICE void choose_format(FormatList<F, Rest...>, u32 id, Work work) {
  constexpr bool last = POSSIBLE >> ID == 1;
  if constexpr (POSSIBLE >> ID & 1)
    if (last || id == ID) return work(F{});
  if constexpr (!last) choose_format<POSSIBLE, ID + 1>(FormatList<Rest...>{}, id, work);
}

// Calls work(F{}) for the format with this number. Only those with a bit in POSSIBLE are compiled.
template <u32 POSSIBLE = FORMATS, class Work>
DEVICE void with_format(u32 id, Work work) {
  choose_format<POSSIBLE, 0>(AllFormats{}, id, work);
}
