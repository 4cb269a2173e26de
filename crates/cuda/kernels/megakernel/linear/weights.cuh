// Which weights a linear task takes, and how a thread reads them from a page.
#pragma once
#include "megakernel/ring.cuh"

// Steps through a task's groups, a tile at a time. GLU takes gate and up groups alternately, so that a pair
// holds both for the same columns. MIXED_GLU takes each tile twice: its gates, and then its ups.
struct Groups {
  bool paired, twice;
  u32 start, end, count, part = 0;

  DEVICE explicit Groups(const Task& task)
      : paired(task.linear.epilogue == GLU),
        twice(HAS_BLOBS && task.linear.epilogue == MIXED_GLU),
        start(task.begin << paired),
        end(task.end << paired),
        count(min(TILE_GROUPS, end - start)) {}

  DEVICE void advance() {
    part = twice && !part;
    if (part) return;
    start += count;
    count = min(TILE_GROUPS, end - start);
  }

  // Which weight the tile's `group`th group comes from, and which of that weight's groups it is.
  DEVICE u32 part_of(u32 group) const { return paired ? group % 2 : part; }
  DEVICE u32 index_of(u32 group) const { return (start + group) >> paired; }
};

// A thread, and how much of its depth remains. Past that a page holds anything, and pieces are read as zeros.
struct Reach {
  u32 thread;
  int depth;
};

// Reads a thread's pieces of one group in a page.
template <class F, u32 BLOBS = UNITS>
struct Reader {
  static constexpr u32 PITCH = group_pitch(Blob<F>::BYTES);
  // With registers to spare, one load brings the low planes of all four blobs. Many formats leave Ampere none.
  static constexpr bool GATHERS = ROWS <= 8 && F::LOW == 4 && (BULK_COPIES || count_bits(FORMATS) <= 3);
  // Whether the page can go back before the pieces are decoded.
  static constexpr bool READS_AT_OPEN = GATHERS && F::HIGH == 0;
  const char* group;
  Factors own;
  uint4 lows;

  // Four lanes share a row, and each works out the factors of one of its blobs.
  DEVICE void open(const char* at, const Reach& r) {
    u32 mine = r.thread % BLOBS;
    group = at;
    own = Blob<F>::factors(at + mine * Blob<F>::BYTES, r.thread / 32, r.thread % 32 / 4);
    if (GATHERS)
      lows = load_matrices(at + r.thread % 32 / 8 * Blob<F>::BYTES + r.thread / 32 * 128 + r.thread % 8 * 16);
    if (int(mine * BLOB_COLUMNS) >= r.depth) own = {};
  }

  DEVICE uint4 piece(u32 unit, const Reach& r) const {
    Factors factors = own;
    if (BLOBS > 1) factors.first = __shfl_sync(FULL_WARP, own.first, unit, 4);
    if (BLOBS > 1 && F::HALVES && F::HAS_OFFSET) factors.second = __shfl_sync(FULL_WARP, own.second, unit, 4);
    const char* blob = group + unit * Blob<F>::BYTES;
    u32 low = !GATHERS    ? Blob<F>::low_plane(blob, r.thread)
              : unit == 0 ? lows.x
              : unit == 1 ? lows.y
              : unit == 2 ? lows.z
                          : lows.w;
    return Blob<F>::weights(blob, r.thread, low, factors);
  }
};

template <>
struct Reader<Dense> {
  static constexpr u32 PITCH = group_pitch(0);
  static constexpr bool READS_AT_OPEN = false;
  const uint4* first;

  DEVICE void open(const char* at, const Reach& r) {
    first = reinterpret_cast<const uint4*>(at + r.thread % 32 / 4 * DENSE_PITCH) + r.thread / 32 * 4 + r.thread % 4;
  }
  DEVICE uint4 piece(u32 unit, const Reach& r) const {
    return *(int(unit * BLOB_COLUMNS) < r.depth ? first + 4 * WARPS * unit : &shared().zeros);
  }
};

// The pieces of GROUPS groups are decoded together, and then patched in one branch, which is seldom taken.
template <u32 GROUPS>
DEVICE void read_twelve_bits(uint4 (&pieces)[GROUPS][UNITS], const char* const (&groups)[GROUPS], u32 present,
                             const Reach& r) {
  using Packed = Blob<Twelve>;
  int highest = 0;
#pragma unroll
  for (u32 i = 0; i < GROUPS; i++) {
    // Four lanes share a row, and each reads the scale of one of its blobs.
    const u32 mine = r.thread % UNITS;
    u32 scales = Packed::factors(groups[i] + mine * Packed::BYTES, 0, r.thread % 32 / 4).first;
    if (int(mine * BLOB_COLUMNS) >= r.depth + int(UNITS > 1 ? r.thread % 4 * 8 : 0)) scales = 0;
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) {
      const char* blob = groups[i] + unit * Packed::BYTES;
      const u32 nibbles = Packed::low_plane(blob, r.thread);
      const u32 scale = UNITS > 1 ? __shfl_sync(FULL_WARP, scales, unit, 4) : scales;
      pieces[i][unit] = Packed::unpatched(nibbles, Packed::low_bytes(blob, r.thread), scale);
      highest = max(highest, int(nibbles));
    }
  }
  if (!__any_sync(FULL_WARP, highest >= Packed::NEAR)) return;
  // Asked afresh, so that no address of this path is kept in a register.
  const u32 thread = thread_id();
#pragma unroll
  for (u32 i = 0; i < GROUPS * UNITS; i++) {
    const u32 unit = i % UNITS;
    const char* blob = groups[i / UNITS] + unit * Packed::BYTES;
    const int mark = *reinterpret_cast<const volatile int*>(blob + 4 * thread);
    // What was never loaded may look like a mark.
    if (mark >= Packed::NEAR && i / UNITS < present && int(unit * BLOB_COLUMNS) < r.depth) {
      uint4& piece = pieces[i / UNITS][i % UNITS];
      auto load = [&](const volatile u32* whole) { piece = {whole[0], whole[1], whole[2], whole[3]}; };
      load(reinterpret_cast<const u32*>(blob + Packed::NEAR_AT));
      if (mark == Packed::FAR) load(Packed::far_piece(Packed::low_bytes(blob, thread)));
    }
  }
  __syncwarp();
}
