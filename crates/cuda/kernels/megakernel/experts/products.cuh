// The products of a routed task's tile. The columns of each are the inputs of one visit's choices.
//
// A step is four segments. Warp w has units w and w + 8 of each, adds those up, and then adds up a pair's segments in
// order. So no sum depends on the visit's other choices, the row class or the tiling.
#pragma once
#include "megakernel/experts/weights.cuh"

constexpr u32 STEP_SEGMENTS = 4;

// What a warp does with a segment. Past the tile's last, every field is 0.
struct SegmentJob {
  static constexpr u32 RESULT_BYTES = 8 * sizeof(float2);
  u32 bits;

  DEVICE static SegmentJob of(u32 within, bool continues, u32 choices, u32 result) {
    return {within | u32(continues) << 2 | ((1 << choices) - 1) << 3 | result * RESULT_BYTES << 16};
  }
  // Whether the warp's first or second unit is within the depth.
  DEVICE bool has_unit(u32 unit) const { return bits & 1 << unit; }
  // Whether it adds to the sums of the segment before.
  DEVICE bool continues() const { return bits & 4; }
  DEVICE bool has_choice(u32 choice) const { return bits & 8 << choice; }
  DEVICE bool exists() const { return has_choice(0); }
  // Where its first choice's result lies among a warp's.
  DEVICE u32 result_offset() const { return bits >> 16; }
};

// Divides numbers below 2^16 by one that is too.
struct Divisor {
  u32 value, inverse;

  DEVICE explicit Divisor(u32 value) : value(value), inverse(0x7fffffff / value + 1) {}
  // Leaves the quotient in `n`.
  DEVICE u32 remainder(u32& n) const {
    u32 whole = n;
    n = __umulhi(2 * n, inverse);
    return whole - n * value;
  }
};

// A thread's pieces of the inputs for one step. Each is replaced by the next step's as soon as it has been used. The
// four lanes that share a column of the product each follow one segment of a step, and tell the others of it. That
// takes no branch, so it fills the waits of the products.
struct Gather {
  // The rows that lie together in an input.
  static constexpr u32 TALL = ROWS == 1 ? 1 : 8;
  static_assert(TILE_RESULTS <= 32, "a lane keeps one entry of a tile");
  u32 thread = thread_id();
  const uint4* input;
  u32 depth, room, count;
  Divisor segments, pairs;
  // Lane i has where the tile's i'th entry has its input, and the first entry and the size of its i'th visit, if any.
  u32 entry_start, visit_bits;
  // The lane's segment, and where its units lie.
  u32 index = thread % 4;
  SegmentJob job;
  u32 sources[2];
  uint4 x[STEP_SEGMENTS][2] = {};

  DEVICE Gather(const Context& c, const ExpertTile& tile)
      : depth(c.task.routed.depth), room(tile.room), segments(div_up(depth, SEGMENT_COLUMNS)), pairs(tile.pairs) {
    const Routed& op = c.task.routed;
    input = reinterpret_cast<const uint4*>(c.params.scratch + op.input) + thread % 4;
    u32 lane = thread % 32;
    u32 place = min(tile.first + lane, tile.end - 1);
    Entry entry = shared().experts.entries[place];
    u32 row = op.combines ? entry.row() * op.routing.chosen + (ROWS == 1 ? place : entry.index()) : entry.row();
    entry_start = row / TALL * TALL * (depth / 8) + row % TALL * 4;

    u32 firsts = __ballot_sync(FULL_WARP, tile.first + lane < tile.end && !entry.before());
    u32 first = ROWS == 1 ? lane : 0;
#pragma unroll
    for (u32 step = 16; step && ROWS > 1; step /= 2)
      if (u32(__popc(firsts << (32 - first - step))) <= lane) first += step;
    u32 size = ROWS == 1 ? 1 : __shfl_sync(FULL_WARP, entry.size(), first);
    visit_bits = first | size << 5;
    count = __popc(firsts) * pairs.value * segments.value;
    locate();
  }

  // Returns whether there is another step.
  DEVICE bool advance() {
    index += STEP_SEGMENTS;
    locate();
    return index / STEP_SEGMENTS * STEP_SEGMENTS < count;
  }

