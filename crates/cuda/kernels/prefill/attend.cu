// Causal attention of a chunk over the paged cache, with an online softmax. It may be WINDOWED, and have SINKS.
// With a window, the rows of a picture may see each other.
//
// A query is one head of one row. The queries that share a key head are numbered row by row, and a block takes
// BLOCK_QUERIES of them, so its keys and values serve the whole group. Every query meets the pages in order, and a page
// that it cannot see changes none of its sums: its bits do not depend on the chunk.
#include "prefill/attend/fetch.cuh"
#include "prefill/attend/products.cuh"
#include "prefill/attend/softmax.cuh"

// The last queries see the most pages, so they go first. Where two blocks on each SM are the whole grid, the second
// ones go the other way, so that each SM has about as many pages.
DEVICE u32 block_rank(u32 sms) {
  const bool folded = RESIDENT_BLOCKS == 2 && gridDim.x <= 2 * sms && blockIdx.x >= sms;
  return folded ? blockIdx.x - sms : gridDim.x - 1 - blockIdx.x;
}

struct Block {
  const Attend& p;
  char* const buffers = dynamic_shared();
  char* const queries = buffers + BUFFERS * SLICE_BYTES;
  // The first of this warp's tiles of them.
  char* const own_queries = queries + column_part() * QUERY_TILE_BYTES + warp_query() * TILE_ROW_BYTES;

  const u32 rank = block_rank(p.sms);
  const u32 group = p.cache.query_heads / p.cache.kv_heads;
  const u32 kv_head = rank % p.cache.kv_heads;
  const u32 first = rank / p.cache.kv_heads * BLOCK_QUERIES;
  const u32 warp_first = first + warp_query();

  const bool is_causal = !WINDOWED || p.horizon == 0;
  // The position of the block's first row, and the end of those that its last row sees.
  const u32 start = p.cache.position + first / group;
  const u32 end = is_causal ? p.cache.position + min((first + BLOCK_QUERIES - 1) / group + 1, p.rows) : u32(p.horizon);
  // Where the first page that they see starts. Earlier pages may not exist.
  const u32 begin = WINDOWED ? (start + 1 - min(start + 1, p.window)) / PAGE_POSITIONS * PAGE_POSITIONS : 0;

  // Calls visit(piece in shared memory, row, head, first dimension) for this lane's pieces of its warp's tiles.
  template <class Visit>
  DEVICE void each_piece(Visit visit) const {
#pragma unroll 1
    for (u32 base = 0; base < WARP_QUERIES; base += 4) {
      const u32 query = base + lane_id() / 8;
      const u32 row = (warp_first + query) / group;
      const u32 head = kv_head * group + (warp_first + query) % group;
#pragma unroll
      for (u32 tile = 0; tile < OWN_TILES * COLUMN_PARTS; tile += COLUMN_PARTS) {
        char* piece = own_queries + tile * QUERY_TILE_BYTES + piece_offset(query, lane_id() % 8);
        visit(reinterpret_cast<bf16*>(piece), row, head, (tile + column_part()) * TILE_DIMS + lane_id() % 8 * PIECE);
      }
    }
  }

  // The copies join the next group that is committed.
  DEVICE void fetch_queries() const {
    const u32 dim = p.cache.dim;
    each_piece([&](bf16* piece, u32 row, u32 head, u32 d) {
      const bool valid = row < p.rows && d < dim;
      const bf16* from = valid ? p.queries.row(row) + head * dim + d : p.queries.data;
      if (dim % PIECE == 0) return copy_async(piece, from, valid);
#pragma unroll 1
      for (u32 i = 0; i < PIECE; i++) piece[i] = valid && d + i < dim ? from[i] : bf16(0);
    });
  }

  DEVICE void store_outputs() const {
    const u32 dim = p.cache.dim;
    each_piece([&](bf16* piece, u32 row, u32 head, u32 d) {
      if (row >= p.rows || d >= dim) return;
      bf16* to = p.out.row(row);
      u32 column = head * dim + d;
      if (dim % PIECE == 0) {
        *reinterpret_cast<uint4*>(to + column) = *reinterpret_cast<uint4*>(piece);
        return;
      }
#pragma unroll 1
      for (u32 i = 0; i < min(PIECE, dim - d); i++) to[column++] = piece[i];
      if (column == p.cache.query_heads * dim)
        while (column % PIECE) to[column++] = 0;
    });
  }

  // Past the block's end, it is the last page.
  DEVICE const char* page_at(u32 position) const { return keys_at(p.cache, min(position, end - 1), kv_head); }

