// A linear task with one row. The input is small, so each band of a tile reads all of it again, and the warps meet
// only at the tile's end. A step multiplies a band by PAGE_COLUMNS of the input. The weights of a tile's first step
// are in registers before the wait, where they cost no time and leave their pages to the loader.
#pragma once
#include "megakernel/events.cuh"
#include "megakernel/linear/epilogue.cuh"

// The first warps write the results, and the one after them works out the input's scale.
constexpr u32 WRITERS = TILE_GROUPS / 8;
constexpr u32 SCALER = WRITERS;
static_assert(TILE_GROUPS % 8 == 0 && SCALER < WARPS && BAND_GROUPS == 4, "a band is two pairs, and a writer has four");

// A thread's pieces of the input for one step. Each is replaced by the next step's as soon as it has been used.
// Past the depth it keeps an earlier piece, which meets weights of zero.
struct Input {
  const uint4 *first, *next;
  int depth, left;  // from `first` and from `next`
  uint4 x[UNITS] = {};

  DEVICE Input(const Context& c, u32 thread) {
    u32 column = thread / 32 * 32 + thread % 4 * 8;
    first = next = reinterpret_cast<const uint4*>(c.input_at(c.task.linear.input, 0, column));
    depth = left = c.task.linear.depth - column;
  }

  DEVICE void load(u32 unit) {
    if (int(unit * BLOB_COLUMNS) < left) x[unit] = next[unit * BLOB_COLUMNS / 8];
  }

  DEVICE void advance(bool wraps) {
    next = wraps ? first : next + PAGE_COLUMNS / 8;
    left = wraps ? depth : left - PAGE_COLUMNS;
  }
};

using Sums = float[BAND_GROUPS / 2][4];
using Pieces = uint4[BAND_GROUPS][UNITS];

DEVICE void multiply(float (&sum)[4], uint4 a, uint4 b, uint4 x) {
  mma(sum, {a.x, b.x, a.y, b.y}, x.x, x.y);
  mma(sum, {a.z, b.z, a.w, b.w}, x.z, x.w);
}

// Reads the first step of a band with `groups` groups.
template <class F>
DEVICE void read_ahead(Pieces& pieces, Pages& pages, u32 groups, const Reach& r) {
  constexpr u32 PITCH = Reader<F>::PITCH;
  constexpr u32 PAGE_GROUPS = page_groups(PITCH);
  u32 slot = 0;
#pragma unroll
  for (u32 group = 0; group < BAND_GROUPS; group++) {
    if (group && group >= groups) break;
    if (group % PAGE_GROUPS == 0) slot = pages.take();
    const char* start = shared().pages[slot] + group % PAGE_GROUPS * PITCH;
    if constexpr (TWELVE_BITS) {
      read_twelve_bits(reinterpret_cast<uint4(&)[1][UNITS]>(pieces[group]), {start}, 1, r);
    } else {
      Reader<F> reader;
      reader.open(start, r);
#pragma unroll
      for (u32 unit = 0; unit < UNITS; unit++) pieces[group][unit] = reader.piece(unit, r);
    }
    if ((group + 1) % PAGE_GROUPS == 0 || group + 1 == groups) Pages::release_slot(r.thread % 32, slot);
  }
}

// A step for the pairs from FIRST to END of a band, as many at a time as share a page. A lone last group is paired with
// whatever its page holds, and that one's sums are dropped.
template <class F, u32 END, u32 FIRST = 0>
DEVICE void multiply_step(Sums& sums, Input& in, Pages& pages, u32 groups, const Reach& r) {
  constexpr u32 PITCH = Reader<F>::PITCH;
  constexpr u32 PAGE_GROUPS = page_groups(PITCH);
  constexpr u32 COUNT = PAGE_GROUPS == 4 ? END : 1;
  u32 slot = pages.take();
  u32 second = PAGE_GROUPS == 1 && 2 * FIRST + 1 < groups ? pages.take() : slot;
  auto release = [&] {
    Pages::release_slot(r.thread % 32, slot);
    if (second != slot) Pages::release_slot(r.thread % 32, second);
  };
  auto start = [&](u32 i) { return shared().pages[i ? second : slot] + i % PAGE_GROUPS * PITCH; };
  if constexpr (TWELVE_BITS) {
    uint4 pieces[2][UNITS];
    read_twelve_bits(pieces, {start(0), start(1)}, groups - 2 * FIRST, r);
    release();
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) {
      multiply(sums[FIRST], pieces[0][unit], pieces[1][unit], in.x[unit]);
      if (FIRST + 1 == END) in.load(unit);
    }
  } else {
    Reader<F> readers[2 * COUNT];
#pragma unroll
    for (u32 i = 0; i < 2 * COUNT; i++) readers[i].open(start(i), r);
    if (Reader<F>::READS_AT_OPEN) release();
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) {
#pragma unroll
      for (u32 i = 0; i < COUNT; i++)
        multiply(sums[FIRST + i], readers[2 * i].piece(unit, r), readers[2 * i + 1].piece(unit, r), in.x[unit]);
      if (FIRST + COUNT == END) in.load(unit);
    }
    if (!Reader<F>::READS_AT_OPEN) release();
  }
  if constexpr (FIRST + COUNT < END) multiply_step<F, END, FIRST + COUNT>(sums, in, pages, groups, r);
}

