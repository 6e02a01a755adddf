// Whole models in the layouts that move weights about, against transformers holding those weights.
#include "tests/parity/expanded_weights.h"
#include "tests/parity/seeded_model.h"

namespace nibble::parity {
namespace {

class LayoutParity : public testing::TestWithParam<std::tuple<Target, std::string>> {};

// Rounding alone moves single tokens of these models far: by 0.5 with int8 or bf16 activations, and
// by 0.1 with fp16. So only the mean is held for the packed weights. A few misplaced weights could
// hide in it, and the expanded weights on the CPU would show them.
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
  EXPECT_LE(measure(model.program).mean, model.limit.mean);
  if (target.is_cpu()) {
    EXPECT_TRUE(IsWithin(measure(Expanded(model.program)), kFineLimit));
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
