// Trained weights, which have outliers that seeded ones lack, against transformers.
#include <gtest/gtest.h>

#include <tuple>

#include "tests/parity/harness.h"
#include "tests/support/paths.h"

namespace nibble::parity {
namespace {

class RealParity : public testing::TestWithParam<std::tuple<Target, std::string>> {
 protected:
  const Target& target() const { return std::get<0>(GetParam()); }
  const std::string& quantization() const { return std::get<1>(GetParam()); }

  void SetUp() override {
    if (const auto reason = target().WhyNot()) GTEST_SKIP() << *reason;
  }

  void ExpectParity(const std::filesystem::path& folder, const std::filesystem::path& expected,
                    double plain_limit) {
    const Reference reference = ReadReference(expected, quantization());
    BackendOptions options = target().options;
    options.max_context = 512;
    options.max_sequences = 1;
    options.kv_cache_tokens = 1024;
    Engine engine = StartEngine(LoadModel(folder, reference.quantization).program, options);
    const Distance distance = Measure(Score(engine, reference.tokens), reference.logprobs);
    Report("prompt", distance);
    // On the CPU, quantized weights meet activations that are rounded to 8 bits.
    EXPECT_LE(distance.mean, quantization() == "none" ? plain_limit : 0.11);
  }
};

TEST_P(RealParity, WholeModel) {
  const auto folder = TestModelFolder();
  if (!folder) GTEST_SKIP() << "NIBBLE_TEST_MODEL is not set";
  ExpectParity(*folder, "tests/parity/expected/SmolLM2-135M-Instruct.json", 0.02);
}

TEST_P(RealParity, CutModel) {
  const auto folder = PathFromEnvironment("NIBBLE_TEST_CUT_MODEL");
  if (!folder) GTEST_SKIP() << "NIBBLE_TEST_CUT_MODEL is not set; `make_expected.py cut` makes one";
  // Three layers give wild logits: rounding to bf16 around each linear layer, and nothing else,
  // costs 0.025 in transformers itself.
  const double plain_limit = target().options.dtype == DType::kBF16 ? 0.05 : 0.02;
  ExpectParity(*folder, *folder / "expected.json", plain_limit);
}

INSTANTIATE_TEST_SUITE_P(, RealParity,
                         testing::Combine(testing::ValuesIn(AllTargets()),
                                          testing::Values("none", "int8", "int4")),
                         [](const auto& info) {
                           return std::get<0>(info.param).name + "_" + std::get<1>(info.param);
                         });

}  // namespace
}  // namespace nibble::parity
