// The steps that only stream rows through: norms, sums into the residual, and what follows a product.
#include "activation.cuh"
#include "prefill/params.cuh"

constexpr u32 THREADS = Extent::THREADS;

// 1 over the root mean square of `width` numbers, whose pieces `load(column)` gives, by a whole block with a float of
// shared memory for each warp.
template <class Load>
DEVICE float inverse_rms_of(Load load, u32 width, float eps) {
  constexpr u32 WARPS = ROW_THREADS / 32;
  float* sums = reinterpret_cast<float*>(dynamic_shared());
  float squares = 0.f;
#pragma unroll 2
  for (u32 column = threadIdx.x * PIECE; column < width; column += ROW_THREADS * PIECE)
    squares = add_squares(load(column), squares);
  squares = warp_sum(squares);
  if (lane_id() == 0) sums[warp_id()] = squares;
  __syncthreads();
  return rsqrtf(__fdividef(warp_sum<WARPS>(sums[lane_id() % WARPS]), float(width)) + eps);
}

DEVICE float inverse_rms(const float* x, u32 width, float eps) {
  return inverse_rms_of([&](u32 column) { return load_piece(x + column); }, width, eps);
}

// Calls visit(column, piece) for this thread's pieces of the RMSNorm of `x`, or with no gain of `x` itself. The second
// read of `x` comes from the cache.
template <class Visit>
DEVICE void each_normed_piece(const float* x, u32 width, const float* gain, float eps, Visit visit) {
  const float scale = gain ? inverse_rms(x, width, eps) : 1.f;
#pragma unroll 1
  for (u32 column = threadIdx.x * PIECE; column < width; column += ROW_THREADS * PIECE) {
    Piece piece = load_piece(x + column);
    if (gain) {
      const Piece gains = load_piece(gain + column);
#pragma unroll
      for (u32 i = 0; i < PIECE; i++) piece.at[i] = piece.at[i] * scale * gains.at[i];
    }
    visit(column, piece);
  }
}

// A block for each row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 12) rms_norm(const Norm p) {
  await_earlier_kernels();
  bf16* out = p.out.row(blockIdx.x);
  each_normed_piece(p.residual.row(blockIdx.x), p.width, p.gain, p.eps,
                    [&](u32 column, const Piece& x) { store_piece(out + column, x); });
}

// A block for each run of each row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 12) add_branch(const AddBranch p) {
  await_earlier_kernels();
  const u32 row = blockIdx.x / p.runs;
  const u32 start = blockIdx.x % p.runs * p.run_width;
  const float stream_scale = p.stream_scale ? *p.stream_scale : 1.f;
  float* residual = p.residual.row(row) + start;
  each_normed_piece(p.branch.row(row) + start, p.run_width, p.gain, p.eps, [&](u32 column, const Piece& x) {
    Piece sum = p.accumulate ? load_piece(residual + column) : Piece{};
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) sum.at[i] = (sum.at[i] + p.scale * x.at[i]) * stream_scale;
    store_piece(residual + column, sum);
  });
}

// `x` times `scale`, and then times any gain.
DEVICE Piece scaled(Piece x, float scale, const float* gain, u32 column) {
  const Piece gains = gain ? load_piece(gain + column) : Piece{{1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f}};
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) x.at[i] = x.at[i] * scale * gains.at[i];
  return x;
}

// A block for each half of each row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) pair_rows(const Pair p) {
  await_earlier_kernels();
  const u32 row = blockIdx.x / 2;
  const bool hidden = blockIdx.x % 2;
  const float* x = !hidden ? p.embedded.row(row) : row == 0 ? p.first : p.residual.row(row - 1);
  // The residual needs the model's final norm first.
  const float* final_gain = hidden && row > 0 ? p.gains[2] : nullptr;
  const float final_scale = final_gain ? inverse_rms(x, p.width, p.eps[2]) : 1.f;
  __syncthreads();
  auto load = [&](u32 column) { return x ? scaled(load_piece(x + column), final_scale, final_gain, column) : Piece{}; };
  const float scale = inverse_rms_of(load, p.width, hidden ? p.eps[1] : p.eps[0]);
  const float* gain = hidden ? p.gains[1] : p.gains[0];
  bf16* out = p.out.row(row) + hidden * p.width;
#pragma unroll 1
  for (u32 column = threadIdx.x * PIECE; column < p.width; column += ROW_THREADS * PIECE)
    store_piece(out + column, scaled(load(column), scale, gain, column));
}

// A block for each page that the rows finish, and one for the last row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) carry_row(const Carry p) {
  await_earlier_kernels();
  const bool last = blockIdx.x == gridDim.x - 1;
  const u32 end = (p.position / SNAPSHOT_GRID + blockIdx.x + 1) * SNAPSHOT_GRID;
  float* hidden = last ? p.hidden : snapshot_at(p.snapshots, end);
  if (!hidden) return;
  const float* residual = p.residual.row((last ? p.rows : end - p.position) - 1);
  each_normed_piece(residual, p.width, p.gain, p.eps, [&](u32 column, const Piece& x) {
    store_piece(hidden + column, x);
    store_piece(hidden + p.hidden_pitch + column, x);
  });
}

template <class T>
DEVICE void add_bias(const Bias& p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  T* out = static_cast<T*>(p.out.data) + row * p.out.pitch + column;
  Piece x = load_piece(out);
  const Piece bias = load_piece(p.bias + column);
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) x.at[i] += bias.at[i];
  store_piece(out, x);
}

extern "C" __global__ void __launch_bounds__(THREADS) bias_f32(const Bias p) { add_bias<float>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) bias_bf16(const Bias p) { add_bias<bf16>(p); }

extern "C" __global__ void __launch_bounds__(THREADS) rescale(const Rescale p) {
  await_earlier_kernels();
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  Piece x = load_piece(p.out.row(row) + column);
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) {
    x.at[i] *= p.scale;
    if (p.cap != 0.f) x.at[i] = soft_cap(x.at[i], p.cap);
  }
  store_piece(p.out.row(row) + column, x);
}
