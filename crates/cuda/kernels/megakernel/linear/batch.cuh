// A linear task with several rows. A slice of the input meets every group of a tile before the next is loaded.
#pragma once
#include "megakernel/events.cuh"
#include "megakernel/linear/epilogue.cuh"

constexpr u32 PAIRS = TILE_GROUPS / 2;

// Slices of the input that a warp holds or has under way: as many as its 168 registers allow.
constexpr u32 SLICES = ROWS <= 8 || (ROWS <= 32 && (!HAS_BLOBS || TWELVE_BITS) && __CUDA_ARCH__ < 1000) ? 2 : 1;

// With one slice of many rows, each piece is replaced by the next slice's as soon as it has been used.
constexpr bool REFILLS = SLICES == 1 && ROWS >= (TWELVE_BITS ? 64 : 32);

// A thread's place in the depth. Inputs and weights are zero from the depth up to a multiple of 8.
struct Input {
  static constexpr u32 TALL = 8;  // the rows that lie together
  const uint4* first;             // the thread's piece of the first unit
  u32 pitch;                      // in pieces, to the next octet
  int rows;                       // these two count from that piece
  u32 depth;

  DEVICE explicit Input(const Context& c) {
    const Linear& op = c.task.linear;
    u32 column = 32 * warp_id() + 8 * (lane_id() % 4);
    first = c.row_of<uint4>(op.input, 0) + thread_id();
    pitch = op.input.pitch / 2;
    rows = c.params.row_count - lane_id() / 4;
    depth = op.depth - min(column, op.depth);
  }
};

// A warp's share of PAGE_COLUMNS of the input.
struct Slice {
  uint4 x[UNITS][OCTETS];

  // Past 8 rows, those beyond the batch's end are read too. They hold anything, and their sums are dropped.
  // Past the depth a piece keeps what it had, which meets weights of zero.
  DEVICE void load(const Input& in, u32 column, u32 unit, int octet) {
    bool wanted = column + unit * 32 * WARPS < in.depth && (ROWS != 8 || 8 * octet < in.rows);
    load_if(x[unit][octet], in.first + unit * 4 * WARPS * Input::TALL, column + octet * in.pitch, wanted);
  }

  DEVICE void load(const Input& in, u32 column) {
    *this = {};
#pragma unroll
    for (u32 i = 0; i < OCTETS * UNITS; i++) load(in, column, i % UNITS, i / UNITS);
  }
};

using Sums = float[PAIRS][OCTETS][4];

