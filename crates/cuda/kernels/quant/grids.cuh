// The IQ1, IQ2 and IQ3 formats, in which each run of 4 or 8 weights is an entry of a grid. A weight is
// scale * (2 * factor + 1) * unit * level. soliton_graph's readers describe the blocks.
//
// IQ3_S, which also turns up in files of four bits a weight, gets a nibble for each weight, and is as quick as they
// are. The others are chosen to save memory, so they keep their indices, and look each piece up through L1.
//
// In each layout `local` has a unit's factor, or two as nibbles, and `super` starts with the f16 scale.
#pragma once
#include "generated/weight.cuh"
#include "quant/parts.cuh"

// (2 * factor + 1) * by, times the scale and CODE_SCALE. `by` is a power of two.
DEVICE float odd_multiple(u32 factor, u32 super, float by) {
  return from_f16(super) * unsigned_byte(factor, 0, 2.f * by * CODE_SCALE, -0.5f);
}

DEVICE u32 odd_multiples(u32 local, u32 super, float by) {
  return pack_bf16(odd_multiple(local & 15, super, by), odd_multiple(local >> 4, super, by));
}

// ---- Odd levels from -15 to 15. Nibble j of each half of a word is (level + 15) / 2 for the piece's pair j.

// With a one after it in a byte, a nibble is 8 * level + ODD_ZERO.
constexpr u32 ODD_ZERO = 128;

DEVICE uint4 scale_odd_levels(u32 word, u32 scale, u32 offset) {
  auto pair = [&](u32 bits) { return fma_bf16(mask_into(bits, 0x00f000f0, 0x00080008), scale, offset); };
  return {pair(word << 4), pair(word), pair(word >> 4), pair(word >> 8)};
}

struct IQ3_S : Bespoke {
  using Local = u8;
  static constexpr u32 LENGTH = 256;
  static constexpr bool HAS_SUPER = true;

  DEVICE static PackedPiece read(const u8* b, u32, u32 k) {
    u32 word = 0;
    for (u32 i = 0; i < 8; i++) {
      u32 run = (k + i) / 4;
      int size = IQ3_S_GRID[b[2 + run] | (b[66 + run / 8] >> run % 8 & 1) << 8] >> i % 4 * 8 & 0xff;
      u32 code = (15 + (b[74 + k / 8] >> i & 1 ? -size : size)) / 2;
      word |= code << (i % 2 * 16 + i / 2 * 4);
    }
    return {word, 0, b[106 + k / 64] >> k / 32 % 2 * 4 & 15u, 0, read16(b)};
  }
  DEVICE static Factors factors(u32 local, u32, u32 super) {
    float scale = odd_multiple(local, super, 1.f / 8);
    return {pack_bf16(scale, scale * -(0x1p-133f * ODD_ZERO)), 0};
  }
  DEVICE static uint4 weights(const char*, u32, u32 low, Factors factors) {
    return scale_odd_levels(low, low_twice(factors.first), high_twice(factors.first));
  }
};

// ---- Magnitudes from a grid, as bytes, and a sign for each weight

// The eighth sign makes the count of them even.
DEVICE u32 with_parity(u32 signs) { return (signs & 127) | (__popc(signs & 127) & 1) << 7; }

// A piece's signs as a byte of a one-bit plane.
DEVICE u32 sign_plane(u32 signs) {
  u32 plane = 0;
  for (u32 i = 0; i < 8; i++) plane |= (signs >> i & 1) << (i % 2 * 4 + i / 2);
  return plane;
}

// Bit j of each half of `signs` belongs to pair j.
DEVICE uint4 scale_magnitudes(u32 first, u32 second, u32 signs, u32 scale) {
  auto pair = [&](u32 word, u32 j) {
    return fma_bf16(byte_pair(word, j % 2), scale ^ (signs << (15 - j) & BF16_SIGNS), BF16_SIGNS);
  };
  return {pair(first, 0), pair(first, 1), pair(second, 2), pair(second, 3)};
}

// The low plane has a piece's two indices, and the high one its signs.
struct IQ3_XXS : Bespoke {
  using Local = u8;
  static constexpr u32 LENGTH = 256, LOW = 2, HIGH = 1;
  static constexpr bool HAS_SUPER = true;

  DEVICE static PackedPiece read(const u8* b, u32, u32 k) {
    u32 rest = read32(b + 66 + k / 32 * 4);
    return {read16(b + 2 + k / 4), sign_plane(with_parity(rest >> k / 8 % 4 * 7)), rest >> 28, 0, read16(b)};
  }
  DEVICE static Factors factors(u32 local, u32, u32 super) { return {to_bf16(odd_multiple(local, super, 1.f / 4)), 0}; }
  DEVICE static uint4 weights(const char* blob, u32 thread, u32 low, Factors factors) {
    return scale_magnitudes(__ldg(IQ3_XXS_GRID + (low & 0xff)), __ldg(IQ3_XXS_GRID + (low >> 16)),
                            load_plane<1>(blob + 256 * LOW, thread), low_twice(factors.first));
  }
};

