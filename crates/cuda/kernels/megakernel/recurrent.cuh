// A recurrent layer: the convolution, the delta rule, and the gated norm after it. src/state.rs has the layout of
// a row's state, and KEY_WORDS is a padded key's length over 32.
#pragma once
#include "megakernel/events.cuh"

constexpr u32 MAX_TAPS = 4;
constexpr u32 MAX_VALUE_DIM = 256;

DEVICE float* state_of(const Context& c, u32 row) {
  return reinterpret_cast<float*>(c.params.rows[row].state + c.task.recurrent.state_offset);
}

// Whether a row goes on from the state that the row before it leaves. A task has all rows, and the same thread takes
// the same part of both states.
DEVICE bool follows(u32 row) { return ROWS > 1 && shared().extents[row].settled < shared().extents[row].position; }

// A thread has one channel at a time, of every CONV_SEQUENCES'th sequence. src/megakernel/tiling.rs has the same
// number.
constexpr u32 CONV_SEQUENCES = ROWS == 1 ? 1 : 4;
constexpr u32 CONV_CHANNELS = CONSUMERS / CONV_SEQUENCES;

DEVICE bool run_conv(const Context& c) {
  const Recurrent& op = c.task.recurrent;
  u32 own = thread_id() % CONV_CHANNELS;
  for (u32 start = c.task.begin; start < c.task.end; start += CONV_CHANNELS) {
    u32 channel = start + own;
    float taps[MAX_TAPS];  // the newest position's first
#pragma unroll
    for (u32 age = 0; age < MAX_TAPS; age++)
      taps[age] = channel < c.task.end && age < op.taps ? op.vectors[0][(channel + 1) * op.taps - 1 - age] : 0.f;
    if (start == c.task.begin && !await(c)) return false;
    float x[MAX_TAPS] = {};
    for (u32 row = 0, sequence = ~0u; row < c.row_end() && channel < c.task.end; row++) {
      sequence += !follows(row);
      if (sequence % CONV_SEQUENCES != thread_id() / CONV_CHANNELS) continue;
      float* history = state_of(c, row) + channel;
      u32 position = c.position(row);
      auto at_age = [&](u32 age) { return history + (position - age) % MAX_TAPS * op.history_pitch; };
#pragma unroll
      for (u32 age = MAX_TAPS - 1; age > 0; age--) {
        bool counts = age < op.taps && age <= position;
        x[age] = !counts ? 0.f : follows(row) ? x[age - 1] : *at_age(age);
      }
      x[0] = c.row_of<float>(op.gates, row)[channel];
      float sum = 0.f;
#pragma unroll
      for (u32 age = 0; age < MAX_TAPS; age++) {
        sum = fmaf(taps[age], x[age], sum);
        if (age == 0 || follows(row)) *at_age(age) = x[age];
      }
      c.row_of<float>(op.out, row)[channel] = silu(sum);
    }
  }
  return true;
}

// Eight lanes share a key-sized vector, four numbers at a time.
struct KeyVector {
  static constexpr u32 WORDS = KEY_WORDS ? KEY_WORDS : 1;
  float4 at[WORDS];

  // `from` is the lane's first number, and `length` counts from there.
  DEVICE void load(const float* from, int length) {
#pragma unroll
    for (int i = 0; i < int(WORDS); i++)
      at[i] = 32 * i < length ? *reinterpret_cast<const float4*>(from + 32 * i) : float4{};
  }
  DEVICE void load_unaligned(const float* from, int length) {
    auto one = [&](int i) { return i < length ? from[i] : 0.f; };
#pragma unroll
    for (int i = 0; i < int(WORDS); i++) at[i] = {one(32 * i), one(32 * i + 1), one(32 * i + 2), one(32 * i + 3)};
  }
  DEVICE float dot(const KeyVector& other) const {
    float sum = 0.f;
#pragma unroll
    for (u32 i = 0; i < WORDS; i++) {
      float4 a = at[i], b = other.at[i];
      sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
    }
    return warp_sum<8>(sum);
  }
};

