// Quantised weights on the device. A blob is 8 rows by 256 columns; a matrix is its groups of 8 rows, each a
// run of blobs, padded with scales of zero.
//
// A piece is 8 adjacent weights of a row, and a unit is 32. Thread 32 * unit + 4 * row + piece % 4 finds its
// piece at that index of each plane, which is where mma wants it. A blob holds the low plane, the high plane,
// the local scale bits [unit][row], any extra bits [unit][row], and the super scale bits [row].
//
// In an affine layout, the codes of a piece's even weights form one string of bits, and the odd ones' another; each
// starts in the low plane and goes on in the high one. A plane is read with the two in the halves of a word, so that at
// most one shift and one mask make a pair of bf16. Codes that are bytes, or stand for bytes, simply lie in order.
#pragma once
#include "generated/weight.cuh"
#include "quant/formats.cuh"

constexpr u32 BLOB_COLUMNS = 256;
constexpr u32 BF16_SIXTEENTHS = 0x3d803d80;
constexpr u32 BF16_UNSHRINKS = 0x4f804f80;

// `count` bits of each half of a word, from bit `from` up.
DEVICE constexpr u32 both_halves(u32 from, u32 count) { return (((1 << count) - 1) << from) * 0x10001; }

// The levels of the IQ4 formats plus 128, for the four codes in the low half of a word. A selector with its top bit set
// gives copies of a byte's sign, and these tables hold magnitudes, so each gives zero for the other's codes.
DEVICE u32 look_up(u32 codes) {
  u32 negative = permute_bytes(0x4153687f, 0x0a162331, codes);
  u32 positive = permute_bytes(0x26190d01, 0x71594535, codes ^ 0x8888);
  return 0x80808080 + positive - negative;
}

template <class F>
struct Blob {
  using Local = typename F::Local;
  static constexpr u32 HIGH_AT = 256 * F::LOW;
  static constexpr u32 LOCAL_AT = HIGH_AT + 256 * F::HIGH;
  static constexpr u32 EXTRA_AT = LOCAL_AT + 64 * sizeof(Local);
  static constexpr u32 SUPER_AT = EXTRA_AT + 64 * F::EXTRA;
  static constexpr u32 BYTES = SUPER_AT + (F::HAS_SUPER ? 32 : 0);

  static constexpr bool BYTES_ARE_CODES = F::LOW == 8 || F::LOOKS_UP;
  static constexpr u32 ZERO = F::LOOKS_UP ? 128 : F::ZERO;
  // The codes of odd pairs stay in the high nibble, and take a sixteenth of the scale.
  static constexpr bool LIFTS = F::LOW == 4 && F::HIGH == 0 && !F::LOOKS_UP;

  // An affine layout's are its scale and offset as bf16: both in `first`, or with HALVES two scales there and two
  // offsets in `second`.
  DEVICE static Factors factors(const char* blob, u32 unit, u32 row) {
    u32 local = reinterpret_cast<const Local*>(blob + LOCAL_AT)[8 * unit + row];
    u32 super = F::HAS_SUPER ? reinterpret_cast<const u32*>(blob + SUPER_AT)[row] : 0;
    if constexpr (!F::IS_AFFINE) {
      u32 extra = 0;
      if constexpr (F::EXTRA == 1) extra = reinterpret_cast<const u8*>(blob + EXTRA_AT)[8 * unit + row];
      if constexpr (F::EXTRA == 2) extra = reinterpret_cast<const u16*>(blob + EXTRA_AT)[8 * unit + row];
      return F::factors(local, extra, super);
    } else {
      float2 a = F::affine(local, super, 0);
      float2 b = F::affine(local, super, 1);
      if constexpr (F::HALVES) return {pack_bf16(a.x, b.x), F::HAS_OFFSET ? pack_bf16(a.y, b.y) : 0};
      return {pack_bf16(a.x, F::HAS_OFFSET ? a.y : a.x * -(0x1p-133f * ZERO)), 0};
    }
  }

