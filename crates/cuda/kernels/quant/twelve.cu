// Packs rows of bf16 into blobs of 12 bits at load.
#include "quant/blob.cuh"

struct PackTwelve {
  const char* rows;  // bf16, padded with zeros to whole pieces
  char* blobs;
  uint4* far;
  u32* far_count;  // it goes on counting past the room
  u32 far_room;
  u32 row_count, pieces, pitch;
};

// A block for each blob.
extern "C" __global__ void __launch_bounds__(256) pack_twelve(const PackTwelve p) {
  using Packed = Blob<Twelve>;
  // A scale above 2^126 would have no reciprocal, so larger weights than this are patched.
  constexpr u32 HIGHEST = 126 + 15;
  u32* highest = reinterpret_cast<u32*>(dynamic_shared());
  u32* patched_units = highest + 8;
  const u32 thread = threadIdx.x;
  const u32 line = thread % 32 / 4;
  const u32 across = div_up(p.pieces, 32);
  const u32 row = blockIdx.x / across * 8 + line;
  const u32 index = blockIdx.x % across * 32 + thread / 32 * 4 + thread % 4;
  char* blob = p.blobs + u64(blockIdx.x) * Packed::BYTES;
  uint4 piece = {};
  if (row < p.row_count && index < p.pieces) piece = reinterpret_cast<const uint4*>(p.rows + u64(row) * p.pitch)[index];
  const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};

  if (thread <= 8) highest[thread] = thread < 8 ? 15 : 0;
  __syncthreads();
  u32 own = 0;
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    const u32 exponent = pairs[i / 2] >> (7 + i % 2 * 16) & 255;
    if (exponent <= HIGHEST) own = max(own, exponent);
  }
  atomicMax(&highest[line], own);
  __syncthreads();

  const u32 shift = highest[line] - 15;
  u32 codes[4];
#pragma unroll
  for (u32 i = 0; i < 4; i++) codes[i] = fma_bf16(pairs[i], (127 - shift) * 0x00800080, BF16_SIGNS);
  uint2 bytes = {permute_bytes(codes[0], codes[1], 0x6420), permute_bytes(codes[2], codes[3], 0x6420)};
  const u32 second = permute_bytes(codes[2], codes[3], 0x7531) & Packed::NIBBLES;
  u32 nibbles = (permute_bytes(codes[0], codes[1], 0x7531) & Packed::NIBBLES) | __funnelshift_r(second, second, 28);
  const uint4 back = Packed::unpatched(nibbles, bytes, (127 + shift) * 0x00800080);
  const bool fits = back.x == piece.x && back.y == piece.y && back.z == piece.z && back.w == piece.w;
  if (!fits || int(nibbles) >= Packed::NEAR) {
    nibbles = atomicOr(patched_units, 1 << thread / 32) ? Packed::FAR : Packed::NEAR;
    if (int(nibbles) == Packed::NEAR) {
      *reinterpret_cast<uint4*>(blob + Packed::NEAR_AT) = piece;
      atomicAdd(p.far_count + 1, 1);
    } else if (const u32 place = atomicAdd(p.far_count, 1); place < p.far_room) {
      p.far[place] = piece;
      bytes = {u32(u64(p.far + place)), u32(u64(p.far + place) >> 32)};
    }
  }
  reinterpret_cast<u32*>(blob)[thread] = nibbles;
  *reinterpret_cast<u32*>(blob + Packed::bytes_at(thread)) = bytes.x;
  *reinterpret_cast<u32*>(blob + Packed::bytes_at(thread) + Packed::HALF_BYTES) = bytes.y;
  __syncthreads();
  if (thread == 0) blob[Packed::PATCHED_AT] = char(*patched_units);
  if (thread < 8) blob[Packed::SCALES_AT + thread] = char(127 + highest[thread] - 15);
}
