// Sampling, as soliton_graph::sampling defines it. Warps summarise segments of the logits; then 256
// threads pick a row's token, reading only the segments whose maximum could matter. Every sum is either
// in integers or in a fixed order.
#pragma once
#include "processors.cuh"

constexpr u32 PICKERS = 256;

DEVICE bool has_filters(const Choice& how) { return how.top_k || how.top_p < 1.f || how.min_p > 0.f; }

// The largest score, and the lowest token that has it.
struct Best {
  u32 key = 0;
  u32 token = NO_TOKEN;

  DEVICE void offer(u32 other_key, u32 other) {
    if (other_key > key || (other_key == key && other < token)) {
      key = other_key;
      token = other;
    }
  }
  DEVICE void share_in_warp() {
    u32 top = warp_max(key);
    token = ~warp_max(key == top ? ~token : 0);
    key = top;
  }
};

// Of the processed logits, but for the last two fields.
struct __align__(16) Summary {
  u32 max_key, max_token;
  float tempered_sum;  // of exp((logit - max) / temperature)
  u32 unused;
  u32 noisy_key, noisy_token;
  u32 own_max_key;
  float own_sum;  // of exp(logit - max)
};

// Shared memory for pick().
struct PickSpace {
  u32 bins[PICKERS], words[2][PICKERS / 32], tally;
};

DEVICE u64 hash(u64 key, u64 index) {
  u64 z = key + (index + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

DEVICE u32 noisy_key(float logit, float coldness, u64 noise_key, u32 token) {
  float uniform = fminf((float(u32(hash(noise_key, token) >> 32)) + .5f) * 0x1p-32f, 1.f - 0x1p-23f);
  return sort_key(fmaf(logit, coldness, -logf(-log1pf(-uniform))));
}

// exp((logit - max) * coldness), and 0 where both are minus infinity.
DEVICE float relative(float logit, float max, float coldness) {
  return logit == minus_infinity() ? 0.f : fast_exp2((logit - max) * (coldness * LOG2_E));
}

// A lane's 8 logits of a segment. Rows are padded to whole vectors.
DEVICE void load_segment(const float* logits, u32 vocab, u32 first, float (&out)[8]) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    float4 v = first + i < vocab ? *reinterpret_cast<const float4*>(logits + first + i) : float4{};
    out[i] = v.x;
    out[i + 1] = v.y;
    out[i + 2] = v.z;
    out[i + 3] = v.w;
  }
#pragma unroll
  for (int i = 0; i < 8; i++) out[i] = first + i < vocab ? out[i] : minus_infinity();
}

// The segment's best logit, and its sum of exp(logit - best).
DEVICE Best weigh_segment(const float (&x)[8], u32 vocab, u32 first, float& sum) {
  Best best;
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (first + i < vocab) best.offer(sort_key(x[i]), first + i);
  best.share_in_warp();
  sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; i++) sum += relative(x[i], from_sort_key(best.key), 1.f);
  sum = warp_sum(sum);
  return best;
}

// By one warp. `logits` and `summaries` are the row's, `x` is from load_segment, and `position` is that of the row.
DEVICE void scan_segment(const float* logits, float (&x)[8], u32 vocab, u32 segment, const Choice& how, u32 position,
                         Summary* summaries) {
  u32 first = segment * SEGMENT + lane_id() * 8;
  float own_sum, tempered_sum = 0.f;
  Best own = weigh_segment(x, vocab, first, own_sum);
  Best best = own;
  Best noisy;
  if (how.processors) {
    float unused;
    process_logits(*how.processors, segment, x);
    logits = how.processors->logits;
    best = weigh_segment(x, vocab, first, unused);
  }
  if (how.temperature > 0.f) {
    float coldness = __fdividef(1.f, how.temperature);
#pragma unroll
    for (int i = 0; i < 8; i++) tempered_sum += relative(x[i], from_sort_key(best.key), coldness);
    tempered_sum = warp_sum(tempered_sum);
    if (!has_filters(how)) {
      u64 key = hash(how.seed, position);
#pragma unroll 1
      for (u32 token = first; token < min(first + 8, vocab); token++)
        noisy.offer(noisy_key(logits[token], coldness, key, token), token);
      noisy.share_in_warp();
    }
  }
  if (lane_id() == 0)
    summaries[segment] = {best.key, best.token, tempered_sum, 0, noisy.key, noisy.token, own.key, own_sum};
}

// Weighs keys that share their high bytes, by their next byte.
struct Histogram {
  u32* bins;
  u32 prefix;
  int shift;

  DEVICE void add(u32 key, u32 weight) const {
    if ((key ^ prefix) >> shift < 256) atomicAdd(&bins[key >> shift & 255], weight);
  }
};

