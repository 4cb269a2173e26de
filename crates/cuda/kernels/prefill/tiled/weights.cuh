// A warp's weights in a tiled product: two groups of 8 rows, which it fetches for itself a blob at a time.
//
// A `Reader` gives a thread its four pairs of a unit in two stages, so that one unit's are read while another's are
// decoded. A blob's units are taken in order. bf16 meets its inputs in the order of the columns, as it does in
// cuBLASLt, and so gives the same bits. The other formats keep the order of their pieces, which `arrange` gives to the
// inputs.
#pragma once
#include "prefill/tiled/inputs.cuh"
#include "quant/blob.cuh"

template <class F>
struct PackedReader {
  static constexpr u32 BYTES = Blob<F>::BYTES;
  static constexpr float SCALE = UNSHRINK;
  const char* from;
  // Hidden from the optimiser, which would otherwise work out each unit's address afresh.
  u32 lane = __shfl_sync(FULL_WARP, lane_id(), lane_id());

  DEVICE PackedReader(const Weight& weight, u32 group)
      : from(weight.address + u64(group) * weight.group_bytes + 16 * lane_id()) {}

  DEVICE void fetch(char* to, u32 blob, u32) const { fetch_from<0>(to + 16 * lane, from + blob * BYTES); }

  template <int AT>
  DEVICE void fetch_from(char* to, const char* start) const {
    if (AT + 512 <= BYTES || AT + 16 * lane < BYTES) copy_async(to + AT, start + AT);
    if constexpr (AT + 512 < BYTES) fetch_from<AT + 512>(to, start);
  }
};

template <class F>
struct Reader : PackedReader<F> {
  using PackedReader<F>::PackedReader;
  using PackedReader<F>::lane;
  struct Read {
    u32 low;
    Factors factors;
  };
  // For four units: the lanes of a row have the factors of one each.
  Factors factors = {};
  uint4 lows = {};

  DEVICE Read read(const char* blob, u32 unit) {
    __builtin_assume(lane < 1024);
    if (unit % 4 == 0) factors = Blob<F>::factors(blob, unit + lane % 4, lane / 4);
    if (unit % 4 == 0 && F::LOW == 4) lows = load_matrices(blob + 128 * unit + 16 * lane);
    const u32 gathered[] = {lows.x, lows.y, lows.z, lows.w};
    Read own = {F::LOW == 4 ? gathered[unit % 4] : Blob<F>::low_plane(blob, 32 * unit + lane),
                {__shfl_sync(FULL_WARP, factors.first, unit % 4, 4), 0}};
    if (F::HALVES && F::HAS_OFFSET) own.factors.second = __shfl_sync(FULL_WARP, factors.second, unit % 4, 4);
    return own;
  }

  DEVICE uint4 decode(const char* blob, u32 unit, const Read& own) const {
    __builtin_assume(lane < 1024);
    return Blob<F>::weights(blob, 32 * unit + lane, own.low, own.factors);
  }
};

// Lane t takes pair t of each of its row's four pieces.
template <>
struct Reader<Twelve> : PackedReader<Twelve> {
  using PackedReader::PackedReader;
  using Packed = Blob<Twelve>;
  struct Read {
    uint4 nibbles, bytes;
    u32 scales;
  };
  u32 scales = 0, patched_units = 0;

  DEVICE Read read(const char* blob, u32 unit) {
    if (unit == 0) scales = Packed::factors(blob, 0, lane / 4).first;
    if (unit == 0) patched_units = u8(blob[Packed::PATCHED_AT]);
    const u32 bytes_at = Packed::bytes_at(32 * unit) + lane / 4 * 16 + lane / 2 % 2 * Packed::HALF_BYTES;
    return {*reinterpret_cast<const uint4*>(blob + 128 * unit + lane / 4 * 16),
            *reinterpret_cast<const uint4*>(blob + bytes_at), scales};
  }

