// An adapter's two products, for one row and one weight.
//
// Ranks go in quads, which are dealt to SHRINK_SHARES shares in turn, so that a low rank keeps as many tasks busy as a
// high one. The row's SHRUNK_WORDS have each share's sums. The first share ends with a note of where `b` is, so the
// linear step needs to know nothing of adapters.
#pragma once
#include "generated/lora.cuh"

struct __align__(16) LoraNote {
  const uint2* b;
  u32 quads, outputs;
};

constexpr u32 NOTE_WORD = SHARE_WORDS - sizeof(LoraNote) / 4;

DEVICE u32 word_of_quad(u32 quad) { return quad % SHRINK_SHARES * SHARE_WORDS + quad / SHRINK_SHARES * 4; }

DEVICE LoraFactors find_factors(const LoraFactors* table, u32 slot) { return table ? table[slot] : LoraFactors{}; }

DEVICE void leave_note(float* shrunk, const LoraFactors& factors) {
  *reinterpret_cast<LoraNote*>(shrunk + NOTE_WORD) = {factors.b, factors.quads, factors.outputs};
}

DEVICE float add_products(u32 a, u32 x, float sum) {
  return fmaf(high_bf16(a), high_bf16(x), fmaf(low_bf16(a), low_bf16(x), sum));
}

// One of THREADS threads' terms of a quad of `a · x`. `input(piece)` gives 8 columns of x, which has `pieces` of them.
template <u32 THREADS, class Input>
DEVICE void shrink_quad(float (&sums)[4], const uint4* a, u32 quad, u32 pieces, u32 thread, Input input) {
  a += 4 * quad * pieces;
#pragma unroll 2
  for (u32 piece = thread; piece < pieces; piece += THREADS) {
    const uint4 x = input(piece);
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const uint4 w = a[i * pieces + piece];
      sums[i] = add_products(w.w, x.w, add_products(w.z, x.z, add_products(w.y, x.y, add_products(w.x, x.x, sums[i]))));
    }
  }
}

// Adds the adapter's terms to COUNT outputs from `column` on. Without one, it changes no bit of them.
template <u32 COUNT>
DEVICE void expand(float* out, const float* shrunk, u32 column) {
  const LoraNote note = *reinterpret_cast<const LoraNote*>(shrunk + NOTE_WORD);
  if (note.quads == 0) return;
  float terms[COUNT] = {};
#pragma unroll 4
  for (u32 quad = 0; quad < note.quads; quad++) {
    const float4 t = *reinterpret_cast<const float4*>(shrunk + word_of_quad(quad));
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      const uint2 b = note.b[quad * note.outputs + column + i];
      terms[i] = fmaf(high_bf16(b.x), t.y, fmaf(low_bf16(b.x), t.x, terms[i]));
      terms[i] = fmaf(high_bf16(b.y), t.w, fmaf(low_bf16(b.y), t.z, terms[i]));
    }
  }
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) out[i] += terms[i];
}
