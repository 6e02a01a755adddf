// Blockwise int4 to fp16 on the GPU, as kernels/dequantize.h defines it.
#pragma once

#include "kernels/cuda/runtime.h"
#include "kernels/dequantize.h"

namespace nibble::cuda {

void DequantizeInt4(const Queue& queue, const DequantizeInt4Params& params);

}  // namespace nibble::cuda