  DEVICE void locate() {
    u32 visit = min(index, count - 1);
    u32 column = segments.remainder(visit) * SEGMENT_COLUMNS;
    u32 pair = pairs.remainder(visit);
    u32 bits = __shfl_sync(FULL_WARP, visit_bits, visit);
    u32 first = bits % 32;
    u32 size = bits / 32;
    // Spare columns of the product repeat the visit's first choice.
    u32 choice = thread % 32 / 4;
    u32 start = __shfl_sync(FULL_WARP, entry_start, ROWS > 1 && choice < size ? first + choice : first);
    u32 within = 0;
#pragma unroll
    for (u32 unit = 0; unit < 2; unit++) {
      // Past the depth, the row's start meets weights of zero.
      u32 at = column + unit * BLOB_COLUMNS + thread / 32 * 32;
      sources[unit] = start + (at < depth ? at * TALL / 8 : 0);
      within |= u32(at < depth) << unit;
    }
    job.bits = SegmentJob::of(within, column != 0, size, pair * room + first).bits & -u32(index < count);
  }

  DEVICE void load(u32 segment, u32 unit, bool wanted) {
    load_if(x[segment][unit], input, __shfl_sync(FULL_WARP, sources[unit], segment, 4), wanted);
  }
};

// The segments of a step from FIRST on, a page at a time. `sum` has the running sums of the pair under way. Each
// segment stores them, and the pair's last does so last.
template <class F, u32 FIRST = 0>
DEVICE void multiply_segments(float (&sum)[4], Gather& in, SegmentJob own_job, bool more, Pages& pages) {
  constexpr u32 BYTES = segment_bytes(BYTES_OF_BLOB<F>);
  constexpr u32 COUNT = page_groups(BYTES);
  SegmentJob jobs[COUNT];
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) jobs[i] = {__shfl_sync(FULL_WARP, own_job.bits, FIRST + i, 4)};
  if (FIRST && !jobs[0].exists()) return;

  u32 slot = pages.take();
  SegmentReader<F> readers[COUNT];
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) {
    readers[i].open(shared().pages[slot] + i * BYTES, in.thread, [&](u32 unit) { return jobs[i].has_unit(unit); });
  }
  float parts[COUNT][4] = {};
#pragma unroll
  for (u32 unit = 0; unit < 2; unit++) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      uint4 a = readers[i].piece(0, unit);
      uint4 b = readers[i].piece(1, unit);
      uint4 x = in.x[FIRST + i][unit];
      mma(parts[i], {a.x, b.x, a.y, b.y}, x.x, x.y);
      mma(parts[i], {a.z, b.z, a.w, b.w}, x.z, x.w);
      in.load(FIRST + i, unit, more);
    }
  }
  Pages::release_slot(in.thread % 32, slot);

  u32 choice = 2 * (in.thread % 4);
  char* results = reinterpret_cast<char*>(&shared().work.routed.sums[in.thread / 32][8 * choice + in.thread % 32 / 4]);
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) {
#pragma unroll
    for (u32 j = 0; j < 4; j++) sum[j] = jobs[i].continues() ? sum[j] + parts[i][j] : parts[i][j];
    // Pairs would first have to be moved into adjacent registers.
    volatile float* own = reinterpret_cast<float*>(results + jobs[i].result_offset());
#pragma unroll
    for (u32 j = 0; j < 4; j++)
      if ((ROWS > 1 || j % 2 == 0) && jobs[i].has_choice(choice + j % 2)) own[j % 2 * 16 + j / 2] = sum[j];
  }
  if constexpr (FIRST + COUNT < STEP_SEGMENTS) multiply_segments<F, FIRST + COUNT>(sum, in, own_job, more, pages);
}

// Leaves the warp's sums in the workspace. `in` has loaded the first step.
template <class F>
DEVICE void multiply_tile(Gather& in, Pages& pages) {
  float sum[4] = {};
#pragma unroll 1
  for (bool more = true; more;) {
    SegmentJob job = in.job;
    more = in.advance();
    multiply_segments<F>(sum, in, job, more, pages);
  }
}