  // A piece's word of the low plane, unless that has whole bytes.
  DEVICE static u32 low_plane(const char* blob, u32 thread) {
    return F::LOW == 8 ? 0 : load_plane<F::LOW>(blob, thread);
  }

  // The codes of a piece, in the halves of four words.
  DEVICE static void codes(const char* blob, u32 thread, u32 low, u32 (&pairs)[4]) {
    if constexpr (BYTES_ARE_CODES) {
      uint2 bytes;
      if constexpr (F::LOOKS_UP) {
        bytes = {look_up(low), look_up(low >> 16)};
      } else {
        bytes = reinterpret_cast<const uint2*>(blob)[thread];
      }
#pragma unroll
      for (u32 j = 0; j < 4; j++) pairs[j] = byte_pair(j < 2 ? bytes.x : bytes.y, j % 2);
    } else if constexpr (LIFTS) {
#pragma unroll
      for (u32 j = 0; j < 4; j++) pairs[j] = low >> j / 2 * 8 & both_halves(j % 2 * 4, 4);
    } else {
      u32 high = 0;
      if constexpr (F::HIGH != 0) high = load_plane<F::HIGH>(blob + HIGH_AT, thread);
#pragma unroll
      for (u32 j = 0; j < 4; j++) {
        constexpr int WIDTH = F::LOW + F::HIGH;
        int at = WIDTH * j;
        int in_low = min(max(int(4 * F::LOW) - at, 0), WIDTH);
        u32 two = in_low ? low >> at & both_halves(0, in_low) : 0;
        if (in_low < WIDTH)
          two =
              mask_into(in_low ? high << in_low : high >> (at - 4 * F::LOW), both_halves(in_low, WIDTH - in_low), two);
        pairs[j] = two;
      }
    }
  }

  // A thread's piece as shrunk bf16. Any bytes give finite codes, so factors of zero give zeros.
  DEVICE static uint4 weights(const char* blob, u32 thread, u32 low, Factors factors) {
    if constexpr (!F::IS_AFFINE) {
      return F::weights(blob, thread, low, factors);
    } else {
      u32 scale = F::HALVES ? own_half(factors.first, thread) : low_twice(factors.first);
      u32 offset = !F::HALVES      ? high_twice(factors.first)
                   : F::HAS_OFFSET ? own_half(factors.second, thread)
                                   : fma_bf16(scale, BF16_SIGNS + ZERO * 0x10001, BF16_SIGNS);
      u32 odd_scale = LIFTS ? fma_bf16(scale, BF16_SIXTEENTHS, BF16_SIGNS) : scale;
      u32 pairs[4];
      codes(blob, thread, low, pairs);
      return {fma_bf16(pairs[0], scale, offset), fma_bf16(pairs[1], odd_scale, offset),
              fma_bf16(pairs[2], scale, offset), fma_bf16(pairs[3], odd_scale, offset)};
    }
  }
};

DEVICE uint4 load_weights(Dense, const Weight& w, u32 row, u32 piece) {
  return reinterpret_cast<const uint4*>(w.address + u64(row) * (w.group_bytes / 8))[piece];
}

// Any one piece, as bf16.
template <class F>
DEVICE uint4 load_weights(F, const Weight& w, u32 row, u32 piece) {
  const char* blob = w.address + u64(row / 8) * w.group_bytes + piece / 32 * Blob<F>::BYTES;
  u32 unit = piece % 32 / 4;
  u32 thread = 32 * unit + 4 * (row % 8) + piece % 4;
  uint4 shrunk =
      Blob<F>::weights(blob, thread, Blob<F>::low_plane(blob, thread), Blob<F>::factors(blob, unit, row % 8));
  if (TWELVE_BITS) return shrunk;
  auto grow = [](u32 pair) { return fma_bf16(pair, BF16_UNSHRINKS, BF16_SIGNS); };
  return {grow(shrunk.x), grow(shrunk.y), grow(shrunk.z), grow(shrunk.w)};
}
