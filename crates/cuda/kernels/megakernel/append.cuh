// The norms and RoPE of a row's queries and keys, and the append of its keys and values to the cache.
#pragma once
#include "megakernel/events.cuh"
#include "megakernel/splits.cuh"
#include "rope.cuh"

// A layer that reads another's cache has only queries.
DEVICE bool appends(const Attention& op) { return !has(SHARED_CACHE) || op.appends; }

// One of the heads that a key head's group projects: its queries, then its key, then its value.
template <u32 HEAD_TILES>
struct Member : Rotor<2 * HEAD_TILES> {
  using Base = Rotor<2 * HEAD_TILES>;
  const float* source;

  DEVICE void make(const Context& c, u32 row, u32 kv_head, u32 member) {
    const Attention& op = c.task.attention;
    bool key = member == op.group;
    bool value = member > op.group;
    u32 column = key     ? op.key_column + kv_head * op.dim
                 : value ? op.value_column + kv_head * op.dim
                         : (kv_head * op.group + member) * op.dim;
    source = c.row_of<float>(op.qkv, row) + column;

    const float* gain = value ? nullptr : op.gains[key];
    bool normalises_value = has(VALUE_NORM) && value && op.normalises_values;
    float eps = op.eps[normalises_value ? 2 : key];
    u32 pairs = value ? 0 : op.pairs;
    u32 position = c.position(row) - shared().extents[row].rope_lag;
    Base::make({gain || normalises_value, gain, op.frequencies, op.dim, pairs, eps, op.rope_scale}, position);
  }
  DEVICE void load() { Base::load(source); }
};

// A warp has one member of one row at a time.
template <u32 HEAD_TILES>
DEVICE bool rotate_and_append(const Context& c) {
  const Attention& op = c.task.attention;
  u32 members = op.group + 2 * appends(op);
  u32 kv_head = c.task.begin;
  for (u32 item = warp_id();; item += WARPS) {
    u32 member = item % members;
    u32 own_row = c.task.row_begin + item / members;
    if (item >= WARPS && own_row >= c.row_end()) return true;
    u32 row = min(own_row, c.params.row_count - 1);
    u32 position = c.position(row);
    char* tiles = head_in_page(c, cache_page(c, row, position / PAGE_POSITIONS), kv_head, HEAD_TILES);
    if (member > op.group) tiles += HEAD_TILES * CACHE_TILE_BYTES;
    Member<HEAD_TILES> head{};
    head.make(c, row, kv_head, member);
    if (item < WARPS && !await(c)) return false;
    if (own_row >= c.row_end()) return true;

    float x[2 * HEAD_TILES];
    head.load();
    head.finish(x);
#pragma unroll
    for (u32 i = 0; i < 2 * HEAD_TILES; i++) {
      u32 d = lane_id() + 32 * i;
      if (member >= op.group) {
        Encoded(x[i]).store(tiles + i / 2 * CACHE_TILE_BYTES, position % PAGE_POSITIONS, d);
      } else if (d < op.dim) {
        c.row_of<bf16>(op.queries, row)[(kv_head * op.group + member) * op.dim + d] = to_bf16(x[i]);
      }
    }
  }
}

DEVICE bool run_rope(const Context& c) {
  return with_head_size(c, [&](auto size) { return rotate_and_append<decltype(size)::TILES>(c); });
}

// The same within an attention task, for its one row. `head` is loaded with the warp's first member. Queries go to
// the workspace; a key or a value goes both to the cache and to `tiles`, at position `newest`.
template <u32 HEAD_TILES>
DEVICE void fold_rope(const Context& c, Member<HEAD_TILES>& head, const Tiles<HEAD_TILES, HEAD_TILES, CONSUMERS>& tiles,
                      u32 group, u32 members, u32 newest) {
#pragma unroll 1
  for (u32 member = warp_id(); member < members; member += WARPS) {
    if (member >= WARPS) {
      head.make(c, 0, c.task.begin / group, member);
      head.load();
    }
    float x[2 * HEAD_TILES];
    head.finish(x);
    if (member < group) {
      bf16* query = shared().work.attention.queries[member] + query_slot(lane_id());
#pragma unroll
      for (u32 i = 0; i < 2 * HEAD_TILES; i++) query[32 * i] = to_bf16(x[i]);
      continue;
    }
#pragma unroll
    for (u32 i = 0; i < 2 * HEAD_TILES; i++) {
      u32 tile = (member > group) * HEAD_TILES + i / 2;
      u32 d = lane_id() + 32 * i;
      Encoded number(x[i]);
      number.store(tiles[tile], newest, d);
      number.store(tiles.origin + tile * CACHE_TILE_BYTES, newest, d);
    }
  }
}
