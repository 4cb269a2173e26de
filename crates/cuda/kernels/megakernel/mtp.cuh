// The tasks that bring an MTP layer the hidden state of the position before.
#pragma once
#include "megakernel/recurrent.cuh"
#include "megakernel/residual.cuh"

// A row of `x` times `scale`, and then times any gain. With no `x` it is zeros.
struct ScaledRow {
  const float* x;
  const float* gain = nullptr;
  float scale = 1.f;

  DEVICE Columns load(u32 group) const {
    Columns columns = x ? Columns::load(x, group) : Columns{};
    Columns gains = Columns::gains(gain, group);
#pragma unroll
    for (u32 i = 0; i < 8; i++) columns.at[i] = columns.at[i] * scale * gains.at[i];
    return columns;
  }

  // By all consumers.
  DEVICE float inverse_rms(u32 width, float eps) const {
    float sum = 0.f;
#pragma unroll 1
    for (u32 group = thread_id(); 8 * group < width; group += CONSUMERS) sum += load(group).squares();
    float total = sum_of_consumers(sum, 0);
    consumers_meet();
    return rsqrtf(__fdividef(total, float(width)) + eps);
  }
};

DEVICE ScaledRow hidden_state_of(const Context& c, u32 row) {
  const Hidden& op = c.task.hidden;
  const float* residual = c.row_of<float>(op.input, row);
  return {residual, op.final_gain, ScaledRow{residual}.inverse_rms(op.width, op.final_eps)};
}

DEVICE float* carried(const Context& c, u32 row, u32 which) {
  return reinterpret_cast<float*>(c.params.rows[row].state + c.task.hidden.state_offsets[which]);
}

DEVICE bool run_pair(const Context& c) {
  const Hidden& op = c.task.hidden;
  if (!await(c)) return false;
#pragma unroll 1
  for (u32 row = c.task.row_begin; row < c.row_end(); row++) {
    ScaledRow source = op.column == 0 ? ScaledRow{c.row_of<float>(op.input, row)}
                       : follows(row) ? hidden_state_of(c, row - 1)
                                      : ScaledRow{c.position(row) ? carried(c, row, 0) : nullptr};
    float scale = source.inverse_rms(op.width, op.eps);
#pragma unroll 1
    for (u32 group = thread_id(); 8 * group < op.width; group += CONSUMERS) {
      Columns x = source.load(group);
      Columns gains = Columns::load(op.gain, group);
      auto two = [&](u32 i) { return pack_bf16(x.at[i] * scale * gains.at[i], x.at[i + 1] * scale * gains.at[i + 1]); };
      *reinterpret_cast<uint4*>(c.input_at(op.out, row, op.column + 8 * group)) = {two(0), two(2), two(4), two(6)};
    }
  }
  return true;
}

DEVICE bool run_carry(const Context& c) {
  if (!await(c)) return false;
#pragma unroll 1
  for (u32 row = c.task.row_begin; row < c.row_end(); row++) {
    ScaledRow hidden = hidden_state_of(c, row);
#pragma unroll 1
    for (u32 group = thread_id(); 8 * group < c.task.hidden.width; group += CONSUMERS) {
      Columns x = hidden.load(group);
      x.store(carried(c, row, 0), group);
      x.store(carried(c, row, 1), group);
    }
  }
  return true;
}