  // For the page that starts at `position`.
  DEVICE void hide_unseen(Scores& scores, u32 position) const {
    const int ahead = int(p.cache.position - position);
    // Rows that share a horizon are masked as one row, just before it.
    if (position + PAGE_POSITIONS > start)
      mask(scores, warp_first, is_causal ? group : ~0u, is_causal ? ahead : int(end - 1 - position),
           [](int key, int query) { return key > query; });
    if (WINDOWED && end - position > p.window)
      mask(scores, warp_first, group, ahead, [&](int key, int query) { return key <= query - int(p.window); });
  }

  // Makes what every thread has fetched visible to the products, and ends their use of the buffers before.
  DEVICE static void meet() {
    if (WARPGROUPS) fence_bulk_copies();
    __syncthreads();
  }

  // The buffers hold two whole pages, and the next arrives while this one is in use.
  DEVICE void attend_by_page(OnlineSoftmax& softmax) const {
    auto keys_of = [&](u32 position) { return buffers + position / PAGE_POSITIONS % 2 * 2 * SLICE_BYTES; };
    auto request = [&](const char* page, u32 position) {
      start_fetch(keys_of(position), page, 0, end - position);
      start_fetch(keys_of(position) + SLICE_BYTES, page + VALUES_OFFSET, 0, end - position);
      commit_copies();
    };
    const Products products(queries);
    request(page_at(begin), begin);
    const char* next_page = page_at(begin + PAGE_POSITIONS);
#pragma unroll 1
    for (u32 position = begin; position < end; position += PAGE_POSITIONS) {
      const u32 next = position + PAGE_POSITIONS;
      char* const keys = keys_of(position);
      char* const values = keys + SLICE_BYTES;
      wait_copies<0>();
      finish_fetch(keys);
      finish_fetch(values);
      meet();
      Scores scores;
      Weights weights;
      products.score(keys, 0, scores, [&] {
        if (next < end) request(next_page, next);
        next_page = page_at(next + PAGE_POSITIONS);
      });
      hide_unseen(scores, position);
      softmax.weigh(scores, p.scale * LOG2_E);
      round_weights(scores, weights);
      products.add_values(weights, values, 0, softmax.out, [] {});
    }
  }

  // The buffers are a ring. A page has a turn for each slice of its keys, and then for each of its values.
  DEVICE void attend_by_slice(OnlineSoftmax& softmax) const {
    constexpr u32 TURNS = 2 * SLICES;
    constexpr u32 AHEAD = BUFFERS - 1;
    auto buffer_of = [&](u32 turn) { return buffers + turn % BUFFERS * SLICE_BYTES; };
    // Past the end it commits an empty group, so that the same count is always pending.
    auto request = [&](const char* page, u32 position, u32 turn) {
      const char* from = page + turn / SLICES * VALUES_OFFSET;
      if (position < end) start_fetch(buffer_of(turn), from, turn % SLICES, end - position);
      commit_copies();
    };
    auto await = [&](u32 turn) {
      wait_copies<AHEAD - 1>();
      finish_fetch(buffer_of(turn));
      meet();
    };
    const Products products(queries);
    const char* page = page_at(begin);
#pragma unroll
    for (u32 turn = 0; turn < AHEAD; turn++) request(page, begin, turn);
#pragma unroll 1
    for (u32 position = begin; position < end; position += PAGE_POSITIONS) {
      const u32 next = position + PAGE_POSITIONS;
      // Each turn refills the buffer of the turn before.
      auto refill = [&](u32 turn) {
        const u32 later = turn + AHEAD;
        request(page, later < TURNS ? position : next, later % TURNS);
        if (later == TURNS - 1) page = page_at(next);
      };
      Scores scores;
      Weights weights;
#pragma unroll
      for (u32 turn = 0; turn < SLICES; turn++) {
        await(turn);
        products.score(buffer_of(turn), turn, scores, [&] { refill(turn); });
      }
      hide_unseen(scores, position);
      // With one slice under way at a time, the next must start before the softmax.
      await(SLICES);
      refill(SLICES);
      softmax.weigh(scores, p.scale * LOG2_E);
      round_weights(scores, weights);
      products.add_values(weights, buffer_of(SLICES), 0, softmax.out, [] {});
#pragma unroll
      for (u32 turn = SLICES + 1; turn < TURNS; turn++) {
        await(turn);
        products.add_values(weights, buffer_of(turn), turn - SLICES, softmax.out, [&] { refill(turn); });
      }
    }
    wait_copies<0>();
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS) attend(const Attend p) {
  await_earlier_kernels();
  const Block block{p};
  block.fetch_queries();
  OnlineSoftmax softmax;
  if constexpr (BUFFERS == 4 * SLICES)
    block.attend_by_page(softmax);
  else
    block.attend_by_slice(softmax);
  if (SINKS) softmax.add_sinks(p.sinks + block.kv_head * block.group, block.warp_first, block.group);
  softmax.finish(block.own_queries);
  __syncwarp();
  block.store_outputs();
}
