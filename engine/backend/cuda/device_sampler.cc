#include "engine/backend/cuda/device_sampler.h"

#include <algorithm>

namespace nibble::cuda {

DeviceSampler::DeviceSampler(const Queue& queue, const SampleParams& buffers, int max_rows)
    : queue_(queue),
      params_(buffers),
      workspace_(MakeDeviceArray<uint8_t>(SampleWorkspaceBytes(max_rows, buffers.vocab_size))),
      results_(MakePinnedArray<SampleResult>(max_rows)) {
  params_.workspace = workspace_.get();
  params_.results = results_.get();
  // Penalties adjust every distinct token of a sequence. This is room for a thousand a row; the
  // worst case, the whole vocabulary in every row, would be most of a gigabyte.
  Reserve(max_rows * (sizeof(SampleRow) + 1024 * sizeof(LogitAdjustment) +
                      MaskWords(buffers.vocab_size) * sizeof(uint32_t)));
}

void DeviceSampler::Reserve(size_t bytes) {
  if (bytes <= plan_capacity_) return;
  plan_capacity_ = std::max(bytes, 2 * plan_capacity_);
  host_plan_ = MakePinnedArray<uint8_t>(plan_capacity_);
  device_plan_ = MakeDeviceArray<uint8_t>(plan_capacity_);
}

void DeviceSampler::Enqueue(const SamplePlan& plan) {
  num_rows_ = plan.rows.size();
  if (num_rows_ > 0) {
    const size_t row_bytes = num_rows_ * sizeof(SampleRow);
    const size_t masks_offset = row_bytes + plan.adjustments.size() * sizeof(LogitAdjustment);
    const size_t bytes = masks_offset + plan.masks.size() * sizeof(uint32_t);
    Reserve(bytes);
    std::copy(plan.rows.begin(), plan.rows.end(), reinterpret_cast<SampleRow*>(host_plan_.get()));
    std::copy(plan.adjustments.begin(), plan.adjustments.end(),
              reinterpret_cast<LogitAdjustment*>(host_plan_.get() + row_bytes));
    std::copy(plan.masks.begin(), plan.masks.end(),
              reinterpret_cast<uint32_t*>(host_plan_.get() + masks_offset));
    Check(cudaMemcpyAsync(device_plan_.get(), host_plan_.get(), bytes, cudaMemcpyHostToDevice,
                          copy_stream_.get()),
          "uploading a sample plan");
    Check(cudaEventRecord(copied_.get(), copy_stream_.get()), "recording an event");
    Check(cudaStreamWaitEvent(queue_.stream, copied_.get()), "ordering streams");
    params_.rows = reinterpret_cast<const SampleRow*>(device_plan_.get());
    params_.adjustments = reinterpret_cast<const LogitAdjustment*>(device_plan_.get() + row_bytes);
    params_.masks = reinterpret_cast<const uint32_t*>(device_plan_.get() + masks_offset);
    Sample(queue_, params_, plan.rows);
  }
  Check(cudaEventRecord(sampled_.get(), queue_.stream), "recording an event");
}

std::span<const SampleResult> DeviceSampler::Collect() {
  Check(cudaEventSynchronize(sampled_.get()), "running a step");
  return {results_.get(), num_rows_};
}

}  // namespace nibble::cuda
