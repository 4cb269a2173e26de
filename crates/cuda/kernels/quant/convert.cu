// Repacks blocks into blobs at load, and decodes blobs to bf16 for training. FORMATS has one bit.
#include "prefill/piece.cuh"
#include "quant/blob.cuh"

constexpr u32 THREADS = 256;

struct Pack {
  const u8* rows;  // as in the file
  char* blobs;     // zeroed
  u32 row_count, columns;
  u64 block_bytes;
};

// The piece that starts at weight k of a block.
template <class F>
DEVICE PackedPiece read_piece(const u8* block, u32 bytes, u32 k) {
  if constexpr (!F::IS_AFFINE) {
    return F::read(block, bytes, k);
  } else {
    constexpr u32 WIDTH = F::LOW + F::HIGH;
    PackedPiece piece = {};
    u64 strings[2] = {};
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      u32 string = Blob<F>::BYTES_ARE_CODES ? i / 4 : i % 2;
      u32 place = Blob<F>::BYTES_ARE_CODES ? i % 4 : i / 2;
      strings[string] |= u64(F::code(block, k + i)) << place * WIDTH;
    }
    constexpr u64 IN_LOW = (1ull << 4 * F::LOW) - 1;
    piece.low = (strings[0] & IN_LOW) | (strings[1] & IN_LOW) << 4 * F::LOW;
    piece.high = strings[0] >> 4 * F::LOW | strings[1] >> 4 * F::LOW << 4 * F::HIGH;
    piece.local = F::local(block, k / 32);
    if constexpr (F::HAS_SUPER) piece.super = F::super(block);
    return piece;
  }
}

template <int BYTES>
DEVICE void store_field(char* fields, u32 index, u64 bits) {
#pragma unroll
  for (int i = 0; i < BYTES; i++) fields[index * BYTES + i] = char(bits >> 8 * i);
}

// A block for each blob.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const Pack p) {
  with_format(0, [&](auto format) {
    using F = decltype(format);
    static_assert(Blob<F>::BYTES == BLOB_BYTES, "the host sizes blobs as the kernels do");
    u32 across = div_up(p.columns, BLOB_COLUMNS);
    u32 thread = threadIdx.x;
    u32 unit = thread / 32;
    u32 line = thread % 32 / 4;
    u32 row = blockIdx.x / across * 8 + line;
    u32 column = blockIdx.x % across * BLOB_COLUMNS + 32 * unit + 8 * (thread % 4);
    if (row >= p.row_count || column >= p.columns) return;
    const u8* block = p.rows + (u64(row) * p.columns + column) / F::LENGTH * p.block_bytes;
    const PackedPiece piece = read_piece<F>(block, p.block_bytes, column % F::LENGTH);
    char* blob = p.blobs + u64(blockIdx.x) * BLOB_BYTES;
    store_field<F::LOW>(blob, thread, piece.low);
    store_field<F::HIGH>(blob + Blob<F>::HIGH_AT, thread, piece.high);
    if (thread % 4 != 0) return;
    store_field<sizeof(typename F::Local)>(blob + Blob<F>::LOCAL_AT, thread / 4, piece.local);
    store_field<F::EXTRA>(blob + Blob<F>::EXTRA_AT, thread / 4, piece.extra);
    if (F::HAS_SUPER && unit == 0) store_field<4>(blob + Blob<F>::SUPER_AT, line, piece.super);
  });
}

struct Unpack {
  Weight weight;
  Matrix<bf16> out;
  u32 pieces, blocks_across;
};

constexpr u32 BLOBS_A_BLOCK = 4;

// A block has a few blobs of one group, and a warp has one row of them.
extern "C" __global__ void __launch_bounds__(THREADS) unpack(const Unpack p) {
  with_format(0, [&](auto format) {
    u32 row = blockIdx.x / p.blocks_across * 8 + warp_id();
    u32 first = blockIdx.x % p.blocks_across * 32 * BLOBS_A_BLOCK + lane_id();
    uint4 pieces[BLOBS_A_BLOCK];
#pragma unroll
    for (u32 i = 0; i < BLOBS_A_BLOCK; i++)
      pieces[i] = load_weights(format, p.weight, row, min(first + 32 * i, p.pieces - 1));
#pragma unroll
    for (u32 i = 0; i < BLOBS_A_BLOCK; i++)
      if (first + 32 * i < p.pieces) reinterpret_cast<uint4*>(p.out.row(row))[first + 32 * i] = pieces[i];
  });
}