// One row, seen by the PICKERS threads that meet at barrier 1.
struct Picker {
  const float* logits;
  const Summary* summaries;
  u32 vocab, segments;
  PickSpace& space;
  // Once the logits that matter are gathered, a thread has one of them or none.
  bool gathered = false;
  u32 own_token = NO_TOKEN;
  float own_logit = 0.f;

  DEVICE static void meet() { named_barrier<1, PICKERS>(); }

  // Publishes two words from each warp.
  DEVICE void exchange(u32 a, u32 b) {
    meet();
    if (lane_id() == 0) {
      space.words[0][warp_id()] = a;
      space.words[1][warp_id()] = b;
    }
    meet();
  }

  DEVICE Best share(Best best) {
    best.share_in_warp();
    exchange(best.key, best.token);
#pragma unroll
    for (u32 warp = 0; warp < PICKERS / 32; warp++) best.offer(space.words[0][warp], space.words[1][warp]);
    return best;
  }

  DEVICE void add_up(float& a, float& b) {
    exchange(__float_as_uint(warp_sum(a)), __float_as_uint(warp_sum(b)));
    a = b = 0.f;
#pragma unroll
    for (u32 warp = 0; warp < PICKERS / 32; warp++) {
      a += __uint_as_float(space.words[0][warp]);
      b += __uint_as_float(space.words[1][warp]);
    }
  }

  // Calls visit(logit, token) once for each logit whose key is at least `floor`.
  template <class Visit>
  DEVICE void each_logit(u32 floor, Visit visit) {
    if (gathered && own_token != NO_TOKEN && sort_key(own_logit) >= floor) visit(own_logit, own_token);
#pragma unroll 1
    for (u32 base = warp_id(); base < segments && !gathered; base += PICKERS) {
      u32 mine = base + lane_id() * (PICKERS / 32);
      u32 wanted = __ballot_sync(FULL_WARP, mine < segments && summaries[mine].max_key >= floor);
#pragma unroll 1
      for (; wanted; wanted &= wanted - 1) {
        u32 first = (base + (__ffs(wanted) - 1) * (PICKERS / 32)) * SEGMENT + lane_id() * 8;
        u32 kept = 0;
        float x[8];
        load_segment(logits, vocab, first, x);
#pragma unroll
        for (int i = 0; i < 8; i++) kept |= u32(first + i < vocab && sort_key(x[i]) >= floor) << i;
#pragma unroll 1
        for (; kept; kept &= kept - 1) {
          u32 token = first + __ffs(kept) - 1;
          visit(logits[token], token);
        }
      }
    }
  }

  // Starts a count that the threads add to. They meet before they read it.
  DEVICE u32* new_tally() {
    meet();
    if (thread_id() == 0) space.tally = 0;
    meet();
    return &space.tally;
  }

  // Shares out the logits from `floor` up, if there are few enough, so that later passes read no memory. Which thread
  // gets which is left to chance, and changes nothing.
  DEVICE void gather(u32 floor) {
    u32* count = new_tally();
    each_logit(floor, [&](float, u32 token) {
      if (u32 at = atomicAdd(count, 1); at < PICKERS) space.bins[at] = token;
    });
    meet();
    gathered = *count <= PICKERS;
    if (thread_id() < *count) {
      own_token = space.bins[thread_id()];
      own_logit = logits[own_token];
    }
  }

