// A predecessor at its most awkward, for kernels that start before their inputs are ready.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime.h"

namespace nibble::cuda {

// Admits the next kernel at once, idles for 100 microseconds or so, and only then copies.
void LateCopy(const Queue& queue, uint16_t* to, const uint16_t* from, size_t count);

}  // namespace nibble::cuda