// Multiplies COUNT pairs from FIRST on, in one run of code. A lone last group is paired with itself.
// With REFILLS, `refill(unit, octet)` follows each piece's use.
template <class F, u32 FIRST, u32 COUNT, class Refill>
DEVICE void multiply_pairs(Sums& sums, const Slice& slice, Pages& pages, const char*& page, u32 groups, const Reach& r,
                           Refill refill) {
  constexpr u32 PITCH = Reader<F>::PITCH;
  constexpr u32 PAGE_GROUPS = page_groups(PITCH);
  constexpr u32 END = 2 * (FIRST + COUNT);
  u32 slots[2 * COUNT] = {};
  const char* starts[2 * COUNT];
  Reader<F> readers[2 * COUNT];
#pragma unroll
  for (u32 i = 0; i < 2 * COUNT; i++) {
    u32 group = 2 * FIRST + i;
    bool present = i + 1 < 2 * COUNT || group < groups;
    if (group % PAGE_GROUPS == 0 && present) page = shared().pages[slots[i] = pages.take()];
    starts[i] = page + (present ? group : group - 1) % PAGE_GROUPS * PITCH;
  }
#pragma unroll
  for (u32 i = 0; i < 2 * COUNT && !TWELVE_BITS; i++) readers[i].open(starts[i], r);
  uint4 patched[2 * COUNT][UNITS] = {};
  if constexpr (TWELVE_BITS) read_twelve_bits(patched, starts, 2 * COUNT, r);
  auto piece = [&](u32 i, u32 unit) { return TWELVE_BITS ? patched[i][unit] : readers[i].piece(unit, r); };
#pragma unroll
  for (u32 unit = 0; unit < UNITS && REFILLS; unit++) {
    uint4 w[2 * COUNT];
#pragma unroll
    for (u32 i = 0; i < 2 * COUNT; i++) w[i] = piece(i, unit);
#pragma unroll
    for (u32 octet = 0; octet < OCTETS; octet++) {
      uint4 x = slice.x[unit][octet];
#pragma unroll
      for (u32 i = 0; i < 2 * COUNT; i += 2)
        mma(sums[FIRST + i / 2][octet], {w[i].x, w[i + 1].x, w[i].y, w[i + 1].y}, x.x, x.y);
#pragma unroll
      for (u32 i = 0; i < 2 * COUNT; i += 2)
        mma(sums[FIRST + i / 2][octet], {w[i].z, w[i + 1].z, w[i].w, w[i + 1].w}, x.z, x.w);
      refill(unit, octet);
    }
  }
#pragma unroll
  for (u32 unit = 0; unit < UNITS && !REFILLS; unit++)
#pragma unroll
    for (u32 pair = 0; pair < COUNT; pair++) {
      uint4 a = piece(2 * pair, unit);
      uint4 b = piece(2 * pair + 1, unit);
#pragma unroll
      for (u32 octet = 0; octet < OCTETS; octet++)
        mma(sums[FIRST + pair][octet], {a.x, b.x, a.y, b.y}, slice.x[unit][octet].x, slice.x[unit][octet].y);
#pragma unroll
      for (u32 octet = 0; octet < OCTETS; octet++)
        mma(sums[FIRST + pair][octet], {a.z, b.z, a.w, b.w}, slice.x[unit][octet].z, slice.x[unit][octet].w);
    }
#pragma unroll
  for (u32 i = 0; i < 2 * COUNT && REFILLS; i += PAGE_GROUPS)
    if (i + 1 < 2 * COUNT || 2 * FIRST + i < groups) Pages::release_slot(r.thread % 32, slots[i]);
  if (!REFILLS && (END % PAGE_GROUPS == 0 || END >= groups))
    pages.release(r.thread % 32, div_up(min(END, groups), PAGE_GROUPS) - 2 * FIRST / PAGE_GROUPS);
}

template <class F, u32 FIRST = 0>
DEVICE void multiply(Sums& sums, const Slice& slice, Pages& pages, const char* page, u32 groups, const Reach& r) {
  // Two pairs are decoded together, so that one's arithmetic fills the other's waits. It gains 2%, and with many
  // formats it would double the time to compile.
  constexpr bool QUANTISED = Reader<F>::PITCH != group_pitch(0) && !TWELVE_BITS;
  constexpr u32 COUNT = QUANTISED && ROWS <= 16 && count_bits(FORMATS) <= 3 ? 2 : 1;
  auto none = [](u32, u32) {};
  if (COUNT > 1 && groups <= 2 * FIRST + 2)
    return multiply_pairs<F, FIRST, 1>(sums, slice, pages, page, groups, r, none);
  multiply_pairs<F, FIRST, COUNT>(sums, slice, pages, page, groups, r, none);
  if constexpr (FIRST + COUNT < PAIRS)
    if (groups > 2 * (FIRST + COUNT)) multiply<F, FIRST + COUNT>(sums, slice, pages, page, groups, r);
}

// All the tile's pairs from FIRST on go together, which leaves the refills the most time to arrive.
template <class F, u32 FIRST = 0, u32 COUNT = PAIRS - FIRST, class Refill>
DEVICE void multiply_and_refill(Sums& sums, const Slice& slice, Pages& pages, u32 groups, const Reach& r,
                                Refill refill) {
  const char* page = nullptr;
  if constexpr (COUNT == 4 && TWELVE_BITS) {
    // There are no registers to patch so many.
    if (groups <= 4) return multiply_and_refill<F, 0, 2>(sums, slice, pages, groups, r, refill);
    multiply_pairs<F, 0, 2>(sums, slice, pages, page, 4, r, [](u32, u32) {});
    multiply_and_refill<F, 2>(sums, slice, pages, groups, r, refill);
  } else {
    if constexpr (COUNT > 1)
      if (groups <= 2 * (FIRST + COUNT - 1))
        return multiply_and_refill<F, FIRST, COUNT - 1>(sums, slice, pages, groups, r, refill);
    multiply_pairs<F, FIRST, COUNT>(sums, slice, pages, page, groups, r, refill);
  }
}