  DEVICE uint4 decode(const char* blob, u32 unit, const Read& own) const {
    const u32 marks[] = {own.nibbles.x, own.nibbles.y, own.nibbles.z, own.nibbles.w};
    const u32 bytes[] = {own.bytes.x, own.bytes.y, own.bytes.z, own.bytes.w};
    u32 pairs[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      pairs[i] = Packed::pair(bytes[i], marks[i], lane / 2 % 2, lane % 2 ? 0x7362 : 0x5140, own.scales);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  // A loop keeps it short, since it is seldom run and lies in the way of what is.
  DEVICE void patch(const char* blob, u32 unit, uint4& pairs) const {
#pragma unroll 1
    for (u32 i = patched_units >> unit & 1 ? 0 : 4; i < 4; i++) {
      const u32 thread = 32 * unit + lane / 4 * 4 + i;
      const int mark = Packed::low_plane(blob, thread);
      u32 pair = pairs.x;
      if (mark >= Packed::NEAR) pair = Packed::whole_piece(blob, mark, Packed::low_bytes(blob, thread))[lane % 4];
      pairs = {pairs.y, pairs.z, pairs.w, pair};
    }
  }
};

// Its rows lie 16 bytes further apart than they are long, which keeps them off each other's banks.
template <>
struct Reader<Dense> {
  using Read = uint4;
  static constexpr u32 PITCH = BLOB_COLUMNS * sizeof(bf16) + 16;
  static constexpr u32 BYTES = 8 * PITCH;
  static constexpr float SCALE = 1.f;
  const char* from;
  u32 row_bytes;
  u32 lane = lane_id();

  DEVICE Reader(const Weight& weight, u32 group)
      : from(weight.address + u64(group) * weight.group_bytes), row_bytes(weight.group_bytes / 8) {}

  DEVICE void fetch(char* to, u32 blob, u32 depth) const {
    const u32 column = blob * BLOB_COLUMNS + PIECE * lane;
    const char* first = from + (column < depth ? column * sizeof(bf16) : 0);
#pragma unroll
    for (u32 row = 0; row < 8; row++) copy_async(to + row * PITCH + 16 * lane, first + row * row_bytes, column < depth);
  }

  DEVICE Read read(const char* blob, u32 unit) const {
    return load_matrices(blob + lane % 8 * PITCH + 64 * unit + lane / 8 * 16);
  }

  // ptxas makes each wgmma wait if a load fills its operand, so they pass through a zero that it cannot see.
  DEVICE uint4 decode(const char*, u32, const Read& own) const {
    const u32 zero = WARPGROUPS ? row_bytes % 2 : 0;
    return {own.x | zero, own.y | zero, own.z | zero, own.w | zero};
  }
};

// A ring of blobs in shared memory.
template <class F>
struct Weights {
  static constexpr u32 BYTES = Reader<F>::BYTES;
  Reader<F> groups[2];
  u32 depth;
  u32 warp_bytes;
  // From 2 to 4.
  u32 slots = min(warp_bytes / (2 * BYTES), 4u);
  char* room = dynamic_shared() + WEIGHTS_AT + warp_id() * warp_bytes;
  char* last = room + (slots - 1) * 2 * BYTES;
  char* current = last;
  typename Reader<F>::Read next[2] = {};

  DEVICE void fetch(u32 blob, char* into) const {
    if (blob * BLOB_COLUMNS < depth) {
      groups[0].fetch(into, blob, depth);
      groups[1].fetch(into + BYTES, blob, depth);
    }
    commit_copies();
  }

  DEVICE void start() const {
#pragma unroll 1
    for (u32 blob = 0; blob < slots - 1; blob++) fetch(blob, room + blob * 2 * BYTES);
  }

  DEVICE void read(u32 unit) {
    next[0] = groups[0].read(current, unit);
    next[1] = groups[1].read(current + BYTES, unit);
  }

  // Once the blob before it has been decoded. The last has an empty one after it, which is read to no purpose.
  DEVICE void enter(u32 blob) {
    wait_copies<2>();
    if (slots < 4) wait_copies<1>();
    if (slots < 3) wait_copies<0>();
    __syncwarp();
    char* previous = current;
    current = current == last ? room : current + 2 * BYTES;
    read(0);
    fetch(blob + slots - 1, previous);
  }

  // mma's a for each half of UNITS units.
  template <u32 UNITS>
  DEVICE void fragments(u32 blob, u32 first, uint4 (&halves)[UNITS][2]) {
    uint4 pairs[UNITS][2];
#pragma unroll
    for (u32 i = 0; i < UNITS; i++) {
      const typename Reader<F>::Read own[2] = {next[0], next[1]};
      if (first + i < 7) read(first + i + 1);
      pairs[i][0] = groups[0].decode(current, first + i, own[0]);
      pairs[i][1] = groups[1].decode(current + BYTES, first + i, own[1]);
    }
    if constexpr (TWELVE_BITS) {
      if ((groups[0].patched_units | groups[1].patched_units) >> first & ((1 << UNITS) - 1)) {
#pragma unroll
        for (u32 i = 0; i < 2 * UNITS; i++)
          groups[i % 2].patch(current + i % 2 * BYTES, first + i / 2, pairs[i / 2][i % 2]);
      }
    }
    if (first + UNITS == 8) enter(blob + 1);
#pragma unroll
    for (u32 i = 0; i < UNITS; i++) {
      const uint4 a = pairs[i][0], b = pairs[i][1];
      halves[i][0] = {a.x, b.x, a.y, b.y};
      halves[i][1] = {a.z, b.z, a.w, b.w};
    }
  }
};
