// Normalises and rotates a row's queries and keys, and appends its keys and values to the cache.
#include "prefill/paged.cuh"
#include "rope.cuh"

// The lanes that share a head, and the pieces that each of them has.
constexpr u32 LANES = HEAD_TILES > 2 ? 32 : PADDED_DIM / PIECE;
constexpr u32 LANE_PIECES = HEAD_TILES > MOST_NARROW_TILES ? 2 : 1;

// What a dimension, and its partner, are multiplied by at this row's position.
struct Factors {
  float own[PADDED_DIM], partner[PADDED_DIM];
};

// What the frequency of a pair is multiplied by, in the block's row.
DEVICE u32 rope_position(const Append& p, u32 pair) {
  if (p.grid_columns == 0) return p.rope_base + blockIdx.x;
  const u32 cell = u32(p.first_cell) + blockIdx.x;
  if (pair % 3 == 1 && pair / 3 < p.grid_sections[0]) return p.rope_base + cell / p.grid_columns;
  if (pair % 3 == 2 && pair / 3 < p.grid_sections[1]) return p.rope_base + cell % p.grid_columns;
  return p.rope_base;
}

DEVICE void find_factors(const Append& p, Factors& queries, Factors& keys) {
  for (u32 d = threadIdx.x; d < PADDED_DIM; d += ROW_THREADS) {
    const u32 own = min(d, p.cache.dim - 1);
    const u32 other = partner_of(own, p.pairs);
    auto gain = [](const float* gains, u32 at) { return gains ? gains[at] : 1.f; };
    const float4 gains = {gain(p.query_gain, own), gain(p.query_gain, other), gain(p.key_gain, own),
                          gain(p.key_gain, other)};
    const float scale = d < 2 * p.pairs ? p.scale : d < p.cache.dim ? 1.f : 0.f;
    float sine, cosine;
    const u32 pair = min(own, other);
    sin_cos(float(rope_position(p, pair)) * (other != own ? p.frequencies[pair] : 0.f), sine, cosine);
    cosine *= scale;
    sine *= d < p.pairs ? -scale : scale;
    queries.own[d] = gains.x * cosine;
    queries.partner[d] = gains.y * sine;
    keys.own[d] = gains.z * cosine;
    keys.partner[d] = gains.w * sine;
  }
}

// A thread's pieces of one head. Dimensions past the head's end are zero, as in the cache.
struct Share {
  Piece pieces[LANE_PIECES];
};

DEVICE u32 first_dim(u32 piece) { return (threadIdx.x % LANES + piece * LANES) * PIECE; }

DEVICE Share load_factors(const float* factors) {
  Share share;
#pragma unroll
  for (u32 j = 0; j < LANE_PIECES; j++) share.pieces[j] = load_piece(factors + first_dim(j) % PADDED_DIM);
  return share;
}

// By a whole warp.
DEVICE float inverse_rms(const Share& x, u32 dim, float eps) {
  float squares = 0.f;
#pragma unroll
  for (u32 j = 0; j < LANE_PIECES; j++) squares = add_squares(x.pieces[j], squares);
  return rsqrtf(__fdividef(warp_sum<LANES>(squares), float(dim)) + eps);
}

// Puts a key or a value in its head's part of a page, if it is `wanted`. By a whole warp.
DEVICE void store_in_cache(char* to, u32 slot, const Share& x, bool wanted) {
#pragma unroll
  for (u32 j = 0; j < LANE_PIECES; j++) {
    const u32 d = first_dim(j);
    const Piece& piece = x.pieces[j];
    const bool stored = wanted && d < PADDED_DIM;
    char* const tile = to + d / TILE_DIMS * CACHE_TILE_BYTES;
#if Q8_CACHE
    // Four neighbouring lanes have a block.
    u32 largest = 0;
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) largest = max(largest, magnitude_key(piece.at[i]));
    largest = max(largest, __shfl_xor_sync(FULL_WARP, largest, 1));
    largest = max(largest, __shfl_xor_sync(FULL_WARP, largest, 2));
    if (!stored) continue;
    const Q8Encoder encoder(largest);
    u32 codes[2] = {};
#pragma unroll
    for (u32 i = 0; i < PIECE; i++) codes[i / 4] |= u32(encoder.stored_code(piece.at[i])) << i % 4 * 8;
    *reinterpret_cast<uint2*>(tile + q8_code_offset(slot, d)) = {codes[0], codes[1]};
    if (d % Q8_BLOCK == 0) *reinterpret_cast<bf16*>(tile + q8_scale_offset(slot, d)) = encoder.stored_scale();
#else
    if (stored) store_piece(reinterpret_cast<bf16*>(tile + element_offset(slot, d)), piece);
#endif
  }
}

