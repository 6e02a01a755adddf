// The fixture of every CUDA kernel test.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "kernels/cuda/runtime.h"

namespace nibble::cuda {

// Reports a skip where there is no GPU.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no CUDA device";
    stream_ = MakeStream();
  }

  // One queue for each set of kernels that this card runs.
  std::vector<Queue> Queues() const {
    std::vector<Queue> queues = {MakeQueue(stream_.get())};
    if (queues[0].arch != Arch::kPortable) {
      queues.push_back({stream_.get(), Arch::kPortable, queues[0].num_sms});
    }
    return queues;
  }

 private:
  Stream stream_;
};

inline const char* NameOf(Arch arch) { return arch == Arch::kHopper ? "Hopper" : "portable"; }

}  // namespace nibble::cuda
