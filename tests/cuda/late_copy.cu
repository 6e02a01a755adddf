#include "tests/cuda/late_copy.h"

#include "kernels/cuda/launch.cuh"

namespace nibble::cuda {
namespace {

__global__ void LateCopyKernel(uint16_t* to, const uint16_t* from, size_t count) {
  AdmitSuccessor();
  AwaitPredecessor();
  for (const long long start = clock64(); clock64() - start < 200000;) __nanosleep(1000);
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

}  // namespace

void LateCopy(const Queue& queue, uint16_t* to, const uint16_t* from, size_t count) {
  Launch(queue, LateCopyKernel, Grid{dim3(1), 256}, to, from, count);
}

}  // namespace nibble::cuda