constexpr u32 STATE_PITCH = 32 * KeyVector::WORDS;

// What eight lanes need for one row and one value dimension, which is a column of the state.
struct DeltaInputs {
  KeyVector query, key, column;
  float value, step, strength;
  float* memory;

  // A row that follows another has its column from that one.
  DEVICE void load(const Context& c, u32 row, u32 dim, float* state) {
    const Recurrent& op = c.task.recurrent;
    u32 own = 4 * (thread_id() % 8);
    const float* qkv = c.row_of<float>(op.input, row);
    const float* gates = c.row_of<float>(op.gates, row);
    memory = state + dim * STATE_PITCH + own;
    column.load(memory, c.position(row) && !follows(row) ? STATE_PITCH : 0);
    if (op.key_dim % 4 == 0) {
      query.load(qkv + op.query_column + own, op.key_dim - own);
      key.load(qkv + op.key_column + own, op.key_dim - own);
    } else {
      query.load_unaligned(qkv + op.query_column + own, op.key_dim - own);
      key.load_unaligned(qkv + op.key_column + own, op.key_dim - own);
    }
    value = qkv[op.value_column + dim];
    step = gates[op.gate_columns[0] + op.head];
    strength = gates[op.gate_columns[1] + op.head];
  }

  // Advances the column, and returns the row's output. Both of its products are with the old column, so they do not
  // wait for each other.
  DEVICE float apply(const Recurrent& op, float rate, float step_bias) {
    step += step_bias;
    float decay = fast_exp2(rate * (fmaxf(step, 0.f) + log1pf(fast_exp2(-LOG2_E * fabsf(step)))));
    float query_scale = rsqrtf(query.dot(query) + op.eps) * rsqrtf(float(op.key_dim));
    float key_scale = rsqrtf(key.dot(key) + op.eps);
    float answer = decay * column.dot(query);
    float change = sigmoid(strength) * (value - decay * column.dot(key) * key_scale) * key_scale;
    auto next = [&](float k, float old) { return fmaf(k, change, decay * old); };
#pragma unroll
    for (u32 i = 0; i < KeyVector::WORDS; i++) {
      float4 k = key.at[i], old = column.at[i];
      column.at[i] = {next(k.x, old.x), next(k.y, old.y), next(k.z, old.z), next(k.w, old.w)};
    }
    return fmaf(query.dot(key), change, answer) * query_scale;
  }
};

// Brings a row's part of the next layer's state into L2. Memory is nearly idle in the phases that follow this one, and
// would be the limit in that layer's. By a whole warp.
DEVICE void prefetch_next_state(const Context& c, u32 row, const float* state) {
#if BULK_COPIES
  const char* next = reinterpret_cast<const char*>(state + c.task.begin * STATE_PITCH) + c.task.recurrent.next_layer;
  if (c.task.recurrent.next_layer && !follows(row) && elect_one())
    prefetch_bulk_and_keep(next, (c.task.end - c.task.begin) * STATE_PITCH * sizeof(float));
#endif
}

