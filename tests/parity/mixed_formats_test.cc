// Layers that a back end would fuse may differ in format and in the order of their inputs.
#include "tests/parity/expanded_weights.h"
#include "tests/parity/harness.h"
#include "tests/support/decoder.h"
#include "tests/support/weights.h"

namespace nibble::parity {
namespace {

class MixedFormats : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (const auto reason = GetParam().WhyNot()) GTEST_SKIP() << *reason;
  }

  static std::vector<float> ScoreOn(const Program& program, BackendOptions options, int length) {
    options.max_context = 256;
    Engine engine = StartEngine(program, options);
    std::vector<int32_t> text = test::Random(3).Permutation(program.vocab_size);
    text.resize(length);
    return Score(engine, text);
  }
};

TEST_P(MixedFormats, MatchTheirExpandedWeights) {
  for (const bool norms_heads : {false, true}) {
    Program packed = test::RandomDecoder(
        {.layers = 2,
         .hidden = 256,
         .mlp = 256,
         .vocab = 200,
         .attention = {.num_heads = 4, .num_kv_heads = 2, .head_dim = 64, .scale = 0.125F},
         .head_format = {.type = DType::kF16},
         .has_biases = true,
         .norms_heads = norms_heads});
    int count = 0;
    for (size_t i = 0; i < packed.ops.size(); ++i) {
      auto* linear = std::get_if<LinearOp>(&packed.ops[i]);
      if (linear == nullptr) continue;
      // Neighbours share a format in pairs, so that some can be joined and some cannot.
      const WeightFormat& format = test::kGgufFormats[count / 2 % std::size(test::kGgufFormats)];
      auto weights = std::make_shared<test::RandomWeights>(linear->weights->rows(),
                                                           linear->weights->cols(), format, i);
      if (++count % 3 == 0) weights->ShuffleInputs(i);
      linear->weights = weights;
    }
    for (const int length : {7, 15, 70}) {
      const Distance distance =
          Measure(ScoreOn(packed, GetParam().options, length),
                  ScoreOn(Expanded(packed), {.device = Device::kCpu}, length));
      Report(std::to_string(length) + " tokens", distance);
      EXPECT_TRUE(IsWithin(distance, {.mean = 0.03, .largest = 0.1}));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, MixedFormats, testing::ValuesIn(AllTargets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace nibble::parity
