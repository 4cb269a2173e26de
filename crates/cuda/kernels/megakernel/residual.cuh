// Tasks that write the residual by groups of 8 columns: a token's embedding, and the addition of a block's branch.
#pragma once
#include "megakernel/events.cuh"

// A group of columns. Those past a row's end are zero, in gains too.
struct Columns {
  float at[8];

  DEVICE static Columns of(float4 a, float4 b) { return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}}; }

  DEVICE static Columns load(const float* row, u32 group) {
    const float4* halves = reinterpret_cast<const float4*>(row) + 2 * group;
    return of(halves[0], halves[1]);
  }

  DEVICE static Columns gains(const float* gain, u32 group) {
    return gain ? load(gain, group) : Columns{{1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f}};
  }

  DEVICE void store(float* row, u32 group) const {
    float4* halves = reinterpret_cast<float4*>(row) + 2 * group;
    halves[0] = {at[0], at[1], at[2], at[3]};
    halves[1] = {at[4], at[5], at[6], at[7]};
  }

  DEVICE float squares() const {
    auto four = [&](u32 i) {
      return (at[i] * at[i] + at[i + 1] * at[i + 1]) + (at[i + 2] * at[i + 2] + at[i + 3] * at[i + 3]);
    };
    return four(0) + four(4);
  }
};

// Writes a group of the residual, and starts any next norm, whose `gains` these are.
DEVICE void write_stream(const Context& c, u32 row, u32 group, const Columns& x, const Columns& gains) {
  const Stream& op = c.task.stream;
  x.store(c.row_of<float>(op.residual, row), group);
  if (!op.next.scaled.pitch) return;
  auto pair = [&](u32 i) { return pack_bf16(x.at[i] * gains.at[i], x.at[i + 1] * gains.at[i + 1]); };
  *reinterpret_cast<uint4*>(c.input_at(op.next.scaled, row, 8 * group)) = {pair(0), pair(2), pair(4), pair(6)};
  c.row_of<float>(op.next.squares, row)[group] = x.squares();
}

DEVICE bool run_embed(const Context& c) {
  const Stream& op = c.task.stream;
  if (!await(c)) return false;
  for (u32 row = c.task.row_begin; row < c.row_end(); row++) {
    u32 token = c.params.rows[row].token;
#pragma unroll 1
    for (u32 group = thread_id(); 8 * group < op.width; group += CONSUMERS) {
      Columns gains = Columns::gains(op.next.gain, group);
      uint4 w;
      with_format(op.table.format, [&](auto format) { w = load_weights(format, op.table, token, group); });
      Columns x{{low_bf16(w.x), high_bf16(w.x), low_bf16(w.y), high_bf16(w.y), low_bf16(w.z), high_bf16(w.z),
                 low_bf16(w.w), high_bf16(w.w)}};
#pragma unroll
      for (u32 i = 0; i < 8; i++) x.at[i] *= op.scale;
      write_stream(c, row, group, x, gains);
    }
  }
  return true;
}

// Calls with no barrier between them must alternate their `turn`.
DEVICE float sum_of_consumers(float sum, u32 turn) {
  float* sums = shared().work.squares[turn];
  sum = warp_sum(sum);
  if (lane_id() == 0) sums[warp_id()] = sum;
  consumers_meet();
  float total = 0.f;
#pragma unroll
  for (u32 warp = 0; warp < WARPS; warp++) total += sums[warp];
  return total;
}

// 1 / rms of a run of the branch. Every task of the run works it out, in the same order, which spares a hand-over.
DEVICE float inverse_rms(const Stream& op, const float* run, u32 turn) {
  constexpr u32 AT_ONCE = 3;
  float sum = 0.f;
#pragma unroll 1
  for (u32 first = thread_id(); 8 * first < op.width; first += AT_ONCE * CONSUMERS) {
    Columns groups[AT_ONCE] = {};
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      if (8 * (first + i * CONSUMERS) < op.width) groups[i] = Columns::load(run, first + i * CONSUMERS);
    }
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) sum += groups[i].squares();
  }
  return rsqrtf(__fdividef(sum_of_consumers(sum, turn), float(op.width)) + op.eps);
}

// A thread has one group, so a task has at most 2,048 columns.
DEVICE bool run_add_branch(const Context& c) {
  const Stream& op = c.task.stream;
  bool live = c.task.begin + thread_id() < c.task.end;
  u32 group = min(c.task.begin + thread_id(), c.task.end - 1);
  Columns own_gains = Columns::gains(op.gain, group);
  Columns next_gains = Columns::gains(op.next.gain, group);
  float stream_scale = op.stream_scale ? *op.stream_scale : 1.f;
  if (!await(c)) return false;
#pragma unroll 1
  for (u32 row = c.task.row_begin; row < c.row_end(); row++) {
    const float* run = c.row_of<float>(op.branch, row);
    Columns branch = Columns::load(run, group);
    // Only a mixture of experts starts a sum here.
    bool adds = live && (!EXPERTS || op.accumulates);
    Columns x = adds ? Columns::load(c.row_of<float>(op.residual, row), group) : Columns{};
    float scale = op.gain ? op.scale * inverse_rms(op, run, row % 2) : op.scale;
#pragma unroll
    for (u32 i = 0; i < 8; i++) x.at[i] = fmaf(branch.at[i] * own_gains.at[i], scale, x.at[i]) * stream_scale;
    if (live) write_stream(c, row, group, x, next_gains);
  }
  return true;
}
