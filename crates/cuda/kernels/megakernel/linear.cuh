// Linear tasks: the weights come through the ring, and the input straight from L2 into registers.
//
// One reduction tree serves every row count, ring size and tiling. The depth is cut into units of 32
// columns; warp w adds up units w, w + 8 and so on, in order; and the 8 warps' sums are added in order.
// Quantised weights are decoded to bf16 in registers, and take the same tree.
// A dot product may take its terms in any order, so 16 adjacent bytes serve as two fragments, and nothing
// is repacked.
#pragma once

#if ROWS == 1
#include "megakernel/linear/single.cuh"
#else
#include "megakernel/linear/batch.cuh"
#endif