// ---- An entry for each piece. The low plane starts with the low byte of its index, `extra` has the other bits of a
// unit's four, and the second factor has those as bytes.

struct Indexed : Bespoke {
  using Local = u8;
  static constexpr u32 LENGTH = 256;
  static constexpr bool HAS_SUPER = true, HALVES = true, HAS_OFFSET = true;

  // The top byte of a narrow plane's word is zero.
  DEVICE static u32 index(u32 thread, u32 low, Factors factors) {
    return permute_bytes(low, factors.second, 0x3340 + 0x10 * (thread % 4));
  }
};

// The low plane also has the signs. The three formats' grids lie end to end, and the high half of `super` says where a
// row's starts, in steps of 256 entries.
struct IQ2 : Indexed {
  static constexpr u32 LOW = 2, EXTRA = 1, XXS_BYTES = 66, XS_BYTES = 74;

  DEVICE static PackedPiece read(const u8* b, u32 bytes, u32 k) {
    const u32 unit = k / 32;
    const u32 run = k / 8;
    auto piece = [&](u32 index, u32 signs, u32 local, u32 extra, u32 start) {
      return PackedPiece{index | sign_plane(signs) << 8, 0, local, extra, read16(b) | start << 16};
    };
    if (bytes == XXS_BYTES) {
      u32 rest = read32(b + 6 + 8 * unit);
      return piece(b[2 + 8 * unit + run % 4], with_parity(rest >> run % 4 * 7), (rest >> 28) * 0x11, 0, 0);
    }
    if (bytes == XS_BYTES) {
      u32 extra = 0;
      for (u32 i = 0; i < 4; i++) extra |= (b[3 + 8 * unit + 2 * i] & 1) << 2 * i;
      return piece(b[2 + 2 * run], with_parity(b[3 + 2 * run] >> 1), b[66 + unit], extra, 1);
    }
    return piece(b[2 + run], b[34 + run], b[74 + unit], b[66 + unit], 3);
  }
  // Whatever the bytes, the indices stay within the grids.
  DEVICE static Factors factors(u32 local, u32 extra, u32 super) {
    u32 spread = extra | extra << 12;
    u32 highs = (spread | spread << 6) & 0x03030303;
    return {odd_multiples(local, super, 1.f / 8), highs + (super >> 16 & 3) * 0x01010101};
  }
  DEVICE static uint4 weights(const char*, u32 thread, u32 low, Factors factors) {
    u64 entry = __ldg(IQ2_GRIDS + index(thread, low, factors));
    return scale_magnitudes(u32(entry), u32(entry >> 32), (low >> 16) * 0x1001, own_half(factors.first, thread));
  }
};

// An entry is a word of odd levels. An index's twelfth bit lowers them all by two.
struct IQ1 : Indexed {
  static constexpr u32 LOW = 1, EXTRA = 2, S_BYTES = 50;

  DEVICE static PackedPiece read(const u8* b, u32 bytes, u32 k) {
    const u32 unit = k / 32;
    if (bytes == S_BYTES) {
      u32 rest = read16(b + 34 + 2 * unit);
      u32 extra = (rest >> 15) * 0x8888;
      for (u32 i = 0; i < 4; i++) extra |= (rest >> 3 * i & 7) << 4 * i;
      return {b[2 + k / 8], 0, (rest >> 12 & 7) * 0x11, extra, read16(b)};
    }
    u32 factors = read16(b + 48 + unit / 2 * 2) >> unit % 2 * 6;
    u32 scale = 0;
    for (u32 i = 0; i < 4; i++) scale |= b[49 + 2 * i] >> 4 << 4 * i;
    return {b[k / 8], 0, (factors & 7) | (factors >> 3 & 7) << 4, read16(b + 32 + 2 * unit), scale};
  }
  DEVICE static Factors factors(u32 local, u32 extra, u32 super) {
    return {odd_multiples(local, super, 1.f / 64), permute_bytes(extra, extra >> 4, 0x5140) & 0x0f0f0f0f};
  }
  DEVICE static uint4 weights(const char*, u32 thread, u32 low, Factors factors) {
    u32 entry = index(thread, low, factors);
    u32 word = __ldg(IQ1_GRID + entry % 2048) - entry / 2048 * 0x11111111;
    u32 scale = own_half(factors.first, thread);
    return scale_odd_levels(word, scale, fma_bf16(scale, BF16_SIGNS + ODD_ZERO * 0x10001, BF16_SIGNS));
  }
};
