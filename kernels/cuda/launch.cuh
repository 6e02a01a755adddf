// Launching kernels as a chain. On Hopper a kernel may start while its predecessor still runs
// (programmatic dependent launch), which hides the gap between them.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/runtime.h"

namespace nibble::cuda {

// What a block may use on every supported card; consumer cards have the least.
constexpr int kPortableSharedBytes = 99 * 1024;

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;  // Along x. Above 1 needs Arch::kHopper.
};

// Every thread calls this before it reads what an earlier kernel wrote or writes global memory, and
// at least one thread of every kernel calls it. Weights and step metadata may be read earlier.
__device__ inline void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every block has called this or ended.
__device__ inline void AdmitSuccessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <typename... Params, typename... Args>
void Launch(const Queue& queue, void (*kernel)(Params...), const Grid& grid, const Args&... args) {
  if (queue.arch == Arch::kPortable && grid.shared_bytes > kPortableSharedBytes) {
    throw std::logic_error("a portable kernel asks for more than 99 KB of shared memory");
  }
  if (grid.shared_bytes > 32 * 1024) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes),
          "raising a shared memory limit");
  }
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  const cudaLaunchConfig_t config = {
      .gridDim = grid.blocks,
      .blockDim = dim3(grid.threads),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = queue.stream,
      .attrs = attributes,
      .numAttrs = queue.arch == Arch::kPortable ? 0U : (grid.cluster_size > 1 ? 2U : 1U)};
  Check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

}  // namespace nibble::cuda
