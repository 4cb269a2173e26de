// What the layouts of quantised weights are made of. quant/blob.cuh says where each part lies.
#pragma once
#include "generated/weight.cuh"
#include "math.cuh"

DEVICE u32 read16(const u8* b) { return b[0] | b[1] << 8; }
DEVICE u32 read32(const u8* b) { return read16(b) | read16(b + 2) << 16; }

// A bf16 whose bits are a number n below 256 is n * 2^-133, so a code needs no conversion: one multiply-add makes it a
// weight. To keep the scale in range, weights come out SHRUNK times their size, which changes none of their digits.
constexpr float SHRUNK = 0x1p-32f;
constexpr float CODE_SCALE = 0x1p101f;

// Whether the matrices are bf16 in 12 bits. A model has no other layout beside that one, and it is not shrunk.
constexpr bool TWELVE_BITS = FORMATS == 1 << TWELVE_ID;
constexpr float UNSHRINK = TWELVE_BITS ? 1.f : 0x1p32f;

// A byte of a word times a power of two, by way of the mantissa of 2^23: the conversion instructions are slow.
DEVICE float unsigned_byte(u32 bits, u32 index, float by, float zero = 0.f) {
  return fmaf(__uint_as_float(permute_bytes(bits, 0x4b000000, 0x7440 + index)), by, -by * (0x1p23f + zero));
}
DEVICE float signed_byte(u32 bits, u32 index, float by) { return unsigned_byte(bits ^ 0x8080, index, by, 128.f); }

// Two adjacent bytes of a word, each in a half.
DEVICE u32 byte_pair(u32 word, u32 pair) { return permute_bytes(word, 0, pair ? 0x4342 : 0x4140); }

// The half of a word that belongs to a thread's 16 weights, twice.
DEVICE u32 own_half(u32 word, u32 thread) { return permute_bytes(word, 0, thread % 4 >= 2 ? 0x3232 : 0x1010); }

// 4 * BITS bits for a piece's even weights and as many for its odd ones, in the halves of a word.
template <u32 BITS>
DEVICE u32 load_plane(const char* plane, u32 thread) {
  if constexpr (BITS == 4) return reinterpret_cast<const u32*>(plane)[thread];
  if constexpr (BITS == 2) return byte_pair(reinterpret_cast<const u16*>(plane)[thread], 0);
  return reinterpret_cast<const u8*>(plane)[thread] * 0x1001;
}

// What a unit's four pieces share. Kernels hand `second` to them only if a layout has both HALVES and HAS_OFFSET.
// Factors of zero give weights of zero, whatever the planes hold.
struct Factors {
  u32 first, second;
};

template <class F>
struct Blob;

// A piece on its way into a blob, with what its unit and its row share.
struct PackedPiece {
  u64 low;
  u32 high, local, extra, super;
};

struct Defaults {
  using Local = u16;
  static constexpr u32 LOW = 4, HIGH = 0, EXTRA = 0, ZERO = 0;
  static constexpr bool HAS_SUPER = false, HAS_OFFSET = false, HALVES = false, LOOKS_UP = false, IS_AFFINE = true;
};

// A layout whose weights are not a scale times a code plus an offset. It has its own:
//
//   read(block, bytes, k)              the piece that starts at weight k. Formats that share it differ in `bytes`
//   factors(local, extra, super)
//   weights(blob, thread, low, factors)  a piece as shrunk bf16
struct Bespoke : Defaults {
  static constexpr bool IS_AFFINE = false;
};