// In a batch, the next row's inputs are under way while a warp works on this one's.
DEVICE bool run_delta(const Context& c) {
  constexpr bool OVERLAPS = ROWS > 1 && KeyVector::WORDS <= 4;
  const Recurrent& op = c.task.recurrent;
  float rate = -expf(op.vectors[0][op.head]) * LOG2_E;
  float step_bias = op.vectors[1][op.head];
  u32 rows = ROWS == 1 ? 1 : c.row_end();
  // Lane i has the states of rows i and i + 32.
  u64 states[] = {u64(state_of(c, min(lane_id(), rows - 1))),
                  ROWS > 32 ? u64(state_of(c, min(lane_id() + 32, rows - 1))) : 0};
  auto state = [&](u32 row) {
    u64 own = ROWS > 32 && row >= 32 ? states[1] : states[0];
    return reinterpret_cast<float*>(ROWS == 1 ? own : __shfl_sync(FULL_WARP, own, row % 32));
  };
  if (!await(c)) return false;
#pragma unroll 1
  for (u32 first = c.task.begin + 4 * warp_id(); first < c.task.end; first += 4 * WARPS) {
    bool live = first + lane_id() / 8 < c.task.end;
    u32 dim = live ? first + lane_id() / 8 : first;
    DeltaInputs own = {}, next = {};
    if (OVERLAPS) next.load(c, 0, dim, state(0));
#pragma unroll 1
    for (u32 row = 0; row < rows; row++) {
      if (!OVERLAPS) next.load(c, row, dim, state(row));
      if (follows(row)) next.column = own.column;
      own = next;
      if (OVERLAPS && row + 1 < rows) next.load(c, row + 1, dim, state(row + 1));
      float output = own.apply(op, rate, step_bias);
      if (!live) continue;
#pragma unroll
      for (u32 i = 0; i < KeyVector::WORDS; i++) *reinterpret_cast<float4*>(own.memory + 32 * i) = own.column.at[i];
      if (lane_id() % 8 == 0) c.row_of<float>(op.out, row)[op.head * op.value_dim + dim] = output;
    }
  }
  if (ROWS <= WARPS && warp_id() < rows) prefetch_next_state(c, warp_id(), state(warp_id()));
  return true;
}

// A warp has one head, so a task has at most 8.
DEVICE bool run_gated_norm(const Context& c) {
  constexpr u32 WORDS = MAX_VALUE_DIM / 32;
  const Recurrent& op = c.task.recurrent;
  u32 lane = lane_id();
  u32 head = c.task.begin + warp_id();
  u32 dim = op.value_dim;
  u32 start = head * dim;
  float gain[WORDS];
#pragma unroll
  for (u32 i = 0; i < WORDS; i++) gain[i] = lane + 32 * i < dim ? op.vectors[0][lane + 32 * i] : 0.f;
  if (!await(c)) return false;
  for (u32 row = c.task.row_begin; row < c.row_end() && head < c.task.end; row++) {
    const float* input = c.row_of<float>(op.input, row) + start;
    const float* gates = c.row_of<float>(op.gates, row) + op.gate_columns[0] + start;
    float x[WORDS] = {}, z[WORDS] = {};
    float squares = 0.f;
#pragma unroll
    for (u32 i = 0; i < WORDS; i++)
      if (lane + 32 * i < dim) {
        x[i] = input[lane + 32 * i];
        z[i] = gates[lane + 32 * i];
      }
#pragma unroll
    for (u32 i = 0; i < WORDS; i++) squares = fmaf(x[i], x[i], squares);
    float scale = rsqrtf(__fdividef(warp_sum(squares), float(dim)) + op.eps);
#pragma unroll
    for (u32 i = 0; i < WORDS; i++)
      if (lane + 32 * i < dim)
        *c.input_at(op.out, row, start + lane + 32 * i) = to_bf16(x[i] * scale * gain[i] * silu(z[i]));
    // The next linear task reads whole groups of 8.
    if (head + 1 == op.heads && lane < (0u - start - dim) % 8) *c.input_at(op.out, row, start + dim + lane) = 0;
  }
  return true;
}

// Attention's output gate.
DEVICE bool run_gate(const Context& c) {
  const Recurrent& op = c.task.recurrent;
  if (!await(c)) return false;
  for (u32 row = c.task.row_begin; row < c.row_end(); row++)
    for (u32 column = c.task.begin + thread_id(); column < c.task.end; column += CONSUMERS) {
      bf16* x = c.input_at(op.out, row, column);
      float gate = c.row_of<float>(op.gates, row)[op.gate_columns[0] + column];
      *x = to_bf16(activate_one_of<GATE_ACTIVATIONS>(op.activation, gate, to_float(*x)));
    }
  return true;
}
