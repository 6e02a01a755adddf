// The CPU's kernels of training against recorded GPU kernels.
#include "tests/kernels/golden_training.h"

#include "kernels/cpu/cross_entropy.h"
#include "kernels/cpu/optimizers.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

using GoldenTrainingTest = KernelTest;
NIBBLE_KERNEL_SUITE(GoldenTrainingTest);

TEST_P(GoldenTrainingTest, Qpola) {
  ExpectGoldenQpola([&](QpolaCase data) {
    cpu::Qpola(context_, data.step, data.type, data.Count(), data.gradients.data(),
               data.values.data());
    return data.values;
  });
}

TEST_P(GoldenTrainingTest, CrossEntropy) {
  ExpectGoldenCrossEntropy(
      [&](std::vector<float> row, int32_t label, float scale, const std::vector<float>& incoming) {
        cpu::CrossEntropy(context_, {1, static_cast<int>(row.size()), row.size(), row.data(),
                                     &label, scale, incoming.data(), row.data()});
        return row;
      });
}

}  // namespace
}  // namespace nibble::test
