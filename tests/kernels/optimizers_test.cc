#include "kernels/cpu/optimizers.h"

#include "tests/kernels/kernel_fixture.h"
#include "tests/support/optimizer_cases.h"

namespace nibble::test {
namespace {

using OptimizersTest = KernelTest;
NIBBLE_KERNEL_SUITE(OptimizersTest);

TEST_P(OptimizersTest, QpolaMatchesTheOracleInEveryType) {
  ExpectQpolaLikeTheOracle([&](QpolaCase data) {
    cpu::Qpola(context_, data.step, data.type, data.Count(), data.gradients.data(),
               data.values.data());
    return data.values;
  });
}

// This is why jobs keep their weights in fp32.
TEST_P(OptimizersTest, QpolaMovesOnlyWeightsOfEightBitsWithoutAGradient) {
  constexpr int kCount = 512;
  for (int index = 0; index < std::ssize(kQpolaFormats); ++index) {
    const auto type = static_cast<ParameterType>(index);
    std::vector<uint8_t> values = reference::EncodeParameters(
        type, random_.Normals(kCount, type == ParameterType::kInt8 ? 40 : 0.02F));
    const std::vector<float> before = reference::DecodeParameters(type, values);
    const std::vector<uint8_t> zeros(values.size());
    cpu::Qpola(context_, {.learning_rate = 1e-3F}, type, kCount, zeros.data(), values.data());
    EXPECT_EQ(reference::DecodeParameters(type, values) != before, FormatOf(type).bytes == 1);
  }
}

TEST_P(OptimizersTest, AdamWMatchesTheOracle) {
  ExpectAdamWLikeTheOracle([&](AdamWCase data) {
    reference::AdamWState& state = data.state;
    cpu::AdamW(context_, data.step, data.gradients.size(), data.gradients.data(),
               state.values.data(), state.first_moments.data(), state.second_moments.data());
    return state;
  });
}

}  // namespace
}  // namespace nibble::test
