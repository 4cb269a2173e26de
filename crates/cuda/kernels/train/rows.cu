// The backward steps that only stream rows through, sums over rows in a fixed order, and the loss.
#include "train/runs.cuh"

constexpr u32 THREADS = Extent::THREADS;

struct GatedBack {
  Matrix<const bf16> gate, input, out_gradient;
  Matrix<bf16> gate_gradient, input_gradient;
  Extent extent;
};

constexpr float LIMIT = 7.f;

// `activation` gives its value and its slope. If it CLAMPS, the input is held within the limit, and has 1 added.
template <bool CLAMPS = false, class Activation>
DEVICE void gated_back(const GatedBack& p, Activation activation) {
  u32 row, column;
  if (!p.extent.locate(row, column)) return;
  Piece gate = load_piece(p.gate.row(row) + column), input = load_piece(p.input.row(row) + column);
  const Piece gradient = load_piece(p.out_gradient.row(row) + column);
#pragma unroll
  for (u32 i = 0; i < PIECE; i++) {
    const float2 at = activation(gate.at[i]);
    const bool passes = !CLAMPS || fabsf(input.at[i]) <= LIMIT;
    if (CLAMPS) input.at[i] = fminf(fmaxf(input.at[i], -LIMIT), LIMIT) + 1.f;
    gate.at[i] = gradient.at[i] * input.at[i] * at.y, input.at[i] = passes ? gradient.at[i] * at.x : 0.f;
  }
  store_piece(p.gate_gradient.row(row) + column, gate);
  store_piece(p.input_gradient.row(row) + column, input);
}

extern "C" __global__ void __launch_bounds__(THREADS) swiglu_back(const GatedBack p) {
  gated_back(p, [](float x) { return float2{x * sigmoid(x), silu_slope(x)}; });
}

extern "C" __global__ void __launch_bounds__(THREADS) gate_back(const GatedBack p) {
  gated_back(p, [](float x) { return float2{sigmoid(x), sigmoid(x) * sigmoid(-x)}; });
}

