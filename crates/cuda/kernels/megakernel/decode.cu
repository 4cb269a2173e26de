// The megakernel: each block is a worker that runs tasks of a verified plan, for several tokens.
#include "megakernel/handover.cuh"
#include "megakernel/linear.cuh"
#include "megakernel/loader.cuh"
#include "megakernel/recurrent.cuh"
#include "megakernel/scout.cuh"

DEVICE void set_up(const Params& params) {
  Shared& s = shared();
  u32 i = thread_id();
  if (i < PAGES) {
    mbarrier_init(&s.full[i], BULK_COPIES ? 1 : COPIERS + 1);
    mbarrier_init(&s.empty[i], ALL_ARRIVE ? CONSUMERS : WARPS);
  }
  if (i < QUEUE_DEPTH) {
    mbarrier_init(&s.queued[i], 32);
    mbarrier_init(&s.retired[i], (ALL_ARRIVE ? CONSUMERS : 1) + (BULK_COPIES ? 0 : 32));
  }
  if (i == 0) mbarrier_init(&s.halted, 1), s.zeros = uint4{}, s.progress = 0;
  if (i < params.row_count) s.places[i] = params.rows[i].place;
  fence_bulk_copies();
  __syncthreads();
}

// Returns false if the launch halted instead. The commonest kinds come first.
DEVICE bool run_task(const Context& c, Kind kind, Pages& pages, bool& signals) {
  if (kind == LINEAR) return run_linear(c, pages);
  if (kind == ATTEND) return run_attend(c, pages);
  if (kind == MERGE) return run_merge(c);
  if (KEY_WORDS && kind == CONV) return run_conv(c);
  if (KEY_WORDS && kind == DELTA) return run_delta(c);
  if (KEY_WORDS && kind == GATED_NORM) return run_gated_norm(c);
  if (kind == ROPE) return run_rope(c);
  if (kind == GATE) return run_gate(c);
  if (kind == PACK) return run_pack(c);
  if (kind == JOIN) return run_join(c);
  if (kind == SCAN) return run_scan(c);
  if (kind == PICK) return run_pick(c, signals);
  return run_embed(c);
}

DEVICE void consume(const Params& params) {
  Shared& s = shared();
  Pages pages;
  for (Cursor queue;; queue.advance(queue_depth(params))) {
    mbarrier_wait(&s.queued[queue.slot], queue.parity);
    Context c{params, s.tasks[queue.slot], s.tokens[queue.slot]};
    Kind kind = c.task.kind;
    if (kind == END) return;
    if (thread_id() == WAITER)
      if (Span* span = span_of(c)) span->worker_plus_one = blockIdx.x + 1, span->taken = u32(nanoseconds());

    bool signals = true;
    if (!run_task(c, kind, pages, signals)) return;

    consumers_meet();
    if (thread_id() == SIGNALLER) {
      if (signals) add_release(params.counters + c.task.signal * COUNTER_STRIDE, 1);
      if (Span* span = span_of(c)) span->done = u32(nanoseconds());
    }
    if (ALL_ARRIVE || thread_id() == SIGNALLER) mbarrier_arrive(&s.retired[queue.slot]);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) decode(const Params params) {
  set_up(params);
  if (thread_id() < CONSUMERS) {
    consume(params);
  } else if (!BULK_COPIES || Loader::leads()) {
    Loader{params}.run();
  } else {
#if BULK_COPIES
    Scout{params}.run();
#endif
  }
}