// The block's row, ROW_THREADS / LANES heads at a time.
template <bool WHOLE_PIECES>
struct Row {
  const Append& p;
  const u32 dim = p.cache.dim;

  // Each dimension's partner. With no pairs, that is the dimension itself.
  DEVICE Share load(u32 column, u32 head, u32 heads, u32 pairs) const {
    const Projected* from = p.qkv.row(blockIdx.x) + column + head * dim;
    Share x = {};
#pragma unroll
    for (u32 j = 0; j < LANE_PIECES; j++) {
      const u32 d = first_dim(j);
      if (head >= heads || d >= dim) continue;
      if (WHOLE_PIECES) x.pieces[j] = load_piece(from + partner_of(d, pairs));
#pragma unroll
      for (u32 i = 0; i < PIECE; i++)
        if (!WHOLE_PIECES && d + i < dim) x.pieces[j].at[i] = to_float(from[partner_of(d + i, pairs)]);
    }
    return x;
  }

  // By a whole warp.
  DEVICE Share load_rotated(u32 column, u32 head, u32 heads, const Share& own, const Share& partner, bool normed,
                            float eps) const {
    Share x = load(column, head, heads, 0);
    const Share y = load(column, head, heads, p.pairs);
    const float scale = normed ? inverse_rms(x, dim, eps) : 1.f;
#pragma unroll
    for (u32 j = 0; j < LANE_PIECES; j++)
#pragma unroll
      for (u32 i = 0; i < PIECE; i++) {
        float& value = x.pieces[j].at[i];
        value = fmaf(value, own.pieces[j].at[i], y.pieces[j].at[i] * partner.pieces[j].at[i]) * scale;
      }
    return x;
  }

  // By a whole warp.
  DEVICE void normalise_value(Share& value) const {
    const float scale = inverse_rms(value, dim, p.value_eps);
#pragma unroll
    for (u32 j = 0; j < LANE_PIECES; j++)
#pragma unroll
      for (u32 i = 0; i < PIECE; i++) value.pieces[j].at[i] *= scale;
  }

  DEVICE void write_queries(const Factors& factors) const {
    const u32 heads = p.cache.query_heads;
    const Share own = load_factors(factors.own);
    const Share partner = load_factors(factors.partner);
#pragma unroll 1
    for (u32 base = 0; base < heads; base += ROW_THREADS / LANES) {
      const u32 head = base + threadIdx.x / LANES;
      const Share x = load_rotated(0, head, heads, own, partner, p.query_gain != nullptr, p.query_eps);
#pragma unroll
      for (u32 j = 0; j < LANE_PIECES; j++) {
        const u32 d = first_dim(j);
        if (head >= heads || d >= dim) continue;
        bf16* to = p.queries.row(blockIdx.x) + head * dim + d;
        if (WHOLE_PIECES) store_piece(to, x.pieces[j]);
#pragma unroll
        for (u32 i = 0; i < PIECE; i++)
          if (!WHOLE_PIECES && d + i < dim) to[i] = to_bf16(x.pieces[j].at[i]);
      }
    }
  }

  DEVICE void write_cache(const Factors& factors, char* page, u32 slot) const {
    const u32 heads = p.cache.kv_heads;
    const Share own = load_factors(factors.own);
    const Share partner = load_factors(factors.partner);
#pragma unroll 1
    for (u32 base = 0; base < heads; base += ROW_THREADS / LANES) {
      const u32 head = base + threadIdx.x / LANES;
      Share value = load(p.value_column, head, heads, 0);
      const Share key = load_rotated(p.key_column, head, heads, own, partner, p.key_gain != nullptr, p.key_eps);
      if (p.norms_values) normalise_value(value);
      store_in_cache(page + head * HEAD_BYTES, slot, key, head < heads);
      store_in_cache(page + head * HEAD_BYTES + VALUES_OFFSET, slot, value, head < heads);
    }
  }
};

// A block for each row, with a Factors of shared memory for its queries and one for its keys.
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 6 / LANE_PIECES) append(const Append p) {
  await_earlier_kernels();
  Factors* factors = reinterpret_cast<Factors*>(dynamic_shared());
  const u32 position = p.cache.position + blockIdx.x;
  char* const page = p.cache.pages ? keys_at(p.cache, position, 0) : nullptr;
  find_factors(p, factors[0], factors[1]);
  __syncthreads();
  auto write = [&](auto row) {
    row.write_queries(factors[0]);
    if (p.cache.pages) row.write_cache(factors[1], page, position % PAGE_POSITIONS);
  };
  if ((p.cache.dim | p.pairs) % PIECE == 0)
    write(Row<true>{p});
  else
    write(Row<false>{p});
}
