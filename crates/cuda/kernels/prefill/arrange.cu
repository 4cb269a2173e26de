// Lays out a linear step's input for the tiled product, with zeros from its depth to the end of a blob.
#include "prefill/tiled/inputs.cuh"

extern "C" __global__ void __launch_bounds__(Extent::THREADS) arrange(const Arrange p) {
  let_later_kernels_start();
  await_earlier_kernels();
  u32 row, column;
  // A warp has one blob's columns of one row.
  if (!p.extent.locate(row, column)) return;
  uint4 piece = {};
  if (column < p.depth) piece = *reinterpret_cast<const uint4*>(p.input.row(row) + column);
  if (p.by_pieces) piece = transpose_pieces(piece);
  const u64 slice = u64(row / p.tile_rows) * (p.extent.pieces / 8) + column / 64;
  char* to = p.arranged + slice * p.tile_rows * LINE_BYTES + piece_in_slice(row % p.tile_rows, column / PIECE % 8);
  *reinterpret_cast<uint4*>(to) = piece;
}