// The steps of a band that take the last `columns` of the depth. It leaves the warp's sums in `space`.
template <class F, u32 PAIRS>
DEVICE void multiply_band(Sums& sums, Input& in, Pages& pages, u32 groups, int columns, u32 thread, float2* space) {
#pragma unroll 1
  for (; columns > 0; columns -= PAGE_COLUMNS) {
    Reach r{thread, in.left};
    in.advance(columns <= int(PAGE_COLUMNS));
    multiply_step<F, PAIRS>(sums, in, pages, groups, r);
  }
#pragma unroll
  for (u32 pair = 0; pair < PAIRS; pair++) {
    float (&sum)[4] = sums[pair];
    if (thread % 4 == 0) space[8 * pair] = {sum[0], sum[2]};
    sum[0] = sum[1] = sum[2] = sum[3] = 0.f;
  }
}

// Adds up the warps' sums.
DEVICE void finish(const Context& c, const Groups& tile, const Outputs& outputs) {
  float2 total{};
#pragma unroll
  for (u32 warp = 0; warp < WARPS; warp++) {
    float2 part = shared().work.sums[warp][0][thread_id()];
    total.x += part.x;
    total.y += part.y;
  }
  float scale = shared().input_scale;
  outputs.store(c, 0, total, HAS_BLOBS && c.task.linear.blob_bytes[tile.part] ? scale * UNSHRINK : scale);
}

DEVICE bool run_linear(const Context& c, Pages& pages) {
  Groups tile(c.task);
  int depth = c.task.linear.depth;
  for (bool again = false; tile.count; tile.advance(), again = true) {
    u32 thread = thread_id();
    u32 format = c.task.linear.formats[tile.part];
    bool writes = thread / 32 * 8 < tile.count;
    // A value that is set on only some paths would hold its register all through the kernel.
    Outputs outputs{};
    Pieces pieces = {};
    Input in(c, thread);
    if (writes) outputs.locate(c, tile);
    with_format(format, [&](auto f) { read_ahead<decltype(f)>(pieces, pages, tile.count, {thread, in.left}); });

    if (again)
      consumers_meet();  // the last tile's sums have been read
    else if (!await(c))
      return false;
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) in.load(unit);
    if (writes) outputs.load_operands(c);
    if (!again && thread / 32 == SCALER) {
      float scale = input_scales(c, c.task.linear, 0);
      if (thread % 32 == 0) shared().input_scale = scale;
    }

    Sums sums = {};
    in.advance(depth <= int(PAGE_COLUMNS));
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) {
#pragma unroll
      for (u32 pair = 0; pair < BAND_GROUPS / 2; pair++)
        multiply(sums[pair], pieces[2 * pair][unit], pieces[2 * pair + 1][unit], in.x[unit]);
      in.load(unit);
    }
    with_format(format, [&](auto f) {
      float2* space = &shared().work.sums[thread / 32][0][thread % 32 / 4];
      int groups = tile.count;
      int columns = depth - PAGE_COLUMNS;
#pragma unroll 1
      for (; groups > 2; groups -= BAND_GROUPS) {
        multiply_band<decltype(f), 2>(sums, in, pages, groups, columns, thread, space);
        space += 4 * BAND_GROUPS;
        columns = depth;
      }
      if (groups > 0) multiply_band<decltype(f), 1>(sums, in, pages, groups, columns, thread, space);
    });
    consumers_meet();
    if (writes) finish(c, tile, outputs);
  }
  return true;
}
