// An encoder's attention within packed samples.
#include "train/forward.cuh"

extern "C" __global__ void __launch_bounds__(FORWARD_GROUPS* GROUP_THREADS, FORWARD_BLOCKS) attend(const Attend p) {
  attend_forwards<IS_CAUSAL, false>(p);
}
