// Kernels that test the emulator. Each runs as 2 blocks of 64 threads, with 1,024 bytes of shared memory.
#include "ptx.cuh"

// 1,024 words. The first 512 count up from 0, and the rest start as 0.
struct Words {
  u32* in;
  DEVICE u32* out() const { return in + 512; }
  DEVICE void expect(bool holds) const { atomicAdd(out() + holds, 1); }
};

#define KERNEL(name) extern "C" __global__ void name(Words w)

DEVICE u32* shared_words() { return reinterpret_cast<u32*>(dynamic_shared()); }

DEVICE u64* barrier_for(u32 arrivals) {
  u64* barrier = reinterpret_cast<u64*>(dynamic_shared() + 1016);
  if (threadIdx.x == 0) mbarrier_init(barrier, arrivals);
  __syncthreads();
  return barrier;
}

DEVICE float a_at(u32 row, u32 k) { return float((row * 5 + k * 3) % 11); }
DEVICE float b_at(u32 k, u32 column) { return float((k * 7 + column * 2) % 13); }

// ---- Right

KERNEL(multiplies_row_major_matrices) {
  u32 *a = shared_words(), *b = a + 128, lane = threadIdx.x % 32;
  for (u32 i = threadIdx.x; i < 128; i += 64) a[i] = pack_bf16(a_at(i / 8, i % 8 * 2), a_at(i / 8, i % 8 * 2 + 1));
  b[threadIdx.x] = pack_bf16(b_at(threadIdx.x / 4, lane % 4 * 2), b_at(threadIdx.x / 4, lane % 4 * 2 + 1));
  __syncthreads();
  uint4 right = load_matrices_transposed(b + lane % 16 * 4);
  float c[4] = {};
  mma(c, load_matrices(a + lane % 16 * 8 + lane / 16 * 4), right.x, right.y);
  for (u32 i = 0; i < 4; i++) {
    float sum = 0.f;
    for (u32 k = 0; k < 16; k++) sum += a_at(lane / 4 + i / 2 * 8, k) * b_at(k, lane % 4 * 2 + i % 2);
    w.expect(c[i] == sum);
  }
}

KERNEL(copies_through_both_phases) {
  u64* barrier = barrier_for(1);
  for (u32 round = 0; round < 4; round++) {
    if (threadIdx.x == 0) mbarrier_arrive_expecting(barrier, 256);
    if (threadIdx.x < 2) copy_bulk(shared_words() + 32 * threadIdx.x, w.in + 64 * round + 32 * threadIdx.x, 128, barrier);
    while (!mbarrier_try(barrier, round % 2)) {}
    w.expect(shared_words()[threadIdx.x] == 64 * round + threadIdx.x);
    __syncthreads();
  }
}

KERNEL(arrives_after_its_copies) {
  u64* barrier = barrier_for(32);
  if (threadIdx.x < 32) copy_async(shared_words() + 4 * threadIdx.x, w.in + 4 * threadIdx.x), mbarrier_arrive_after_copies(barrier);
  while (!mbarrier_test(barrier, 0)) {}
  w.expect(shared_words()[threadIdx.x] == threadIdx.x);
}

KERNEL(hands_over_between_blocks) {
  if (blockIdx.x == 1) add_release(w.out() + 2, warp_max(threadIdx.x) + __shfl_xor_sync(FULL_WARP, threadIdx.x, 1));
  while (load_acquire(w.out() + 2) != 32 * (31 + 63) + 63 * 32) {}
  w.expect(true);
}

KERNEL(times_out_of_a_stall) {
  u64 start = nanoseconds();
  while (load_acquire(w.out() + 2) == 0 && nanoseconds() - start < 10'000'000'000) {}
  w.expect(true);
}

// ---- Wrong results

KERNEL(reads_before_its_copy_lands) {
  copy_async(shared_words() + threadIdx.x % 32 * 4, w.in);
  commit_copies();
  wait_copies<1>();
  w.expect(shared_words()[threadIdx.x % 32 * 4] == 0);
}

KERNEL(omits_a_warp_sync) {
  shared_words()[threadIdx.x] = 1;
  w.expect(shared_words()[threadIdx.x ^ 1] == 1);
}

// ---- Faults

KERNEL(reads_past_an_allocation) { w.expect(w.in[1024]); }
KERNEL(writes_past_shared_memory) { shared_words()[256] = 0; }
KERNEL(loads_a_misaligned_vector) { *reinterpret_cast<uint4*>(shared_words()) = *reinterpret_cast<uint4*>(w.in + 1); }
KERNEL(loads_a_misaligned_matrix) { load_matrices(dynamic_shared() + 8); }
KERNEL(copies_past_shared_memory) { copy_bulk(dynamic_shared() + 1008, w.in, 32, barrier_for(1)); }
KERNEL(exits_during_a_copy) {
  u64* barrier = barrier_for(1);
  copy_bulk(dynamic_shared(), w.in, 32, barrier);
}

KERNEL(expects_too_many_bytes) {
  u64* barrier = barrier_for(1);
  if (threadIdx.x == 0) mbarrier_arrive_expecting(barrier, 48), copy_bulk(dynamic_shared(), w.in, 32, barrier);
  while (!mbarrier_try(barrier, 0)) {}
}

KERNEL(diverges_at_a_shuffle) { threadIdx.x % 2 ? __syncthreads() : void(__shfl_sync(FULL_WARP, 0, 0)); }