  // The largest key such that the entries from it up weigh at least `target`, found a byte at a time; or
  // `floor`, if that is higher. entries(floor, histogram) adds each entry from `floor` up.
  template <class Entries>
  DEVICE u32 select(u32 floor, u32 target, Entries entries) {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      meet();
      space.bins[thread_id()] = 0;
      meet();
      entries(max(floor, prefix), Histogram{space.bins, prefix, shift});
      meet();
      // Each warp finds the bin for itself. A lane has 8 bins, and lane 0 the highest.
      u32 top = 255 - 8 * lane_id();
      u32 mine = 0;
#pragma unroll
      for (int i = 0; i < 8; i++) mine += space.bins[top - i];
      u32 through = mine;
#pragma unroll
      for (u32 step = 1; step < 32; step *= 2) {
        u32 before = __shfl_up_sync(FULL_WARP, through, step);
        if (lane_id() >= step) through += before;
      }
      u32 above = through - mine;
      u32 bin = top;
      while (bin > top - 7 && above + space.bins[bin] < target) above += space.bins[bin--];
      u32 owner = __ffs(__ballot_sync(FULL_WARP, through >= target) | 0x80000000) - 1;
      target -= __shfl_sync(FULL_WARP, above, owner);
      prefix |= __shfl_sync(FULL_WARP, bin, owner) << shift;
    }
    return max(floor, prefix);
  }

  // The key of the lowest logit that the filters keep.
  DEVICE u32 threshold(const Choice& how, float top, float tempered_sum) {
    float coldness = __fdividef(1.f, how.temperature);
    float unit = __fdividef(0x1p31f, tempered_sum);
    auto mass = [&](float logit) { return u32(fmaf(relative(logit, top, coldness), unit, .5f)); };
    u32 floor = sort_key(minus_infinity()) + 1;
    float total = 0x1p31f;
    if (how.top_k && how.top_k < vocab) {
      // The kth largest of the segments' maxima is a floor for the kth largest logit.
      if (how.top_k <= segments) {
        auto maximum = [&](u32 segment) { return segment < segments ? summaries[segment].max_key : 0; };
        u32 held[3] = {maximum(thread_id()), maximum(thread_id() + PICKERS), maximum(thread_id() + 2 * PICKERS)};
        floor = select(floor, how.top_k, [&](u32, Histogram h) {
#pragma unroll
          for (u32 i = 0; i < 3; i++)
            if (held[i]) h.add(held[i], 1);
#pragma unroll 1
          for (u32 segment = thread_id() + 3 * PICKERS; segment < segments; segment += PICKERS)
            h.add(maximum(segment), 1);
        });
      }
      gather(floor);
      floor = select(floor, how.top_k, [&](u32 from, Histogram h) {
        each_logit(from, [&](float logit, u32) { h.add(sort_key(logit), 1); });
      });
      if (how.top_p < 1.f) {
        u32* sum = new_tally();
        u32 kept = 0;
        each_logit(floor, [&](float logit, u32) { kept += mass(logit); });
        if (kept) atomicAdd(sum, kept);
        meet();
        total = float(*sum);
      }
    }
    if (how.top_p < 1.f) {
      // Logits below this cannot weigh 1 - top_p even all together.
      floor = max(floor, sort_key(top + how.temperature * logf(__fdividef(1.f - how.top_p, float(vocab)))));
      floor = select(floor, max(u32(how.top_p * total), 1u), [&](u32 from, Histogram h) {
        each_logit(from, [&](float logit, u32) { h.add(sort_key(logit), mass(logit)); });
      });
    }
    if (how.min_p > 0.f) floor = max(floor, sort_key(top + how.temperature * logf(how.min_p)));
    return min(floor, sort_key(top));
  }
};

// By the block's first PICKERS threads, which all get the result. The pointers are the row's.
DEVICE Picked pick(const float* logits, u32 vocab, const Summary* summaries, const Choice& how, u32 position,
                   PickSpace& space) {
  Picker picker{how.processors ? how.processors->logits : logits, summaries, vocab, div_up(vocab, SEGMENT), space};
  Best best, noisy;
#pragma unroll 4
  for (u32 segment = thread_id(); segment < picker.segments; segment += PICKERS)
    best.offer(summaries[segment].max_key, summaries[segment].max_token);
  best = picker.share(best);
  Best own = best;
  if (how.processors) {
    own = {};
#pragma unroll 1
    for (u32 segment = thread_id(); segment < picker.segments; segment += PICKERS)
      own.offer(summaries[segment].own_max_key, 0);
    own = picker.share(own);
  }

  bool draws = how.temperature > 0.f && how.forced == NO_TOKEN;
  float top = from_sort_key(best.key);
  float own_top = from_sort_key(own.key);
  float coldness = draws ? __fdividef(1.f, how.temperature) : 1.f;
  float sum = 0.f;
  float tempered_sum = 0.f;
  for (u32 segment = thread_id(); segment < picker.segments; segment += PICKERS) {
    const Summary& summary = summaries[segment];
    sum = fmaf(summary.own_sum, relative(from_sort_key(summary.own_max_key), own_top, 1.f), sum);
    tempered_sum = fmaf(summary.tempered_sum, relative(from_sort_key(summary.max_key), top, coldness), tempered_sum);
    noisy.offer(summary.noisy_key, summary.noisy_token);
  }
  picker.add_up(sum, tempered_sum);

  if (!draws && how.forced == NO_TOKEN && !how.processors) return {best.token, -logf(sum)};
  if (draws && has_filters(how)) {
    u64 key = hash(how.seed, position);
    picker.each_logit(picker.threshold(how, top, tempered_sum),
                      [&](float logit, u32 token) { noisy.offer(noisy_key(logit, coldness, key, token), token); });
  }
  u32 token = min(draws ? picker.share(noisy).token : how.forced == NO_TOKEN ? best.token : how.forced, vocab - 1);
  return {token, logits[token] - own_top - logf(sum)};
}
