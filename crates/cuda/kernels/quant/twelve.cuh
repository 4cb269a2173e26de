// bf16 in 12 bits, with nothing lost. A weight keeps its sign and mantissa and 4 bits of exponent, and a power of two
// for each row of a blob supplies the rest. The window of exponents ends at that row's largest, and subnormals lie
// below it.
//
// A blob holds a word for each piece, in the order of its threads, with the high nibbles: a sign and 3 bits of
// exponent. Then come the low bytes, as [unit][half of a piece][row][piece]. A piece with a weight that does not fit is
// *patched*: its word is a mark, and it is kept whole elsewhere. The first of a blob stays near, in the blob. For any
// other, the low bytes are its address in device memory. The blob ends with the rows' scales, and a bit for each unit
// with a patch.
#pragma once
#include "quant/parts.cuh"

struct Twelve : Defaults {
  static constexpr u32 HIGH = 8;
};

template <>
struct Blob<Twelve> {
  static constexpr u32 BYTES_AT = 1024, NEAR_AT = 3072, SCALES_AT = 3088, PATCHED_AT = 3096, BYTES = 3104;
  static constexpr int NEAR = 0x7ffffffe, FAR = 0x7fffffff;
  static constexpr u32 NIBBLES = 0x87878787;

  DEVICE static Factors factors(const char* blob, u32, u32 row) { return {u8(blob[SCALES_AT + row]) * 0x00800080u, 0}; }

  DEVICE static u32 low_plane(const char* blob, u32 thread) { return reinterpret_cast<const u32*>(blob)[thread]; }

  // Where a thread's piece has the low bytes of its first half. Those of the second lie HALF_BYTES further.
  static constexpr u32 HALF_BYTES = 128;
  DEVICE static u32 bytes_at(u32 thread) { return BYTES_AT + 4 * thread + thread / 32 * HALF_BYTES; }

  // A half's first pair for a `which` of 0x5140, and its second for 0x7362.
  DEVICE static u32 pair(u32 bytes, u32 nibbles, u32 half, u32 which, u32 scales) {
    return fma_bf16(permute_bytes(bytes, __funnelshift_r(nibbles, nibbles, 4 * half) & NIBBLES, which), scales,
                    BF16_SIGNS);
  }

  DEVICE static uint4 unpatched(u32 nibbles, uint2 bytes, u32 scales) {
    return {pair(bytes.x, nibbles, 0, 0x5140, scales), pair(bytes.x, nibbles, 0, 0x7362, scales),
            pair(bytes.y, nibbles, 1, 0x5140, scales), pair(bytes.y, nibbles, 1, 0x7362, scales)};
  }

  DEVICE static uint2 low_bytes(const char* blob, u32 thread) {
    const u32* first = reinterpret_cast<const u32*>(blob + bytes_at(thread));
    return {first[0], first[HALF_BYTES / 4]};
  }

  DEVICE static const u32* far_piece(uint2 bytes) { return reinterpret_cast<const u32*>(u64(bytes.y) << 32 | bytes.x); }

  DEVICE static const u32* whole_piece(const char* blob, int mark, uint2 bytes) {
    return mark == NEAR ? reinterpret_cast<const u32*>(blob + NEAR_AT) : far_piece(bytes);
  }

  DEVICE static uint4 weights(const char* blob, u32 thread, u32 nibbles, Factors factors) {
    const uint2 bytes = low_bytes(blob, thread);
    if (int(nibbles) >= NEAR) return *reinterpret_cast<const uint4*>(whole_piece(blob, nibbles, bytes));
    return unpatched(nibbles, bytes, factors.first);
  }
};