// See glu_factors in activation.cuh for these two.
extern "C" __global__ void __launch_bounds__(THREADS) geglu_back(const GatedBack p) {
  gated_back(p, [](float x) {
    constexpr float LINEAR = 1.5957691216057308f, CUBIC = 0.044715f * LINEAR;
    const float open = sigmoid(x * fmaf(CUBIC * x, x, LINEAR));
    return float2{x * open, open * fmaf(x * fmaf(3.f * CUBIC * x, x, LINEAR), 1.f - open, 1.f)};
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) clamped_swiglu_back(const GatedBack p) {
  gated_back<true>(p, [](float x) {
    const float low = fminf(x, LIMIT);
    return float2{low * sigmoid(1.702f * low), x <= LIMIT ? silu_slope(1.702f * x) : 0.f};
  });
}

struct SumRows {
  Matrix<const bf16> from;
  Matrix<float> partials;
  Extent extent;  // of the partials, each of which strides over the rows
  u64 rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) sum_rows(const SumRows p) {
  u32 partial, column;
  if (!p.extent.locate(partial, column)) return;
  Run<PIECE> sum = {};
#pragma unroll 4
  for (u32 row = partial; row < p.rows; row += p.extent.rows) sum += Run<PIECE>::load(p.from.row(row) + column);
  sum.store(p.partials.row(partial) + column);
}

struct AddPartials {
  Matrix<const float> partials;
  float* gradient;
  u32 count, width;
};

// A block for each 8 columns, with a float of shared memory for each thread.
extern "C" __global__ void __launch_bounds__(THREADS) add_partials(const AddPartials p) {
  float* const sums = reinterpret_cast<float*>(dynamic_shared());
  const u32 column = blockIdx.x * PIECE + threadIdx.x % PIECE, count = column < p.width ? p.count : 0;
  float sum = 0.f;
#pragma unroll 8
  for (u32 row = threadIdx.x / PIECE; row < count; row += THREADS / PIECE) sum += p.partials.row(row)[column];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= PIECE || column >= p.width) return;
  for (u32 other = PIECE; other < THREADS; other += PIECE) sum += sums[other + threadIdx.x];
  p.gradient[column] += sum;
}

struct EmbedBack {
  Matrix<const float> residual;
  Matrix<float> table;
  const u32 *tokens, *rows, *starts;  // the rows sorted by token, and where each token's start among them
  Extent extent;                      // distinct tokens, by runs of 4 columns
};

extern "C" __global__ void __launch_bounds__(THREADS) embed_back(const EmbedBack p) {
  u32 index, column;
  if (!p.extent.locate<4>(index, column)) return;
  const u32 start = p.starts[index], end = p.starts[index + 1];
  float* to = p.table.row(p.tokens[p.rows[start]]) + column;
  Four sum = {};
#pragma unroll 8
  for (u32 at = start; at < end; at++) sum += Four::load(p.residual.row(p.rows[at]) + column);
  sum += Four::load(to);
  sum.store(to);
}

template <class From>
struct Move {
  Matrix<const From> from;
  Matrix<bf16> to;
  const u32* rows;
  Extent extent;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather(const Move<bf16> p) {
  u32 row, column;
  if (p.extent.locate(row, column)) store_piece(p.to.row(row) + column, load_piece(p.from.row(p.rows[row]) + column));
}

// With no source, it writes zeros.
extern "C" __global__ void __launch_bounds__(THREADS) scatter(const Move<float> p) {
  u32 row, column;
  if (p.extent.locate(row, column))
    store_piece(p.to.row(p.rows[row]) + column, p.from.data ? load_piece(p.from.row(row) + column) : Piece{});
}

struct CrossEntropy {
  Matrix<bf16> logits;
  const u32* labels;
  float* losses;
  u32 vocab, learns;
  float scale, cap;
};

#ifndef CAPPED
#define CAPPED 0
#endif

// As soft_cap in activation.cuh.
DEVICE float capped(float x, float cap) {
  return CAPPED ? fmaf(2.f * cap, sigmoid(__fdividef(2.f * x, cap)), -cap) : x;
}

// A block for each row. If it learns, the logits become `scale` times their gradient.
extern "C" __global__ void __launch_bounds__(1024, 2) cross_entropy(const CrossEntropy p) {
  float* const room = reinterpret_cast<float*>(dynamic_shared());
  bf16* const row = p.logits.row(blockIdx.x);
  const u32 label = p.labels[blockIdx.x], pieces = div_up(p.vocab, PIECE);
  const float wanted = capped(to_float(row[label]), p.cap);
  auto load = [&](u32 piece) {
    Piece x = load_piece(row + piece * PIECE);
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) x.at[i] = capped(x.at[i], p.cap);
    if (piece + 1 == pieces)
#pragma unroll
      for (u32 i = 0; i < PIECE; i++) x.at[i] = piece * PIECE + i < p.vocab ? x.at[i] : minus_infinity();
    return x;
  };

  // Logits are scaled to powers of 2.
  float top = -1e30f, total = 0.f;
#pragma unroll 2
  for (u32 piece = threadIdx.x; piece < pieces; piece += blockDim.x) {
    const Piece x = load(piece);
    float next = x.at[0];
#pragma unroll
    for (u32 i = 1; i < PIECE; i++) next = fmaxf(next, x.at[i]);
    next = fmaxf(next * LOG2_E, top);
    total *= fast_exp2(top - next), top = next;
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) total += fast_exp2(fmaf(x.at[i], LOG2_E, -top));
  }
  const float warp_top = from_sort_key(warp_max(sort_key(top)));
  if (lane_id() == 0) room[warp_id()] = warp_top;
  __syncthreads();
  const float highest = from_sort_key(warp_max(sort_key(room[min(lane_id(), blockDim.x / 32 - 1)])));
  const float log_total = highest + log2f(block_sum(total * fast_exp2(top - highest), room + 32));
  if (threadIdx.x == 0) p.losses[blockIdx.x] = fmaf(wanted, -LOG2_E, log_total) / LOG2_E;
  if (!p.learns) return;

  // From the end, which is the likeliest to be in the cache.
#pragma unroll 2
  for (int piece = int(pieces - 1 - threadIdx.x); piece >= 0; piece -= int(blockDim.x)) {
    Piece x = load(piece);
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) {
      const float tanh = CAPPED ? fmaxf(__fdividef(x.at[i], p.cap), -1.f) : 0.f;
      x.at[i] = p.scale * (fast_exp2(fmaf(x.at[i], LOG2_E, -log_total)) - (piece * PIECE + i == label ? 1.f : 0.f));
      if (CAPPED) x.at[i] *= fmaf(-tanh, tanh, 1.f);
    }
    store_piece(row + piece * PIECE, x);
  }
}
