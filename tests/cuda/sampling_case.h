// One step's sampling inputs on the device.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "kernels/cuda/sampling.h"
#include "tests/support/compare.h"

namespace nibble::cuda {

class SamplingCase {
 public:
  // Row i samples from logits[i % logits.size()].
  SamplingCase(std::vector<std::vector<float>> logits, std::vector<SampleRow> rows,
               std::vector<LogitAdjustment> adjustments = {},
               const std::vector<uint32_t>& masks = {})
      : logits_(std::move(logits)), rows_(std::move(rows)), adjustments_(std::move(adjustments)) {
    const int vocab_size = logits_[0].size();
    const int stride = vocab_size / 4 * 4 + 4;
    std::vector<float> padded(rows_.size() * stride, NAN);
    for (size_t row = 0; row < rows_.size(); ++row) {
      std::copy_n(LogitsOf(row).begin(), vocab_size, &padded[row * stride]);
    }
    device_logits_ = Upload(padded);
    device_rows_ = Upload(rows_);
    device_adjustments_ = Upload(adjustments_);
    device_masks_ = Upload(masks);
    tokens_ = MakeDeviceArray<int32_t>(rows_.size(), 0x7F);
    results_ = MakePinnedArray<SampleResult>(rows_.size());
    std::fill_n(results_.get(), rows_.size(), SampleResult{});
    workspace_ = MakeDeviceArray<char>(SampleWorkspaceBytes(rows_.size(), vocab_size));
    params_ = {device_logits_.get(),      vocab_size,    stride,         device_rows_.get(),
               device_adjustments_.get(), tokens_.get(), results_.get(), workspace_.get(),
               device_masks_.get()};
  }

  void Enqueue(const Queue& queue) const { Sample(queue, params_, rows_); }

  // Waits for the results, and poisons them again.
  std::vector<SampleResult> TakeResults() {
    const std::vector<int32_t> tokens = Download(tokens_.get(), rows_.size());
    std::vector<SampleResult> results(results_.get(), results_.get() + rows_.size());
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (tokens[row] != results[row].chosen.token) {
        throw std::runtime_error("the device's token differs from the host's");
      }
    }
    Check(cudaMemset(tokens_.get(), 0x7F, rows_.size() * sizeof(int32_t)), "poisoning");
    std::fill_n(results_.get(), rows_.size(), SampleResult{});
    return results;
  }

  testing::AssertionResult Matches(const std::vector<SampleResult>& results, size_t row) const {
    const int asked = std::max(rows_[row].num_top_logprobs, 0);
    if (asked < kMaxTopLogprobs && results[row].top[asked].token != kNoToken) {
      return testing::AssertionFailure() << "row " << row << " got more than it asked for";
    }
    return test::IsAcceptableSample(results[row], LogitsOf(row), rows_[row], adjustments_)
           << " in row " << row;
  }

 private:
  std::span<const float> LogitsOf(size_t row) const { return logits_[row % logits_.size()]; }

  std::vector<std::vector<float>> logits_;
  std::vector<SampleRow> rows_;
  std::vector<LogitAdjustment> adjustments_;
  DeviceArray<float> device_logits_;
  DeviceArray<SampleRow> device_rows_;
  DeviceArray<LogitAdjustment> device_adjustments_;
  DeviceArray<uint32_t> device_masks_;
  DeviceArray<int32_t> tokens_;
  PinnedArray<SampleResult> results_;
  DeviceArray<char> workspace_;
  SampleParams params_;
};

}  // namespace nibble::cuda
