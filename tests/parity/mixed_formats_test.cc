// Layers that a back end would fuse may differ in format and in the order of their inputs.
#include <cmath>

#include "engine/served_adapter.h"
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

  static std::vector<float> ScoreOn(const Program& program, BackendOptions options, int length,
                                    const std::shared_ptr<const ServedAdapter>& adapter) {
    options.max_context = 256;
    options.max_adapters = adapter ? 1 : 0;
    options.max_adapter_rank = 256;
    Engine engine = StartEngine(program, options);
    std::vector<int32_t> text = test::Random(3).Permutation(program.vocab_size);
    text.resize(length);
    const Request request = {
        .prompt = text, .max_tokens = 0, .num_prompt_top_logprobs = 0, .adapter = adapter};
    return RunAll(engine, {request})[0].prompt_logprobs;
  }

  static std::shared_ptr<const ServedAdapter> SeededAdapter(const Program& program) {
    constexpr int kRanks[] = {256, 3, 16, 0, 40};
    const std::vector<LoraSite> sites = LoraSites(program);
    std::vector<LoraPair> pairs(sites.size());
    for (size_t i = 0; i < pairs.size(); ++i) {
      const int rank = kRanks[i % std::size(kRanks)];
      // Whatever the rank, about a fifth of the layer's own output.
      pairs[i] = {.rank = rank, .scale = 5 / std::sqrt(rank + 1.0F)};
    }
    Adapter adapter = LayOutAdapter(sites, pairs);
    adapter.values = test::Random(4).Normals(adapter.values.size(), 0.05F);
    return std::make_shared<ServedAdapter>("", std::move(adapter));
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
    const auto seeded = SeededAdapter(packed);
    const Distance effect = Measure(ScoreOn(packed, GetParam().options, 70, seeded),
                                    ScoreOn(packed, GetParam().options, 70, nullptr));
    EXPECT_GT(effect.mean, 0.2);
    for (const auto& [length, adapted] :
         {std::pair{7, false}, {15, false}, {70, false}, {7, true}, {70, true}}) {
      const auto adapter = adapted ? seeded : nullptr;
      const Distance distance =
          Measure(ScoreOn(packed, GetParam().options, length, adapter),
                  ScoreOn(Expanded(packed), {.device = Device::kCpu}, length, adapter));
      Report(std::to_string(length) + (adapted ? " tokens with an adapter" : " tokens"), distance);
      // On the CPU, with 8-bit activations, one token of the adapted model is off by 0.14.
      const double largest = adapted && GetParam().is_cpu() ? 0.2 : 0.1;
      EXPECT_TRUE(IsWithin(distance, {.mean = 0.03, .largest = largest}));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, MixedFormats, testing::ValuesIn(AllTargets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace nibble::parity
