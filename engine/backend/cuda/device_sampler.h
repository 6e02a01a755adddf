// Carries a sample plan to the device, and the results back.
#pragma once

#include <span>

#include "engine/backend/step_plan.h"
#include "kernels/cuda/sampling.h"

namespace nibble::cuda {

class DeviceSampler {
 public:
  // `buffers` names the logits and where the tokens go. A step has at most `max_rows` rows.
  DeviceSampler(const Queue& queue, const SampleParams& buffers, int max_rows);

  // The previous results must have been collected.
  void Enqueue(const SamplePlan& plan);
  std::span<const SampleResult> Collect();

 private:
  void Reserve(size_t bytes);

  Queue queue_;
  SampleParams params_;
  // The plan travels on a stream of its own, while the forward pass runs.
  Stream copy_stream_ = MakeStream();
  Event copied_ = MakeEvent();
  Event sampled_ = MakeEvent();
  size_t plan_capacity_ = 0;
  PinnedArray<uint8_t> host_plan_;
  DeviceArray<uint8_t> device_plan_;
  DeviceArray<uint8_t> workspace_;
  PinnedArray<SampleResult> results_;  // The kernel writes them straight to the host.
  size_t num_rows_ = 0;
};

}  // namespace nibble::cuda
