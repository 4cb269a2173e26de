// The steps that only vision towers have. src/encode/params.rs defines their parameters.
#include "generated/encode.cuh"
#include "train/runs.cuh"

constexpr u32 THREADS = Extent::THREADS;

template <class T>
DEVICE T* piece_of(const Matrix<void>& matrix, u32 row, u32 column) {
  return static_cast<T*>(matrix.data) + row * matrix.pitch + column;
}

extern "C" __global__ void __launch_bounds__(THREADS) blend_tables(const BlendTables p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  Run<PIECE> sum = {};
#pragma unroll
  for (u32 table = 0; table < MAX_TABLES; table++) {
    if (!p.keys[table]) continue;
    const Run<PIECE> x = Run<PIECE>::load(p.tables[table].row(p.keys[table][row]) + column);
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) sum.at[i] = fmaf(p.shares[table][row], x.at[i], sum.at[i]);
  }
  sum.store(p.residual.row(row) + column);
}

extern "C" __global__ void __launch_bounds__(THREADS) cut_patches(const CutPatches p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  const u8* const patch = p.pixels + p.origins[2 * row];
  const u32 line = p.origins[2 * row + 1];
  Run<PIECE> x = {};
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) {
    const u32 across = (column + i) % p.size, down = (column + i) / p.size;
#pragma unroll
    for (u32 channel = 0; channel < 3; channel++)
      if (down / p.size == channel)
        x.at[i] = fmaf(float(patch[down % p.size * line + 3 * across + channel]), p.scale[channel], p.offset[channel]);
  }
  x.store(p.out.row(row) + column);
}

// A thread takes one pair.
extern "C" __global__ void __launch_bounds__(THREADS) turn_axes(const TurnAxes p) {
  u32 row, pair;
  if (!p.extent.locate<1>(row, pair)) return;
  const u32 frequency = pair % p.frequencies, axis = pair / p.frequencies % 2, head = pair / p.frequencies / 2;
  const float* const turns = p.turns + 2 * p.frequencies * p.places[2 * row + axis] + frequency;
  bf16* const first = p.x.row(row) + 4 * p.frequencies * head + (axis ? p.starts[1] : p.starts[0]) + frequency;
  const float a = to_float(first[0]), b = to_float(first[p.gap]), cosine = turns[0], sine = turns[p.frequencies];
  first[0] = to_bf16(fmaf(a, cosine, -b * sine));
  first[p.gap] = to_bf16(fmaf(b, cosine, a * sine));
}

// A NaN comes out.
template <class T>
DEVICE void clamp_rows(const Clamp& p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  Run<PIECE> x = Run<PIECE>::load(piece_of<T>(p.x, row, column));
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) x.at[i] = x.at[i] < p.least ? p.least : x.at[i] > p.most ? p.most : x.at[i];
  x.store(piece_of<T>(p.out, row, column));
}

extern "C" __global__ void __launch_bounds__(THREADS) clamp_bf16(const Clamp p) { clamp_rows<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) clamp_f32(const Clamp p) { clamp_rows<float>(p); }

extern "C" __global__ void __launch_bounds__(THREADS) add_branch(const AddBranch p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  Run<PIECE> sum = Run<PIECE>::load(p.residual.row(row) + column);
  sum += Run<PIECE>::load(p.branch.row(row) + column);
  sum.store(p.residual.row(row) + column);
}

template <class T>
DEVICE void merge_rows(const MergeRows& p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  const u32 first = row * p.count + column / p.width;
  Run<PIECE> x = {};
  for (u32 patch = 0; patch < p.summed; patch++)
    x += Run<PIECE>::load(p.residual.row(first + patch) + column % p.width);
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) {
    x.at[i] *= p.factor;
    if (p.mean) x.at[i] = (x.at[i] - p.mean[column + i]) * p.gain[column + i];
  }
  x.store(piece_of<T>(p.out, row, column));
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_bf16(const MergeRows p) { merge_rows<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) merge_f32(const MergeRows p) { merge_rows<float>(p); }
