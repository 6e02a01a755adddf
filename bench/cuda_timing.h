// Timing GPU work by replaying a graph.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cuda/runtime.h"

namespace nibble::cuda {

// The H100's measured limits, against which the benchmarks report their share.
constexpr double kH100ReadBytesPerSecond = 3160e9;
constexpr double kH100Flops = 795e12;

// Captures enqueue(0) to enqueue(calls - 1) in one graph, and returns the median replay's time for
// one call. For cold data, the calls should together touch several times the size of L2.
template <typename Enqueue>
double MedianMicroseconds(cudaStream_t stream, int calls, Enqueue enqueue, int replays = 9) {
  const GraphExec graph = Capture(stream, [&] {
    for (int call = 0; call < calls; ++call) enqueue(call);
  });
  const Event start = MakeEvent(cudaEventDefault);
  const Event stop = MakeEvent(cudaEventDefault);
  std::vector<float> milliseconds(replays);
  for (float& elapsed : milliseconds) {
    // The untimed replay keeps the GPU busy while the host enqueues the timed one.
    Check(cudaGraphLaunch(graph.get(), stream), "replaying a graph");
    Check(cudaEventRecord(start.get(), stream), "recording an event");
    Check(cudaGraphLaunch(graph.get(), stream), "replaying a graph");
    Check(cudaEventRecord(stop.get(), stream), "recording an event");
    Check(cudaEventSynchronize(stop.get()), "running a graph");
    Check(cudaEventElapsedTime(&elapsed, start.get(), stop.get()), "reading a timer");
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  return 1000.0 * milliseconds[replays / 2] / calls;
}

}  // namespace nibble::cuda
