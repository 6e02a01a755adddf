// Checked calls to the CUDA runtime, and owners for what it hands out.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace nibble::cuda {

inline void Check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed in ") + doing + ": " +
                           cudaGetErrorString(status));
}

// Owns a runtime handle or allocation, which `kRelease` gives back.
template <auto kRelease>
struct Releaser {
  template <typename Handle>
  void operator()(Handle handle) const {
    kRelease(handle);
  }
};
using Stream = std::unique_ptr<CUstream_st, Releaser<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Releaser<cudaEventDestroy>>;
using GraphExec = std::unique_ptr<CUgraphExec_st, Releaser<cudaGraphExecDestroy>>;
template <typename T>
using DeviceArray = std::unique_ptr<T[], Releaser<cudaFree>>;
template <typename T>
using PinnedArray = std::unique_ptr<T[], Releaser<cudaFreeHost>>;

inline Stream MakeStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreate(&stream), "making a stream");
  return Stream(stream);
}

inline Event MakeEvent(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return Event(event);
}

// Device memory with every byte set to `fill`.
template <typename T>
DeviceArray<T> MakeDeviceArray(size_t count, int fill = 0) {
  void* data = nullptr;
  Check(cudaMalloc(&data, count * sizeof(T)), "allocating device memory");
  DeviceArray<T> array(static_cast<T*>(data));
  Check(cudaMemset(data, fill, count * sizeof(T)), "filling device memory");
  return array;
}

template <typename T>
PinnedArray<T> MakePinnedArray(size_t count) {
  void* data = nullptr;
  Check(cudaMallocHost(&data, count * sizeof(T)), "allocating pinned memory");
  return PinnedArray<T>(static_cast<T*>(data));
}

template <typename T>
DeviceArray<T> Upload(const std::vector<T>& host) {
  DeviceArray<T> array = MakeDeviceArray<T>(host.size());
  Check(cudaMemcpy(array.get(), host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice),
        "copying to the device");
  return array;
}

template <typename T>
std::vector<T> Download(const T* device, size_t count) {
  std::vector<T> host(count);
  Check(cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost),
        "copying from the device");
  return host;
}

// Records what `enqueue` puts on `stream`.
template <typename Enqueue>
GraphExec Capture(cudaStream_t stream, Enqueue enqueue) {
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  enqueue();
  cudaGraph_t graph = nullptr;
  Check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  const std::unique_ptr<CUgraph_st, Releaser<cudaGraphDestroy>> owner(graph);
  cudaGraphExec_t exec = nullptr;
  Check(cudaGraphInstantiate(&exec, graph, 0), "instantiating a graph");
  return GraphExec(exec);
}

// Which kernels run. The portable ones need sm_80 and 99 KB of shared memory, and run on Hopper
// too.
enum class Arch { kPortable, kHopper };

// They are empty in a build whose architectures leave out 90a.
constexpr bool kHasHopperKernels = NIBBLE_HOPPER_KERNELS;

// Where a kernel is launched.
struct Queue {
  cudaStream_t stream = nullptr;
  Arch arch = Arch::kPortable;
  int num_sms = 0;
};

// A queue with the best kernels that the current device can run.
inline Queue MakeQueue(cudaStream_t stream) {
  int device = 0;
  int major = 0;
  int num_sms = 0;
  Check(cudaGetDevice(&device), "finding the device");
  Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "a query");
  Check(cudaDeviceGetAttribute(&num_sms, cudaDevAttrMultiProcessorCount, device), "a query");
  return {stream, major == 9 && kHasHopperKernels ? Arch::kHopper : Arch::kPortable, num_sms};
}

}  // namespace nibble::cuda
