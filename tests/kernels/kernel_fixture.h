// The base of suites that run once for each instruction set that this CPU has.
#pragma once

#include <gtest/gtest.h>

#include "kernels/cpu/context.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::test {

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
