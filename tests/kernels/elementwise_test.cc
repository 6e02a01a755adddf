#include "kernels/reference/elementwise.h"

#include <cmath>

#include "kernels/cpu/rotary.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

constexpr int kRowSizes[] = {1, 3, 4, 5, 7, 8, 9, 48, 961};

using ElementwiseTest = KernelTest;
NIBBLE_KERNEL_SUITE(ElementwiseTest);

TEST_P(ElementwiseTest, RmsNormMatchesTheOracleInPlace) {
  for (const int size : kRowSizes) {
    for (const float spread : {0.F, 1e-3F, 1e4F}) {
      std::vector<float> row = random_.Normals(size, spread);
      const std::vector<float> gain = random_.Normals(size);
      const std::vector<float> want = reference::RmsNorm(row, gain, 1e-5F);
      kernels_.rms_norm(row.data(), gain.data(), 1e-5F, size, row.data());
      EXPECT_TRUE(AllClose(row, want, 1e-6)) << size;
    }
  }
}

TEST_P(ElementwiseTest, RotaryMatchesTheOracle) {
  for (const int half : kRowSizes) {
    for (const int position : {0, 1, 131071}) {
      std::vector<float> head = random_.Normals(2 * half);
      const std::vector<float> frequencies = random_.Normals(half);
      const std::vector<float> want = reference::Rotary(head, position, frequencies);
      std::vector<float> turns(head.size(), NAN);
      cpu::ComputeTurns(frequencies, 1, position, turns.data());
      kernels_.rotate(turns.data(), 2 * half, head.data());
      EXPECT_TRUE(AllClose(head, want, 1e-6)) << half;
    }
  }
}

TEST_P(ElementwiseTest, ActivationsMatchTheOracleFarIntoTheirTails) {
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    for (const int size : kRowSizes) {
      for (const float spread : {1.F, 100.F, 1e15F}) {
        const std::vector<float> gate = random_.Normals(size, spread);
        const std::vector<float> up = random_.Normals(size);
        std::vector<float> out(size, NAN);
        kernels_.gated_activation(activation, gate.data(), up.data(), size, out.data());
        EXPECT_TRUE(AllClose(out, reference::GatedActivation(activation, gate, up), 1e-6)) << size;
      }
    }
  }
}

}  // namespace
}  // namespace nibble::test
