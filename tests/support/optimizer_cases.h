// The inputs on which every device's optimizers are checked, and the checks against the oracles.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/reference/optimizers.h"
#include "tests/support/random.h"

namespace nibble::test {

// By ParameterType.
constexpr const char* kParameterTypeNames[] = {"fp32", "fp16",     "bf16",
                                               "int8", "fp8_e4m3", "fp8_e5m2"};

struct QpolaCase {
  // Steps that the type can show, and gradients whose signs agree in some groups and not in others.
  static QpolaCase Typical(ParameterType type, int count, Random& random);

  int64_t Count() const { return values.size() / FormatOf(type).bytes; }

  // The oracle's values, not yet stored.
  std::vector<float> Solve() const;

  // Every element of `got` is `want`, stored, but for the rounding of floats on the way there.
  testing::AssertionResult Matches(const std::vector<uint8_t>& got,
                                   const std::vector<float>& want) const;
  testing::AssertionResult Matches(const std::vector<uint8_t>& got) const {
    return Matches(got, Solve());
  }

  ParameterType type;
  OptimizerStep step;
  std::vector<uint8_t> gradients;
  std::vector<uint8_t> values;
};

// Returns the values after the step.
using QpolaKernel = std::function<std::vector<uint8_t>(const QpolaCase&)>;

// In every type: lengths around those of the groups, any bit patterns, and extreme arguments.
void ExpectQpolaLikeTheOracle(const QpolaKernel& kernel);

struct AdamWCase {
  // Gradients of many sizes, some of them zero.
  static AdamWCase Typical(int count, Random& random);

  testing::AssertionResult Matches(const reference::AdamWState& got) const;

  OptimizerStep step;
  std::vector<float> gradients;
  reference::AdamWState state;
};

void ExpectAdamWLikeTheOracle(const std::function<reference::AdamWState(AdamWCase)>& kernel);

}  // namespace nibble::test