// Adds up the warps' sums through shared memory, an octet at a time. `again` says that it is in use.
DEVICE void finish(const Context& c, const Sums& sums, const Outputs& outputs, float scales, bool again) {
  auto& space = shared().work.sums;
#pragma unroll
  for (u32 octet = 0; octet < OCTETS; octet++) {
    if (8 * octet >= c.params.row_count) break;
    if (octet || again) consumers_meet();
    u32 row = 2 * (lane_id() % 4);
#pragma unroll
    for (u32 pair = 0; pair < PAIRS; pair++) {
      const float (&sum)[4] = sums[pair][octet];
      space[warp_id()][row][8 * pair + lane_id() / 4] = {sum[0], sum[2]};
      space[warp_id()][row + 1][8 * pair + lane_id() / 4] = {sum[1], sum[3]};
    }
    consumers_meet();
    if (8 * octet + warp_id() >= c.params.row_count) continue;
    float2 total{};
#pragma unroll
    for (u32 warp = 0; warp < WARPS; warp++) {
      float2 part = space[warp][warp_id()][lane_id() % (8 * PAIRS)];
      total.x += part.x;
      total.y += part.y;
    }
    outputs.store(c, octet, total, __shfl_sync(FULL_WARP, scales, octet));
  }
}

DEVICE bool run_linear(const Context& c, Pages& pages) {
  Groups tile(c.task);
  u32 depth = c.task.linear.depth;
  float scales = 1.f;
  bool writes = warp_id() < c.params.row_count;
  for (bool again = false; tile.count; tile.advance(), again = true) {
    // A value that is set on only some paths would hold its register all through the kernel.
    Slice slices[SLICES] = {};
    Outputs outputs{};
    Input in(c);
    if (ROWS <= 8 && writes) outputs.locate(c, tile);
    if (!again && !await(c)) return false;
#pragma unroll
    for (u32 i = 0; i + 1 < SLICES + REFILLS; i++)
      if (i == 0 || i * PAGE_COLUMNS < depth) slices[i].load(in, i * PAGE_COLUMNS);
    if (!again) scales = input_scales(c, c.task.linear, warp_id());
    if (ROWS <= 8 && writes) outputs.load_operands(c);

    Sums sums = {};
    with_format(c.task.linear.formats[tile.part], [&](auto format) {
      u32 thread = thread_id();
#pragma unroll 1
      for (u32 column = 0;; column += PAGE_COLUMNS) {
        Reach r{thread, int(in.depth - column)};
        if constexpr (REFILLS) {
          auto refill = [&](u32 unit, u32 octet) { slices[0].load(in, column + PAGE_COLUMNS, unit, octet); };
          multiply_and_refill<decltype(format)>(sums, slices[0], pages, tile.count, r, refill);
        } else {
          if (SLICES == 1 || column + (SLICES - 1) * PAGE_COLUMNS < depth)
            slices[SLICES - 1].load(in, column + (SLICES - 1) * PAGE_COLUMNS);
          multiply<decltype(format)>(sums, slices[0], pages, nullptr, tile.count, r);
        }
        if (column + PAGE_COLUMNS >= depth) break;
#pragma unroll
        for (u32 i = 1; i < SLICES; i++) slices[i - 1] = slices[i];
      }
    });
    // With more rows there are no registers for these until now.
    if (ROWS > 8 && writes) {
      outputs.locate(c, tile);
      outputs.load_operands(c);
    }
    finish(c, sums, outputs, HAS_BLOBS && c.task.linear.blob_bytes[tile.part] ? scales * UNSHRINK : scales, again);
  }
  return true;
}
