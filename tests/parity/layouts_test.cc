// Whole models in the layouts that move weights about, against transformers holding those weights.
#include "tests/parity/expanded_weights.h"
#include "tests/parity/seeded_model.h"

namespace nibble::parity {
namespace {

class LayoutParity : public testing::TestWithParam<std::tuple<Target, std::string>> {};

// A few misplaced weights could hide behind the CPU's 8-bit activations, which alone move single
// tokens of these models by 0.5. So there the largest error is taken from the expanded weights.
TEST_P(LayoutParity, MatchesTransformers) {
  const auto& [target, name] = GetParam();
  if (const auto reason = target.WhyNot()) GTEST_SKIP() << *reason;
  const SeededModel model(target, {name, "none"});
  const auto measure = [&](const Program& program) {
    Engine engine = StartEngine(program, model.options);
    const Distance distance =
        Measure(Score(engine, model.reference.tokens), model.reference.logprobs);
    Report("prompt", distance);
    return distance;
  };
  if (target.is_cpu()) {
    EXPECT_LE(measure(model.program).mean, kCoarseLimit.mean);
    EXPECT_TRUE(IsWithin(measure(Expanded(model.program)), kFineLimit));
  } else {
    EXPECT_TRUE(IsWithin(measure(model.program), model.limit));
  }
}

INSTANTIATE_TEST_SUITE_P(
    , LayoutParity,
    testing::Combine(testing::ValuesIn(AllTargets()),
                     testing::Values("mistral_packed_act_order", "llama_packed_gguf_k",
                                     "gemma3_packed_gguf")),
    [](const auto& info) { return std::get<0>(info.param).name + "_" + std::get<1>(info.param); });

}  // namespace
}  // namespace nibble::parity
