// GGUF files against transformers reading the same file: see tests/checkpoint/make_every_type.py.
#include <gtest/gtest.h>

#include "tests/parity/harness.h"
#include "tests/support/paths.h"

namespace nibble::parity {
namespace {

class GgufParity : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (const auto reason = GetParam().WhyNot()) GTEST_SKIP() << *reason;
  }

  // The expected values are beside the file, under its name.
  static void ExpectParity(std::filesystem::path file) {
    BackendOptions options = GetParam().options;
    options.max_context = 256;
    options.max_sequences = 1;
    options.kv_cache_tokens = 512;
    Engine engine = StartEngine(LoadModel(file, Quantization::kNone).program, options);
    const Reference reference = ReadReference(file.replace_extension(".json"), "none");
    const Distance distance = Measure(Score(engine, reference.tokens), reference.logprobs);
    Report("prompt", distance);
    // As for other trained, quantized weights: the CPU rounds their inputs to 8 bits.
    EXPECT_LE(distance.mean, 0.11);
  }
};

TEST_P(GgufParity, EveryType) { ExpectParity("tests/checkpoint/gguf/every_type.gguf"); }

TEST_P(GgufParity, WholeModel) {
  const auto file = PathFromEnvironment("NIBBLE_TEST_GGUF");
  if (!file) GTEST_SKIP() << "NIBBLE_TEST_GGUF is not set";
  ExpectParity(*file);
}

INSTANTIATE_TEST_SUITE_P(, GgufParity, testing::ValuesIn(AllTargets()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace nibble::parity
