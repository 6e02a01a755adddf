// The base of suites that run once for each instruction set that this CPU has.
#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/cpu/context.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::test {

// The length of the difference, as a share of that of `want`.
inline double RelativeError(std::span<const float> got, std::span<const float> want) {
  double errors = got.size() == want.size() ? 0 : NAN;
  double squares = 0;
  for (size_t i = 0; i < got.size() && i < want.size(); ++i) {
    errors += std::pow(double{got[i]} - want[i], 2);
    squares += std::pow(double{want[i]}, 2);
  }
  return std::sqrt(errors / squares);
}

class KernelTest : public testing::TestWithParam<const cpu::KernelTable*> {
 protected:
  const cpu::KernelTable& kernels_ = *GetParam();
  cpu::ThreadPool pool_{3};
  cpu::ThreadPool lone_pool_{1};
  const cpu::Context context_ = {kernels_, pool_};
  const cpu::Context lone_context_ = {kernels_, lone_pool_};
  Random random_{7};
};

#define NIBBLE_KERNEL_SUITE(Suite)                                                 \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(cpu::SupportedKernels()), \
                           [](const auto& test) { return test.param->name; })

}  // namespace nibble::test
