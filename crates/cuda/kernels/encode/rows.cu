// An encoder's steps that only stream rows. src/encode/params.rs defines their parameters.
#include "activation.cuh"
#include "generated/encode.cuh"
#include "train/runs.cuh"

constexpr u32 THREADS = Extent::THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) sum_tables(const SumTables p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  Run<PIECE> sum = {};
#pragma unroll
  for (u32 i = 0; i < MAX_TABLES; i++)
    if (p.keys[i]) sum += Run<PIECE>::load(p.tables[i].row(p.keys[i][row]) + column);
  sum.store(p.residual.row(row) + column);
}

// A warp takes a row, and reads it again from the cache for each of its sums.
extern "C" __global__ void __launch_bounds__(THREADS) normalise(const Normalise p) {
  const u32 row = blockIdx.x * (THREADS / 32) + warp_id();
  if (row >= p.rows) return;
  float* const residual = p.residual.row(row);
  auto each_four = [&](auto visit) {
    for (u32 column = 4 * lane_id(); column < p.width; column += 4 * 32) {
      Four x = Four::load(residual + column);
      if (p.pending_bias) x += Four::load(p.pending_bias + column);
      visit(column, x);
    }
  };

  float sum = 0.f, squares = 0.f;
  if (p.bias) each_four([&](u32, Four x) { sum += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); });
  const float mean = warp_sum(sum) / float(p.width);
  each_four([&](u32, Four x) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) squares = fmaf(x.at[i] - mean, x.at[i] - mean, squares);
  });
  const float scale = rsqrtf(warp_sum(squares) / float(p.width) + p.eps);

  each_four([&](u32 column, Four x) {
    Four y = Four::load(p.gain + column);
#pragma unroll
    for (u32 i = 0; i < 4; i++) y.at[i] *= (x.at[i] - mean) * scale;
    if (p.bias) y += Four::load(p.bias + column);
    if (p.in_place)
      y.store(residual + column);
    else if (p.pending_bias)
      x.store(residual + column);
    if (p.out.data) y.store(p.out.row(row) + column);
  });
}

// max(x, 0) - |x| Q(|x|), where the normal distribution's tail Q is Abramowitz and Stegun's 26.2.17.
DEVICE float gelu(float x) {
  const float size = fabsf(x), t = __fdividef(1.f, fmaf(size, 0.2316419f, 1.f));
  const float high = fmaf(fmaf(0.5307027f, t, -0.726576f), t, 0.7107069f);
  const float series = fmaf(fmaf(high, t, -0.14224837f), t, 0.1274148f) * t;
  return fmaf(-size * fast_exp2(-0.5f * LOG2_E * x * x), series, fmaxf(x, 0.f));
}

DEVICE float apply(Pointwise function, float x) {
  switch (function) {
    case IDENTITY: return x;
    case EXACT_GELU: return gelu(x);
    case APPROXIMATE_GELU: return activate<GELU_TANH>(x, 1.f);
    case TANH: return soft_cap(x, 1.f);
  }
  __builtin_unreachable();
}

template <class T>
DEVICE T* row_of(const Matrix<void>& matrix, u32 row) {
  return static_cast<T*>(matrix.data) + row * matrix.pitch;
}

template <class T>
DEVICE void finish_product(const Finish& p) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  T* const place = row_of<T>(p.out, row) + column;
  Run<PIECE> x = Run<PIECE>::load(place);
  if (p.bias) x += Run<PIECE>::load(p.bias + column);
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) x.at[i] = apply(p.function, x.at[i]);
  x.store(place);
}

extern "C" __global__ void __launch_bounds__(THREADS) finish_bf16(const Finish p) { finish_product<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) finish_f32(const Finish p) { finish_product<float>(p); }

// A thread takes four columns of a sample, in the order of its rows.
template <class T>
DEVICE void pool(const Pool& p) {
  u32 sample, column;
  if (!p.extent.locate<4>(sample, column)) return;
  const u32 first = p.spans[2 * sample], end = p.spans[2 * sample + 1];
  Four total = Four::load(p.residual.row(first) + column);
#pragma unroll 4
  for (u32 row = first + 1; row < end; row++) {
    const Four x = Four::load(p.residual.row(row) + column);
#pragma unroll
    for (u32 i = 0; i < 4; i++) total.at[i] = p.takes_max ? fmaxf(total.at[i], x.at[i]) : total.at[i] + x.at[i];
  }
#pragma unroll
  for (u32 i = 0; i < 4; i++) total.at[i] /= p.takes_max ? 1.f : float(end - first);
  total.store(row_of<T>(p.out, sample) + column);
}

extern "C" __global__ void __launch_bounds__(THREADS) pool_bf16(const Pool p) { pool<bf16>(p); }
extern "C" __global__ void __launch_bounds__(THREADS) pool_f32(const Pool p) { pool<float>(p); }
