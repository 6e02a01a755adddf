// The oracles against recorded GPU kernels, and against cases worked out on paper.
#include <gmock/gmock.h>

#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "kernels/reference/attention.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/sampling.h"
#include "tests/kernels/golden.h"
#include "tests/kernels/golden_training.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::test {
namespace {

using Floats = std::vector<float>;

// Part `index` of `count` equal parts.
std::span<const float> Part(const Floats& whole, size_t index, size_t count) {
  return std::span(whole).subspan(index * whole.size() / count, whole.size() / count);
}

AttentionShape OneHeadOf(const GoldenCase& golden) {
  const auto scale = static_cast<float>(golden.arguments.at("scale"));
  return {1, 1, golden.Int("dim"), scale, 0, golden.Int("causal") != 0};
}

// That kernel's tensors are [batch][head][token][dim], and its causal mask starts at key 0.
TEST(AttentionOracle, ReproducesTheTrainingKernel) {
  for (const GoldenCase& golden : GoldenCases("attention_f32", "fwd")) {
    const AttentionShape shape = OneHeadOf(golden);
    const Floats q = golden.Floats("q");
    const Floats k = golden.Floats("k");
    const Floats v = golden.Floats("v");
    const Floats out = golden.Floats("out");
    const int heads = golden.Int("batch") * golden.Int("heads");
    const size_t seen = golden.Int(shape.causal ? "queries" : "keys") * shape.head_dim;
    for (int i = 0; i < heads; ++i) {
      const Floats got = reference::Attention(
          shape, Part(q, i, heads), Part(k, i, heads).first(seen), Part(v, i, heads).first(seen));
      EXPECT_TRUE(AllClose(got, Part(out, i, heads), 1e-5)) << golden.name;
    }
  }
}

TEST(AttentionOracle, ReproducesTheTrainingKernelsBackwardPass) {
  const std::vector<GoldenCase> cases = TrainingGoldenCases("attention_f32", "bwd");
  if (cases.empty()) GTEST_SKIP() << kNoTrainingGolden;
  for (const GoldenCase& golden : cases) {
    const AttentionShape shape = OneHeadOf(golden);
    const int heads = golden.Int("batch") * golden.Int("heads");
    const size_t seen = golden.Int(shape.causal ? "queries" : "keys") * shape.head_dim;
    for (int i = 0; i < heads; ++i) {
      const auto head = [&](const char* tensor, size_t count = std::dynamic_extent) {
        const Floats whole = golden.Floats(tensor);
        const std::span<const float> part = Part(whole, i, heads).subspan(0, count);
        return Floats(part.begin(), part.end());
      };
      const reference::AttentionGradients got = reference::AttentionBackward(
          shape, head("q"), head("k", seen), head("v", seen), head("grad_out"));
      EXPECT_TRUE(AllClose(got.queries, head("grad_q"), 1e-5)) << golden.name;
      EXPECT_TRUE(AllClose(got.keys, head("grad_k", seen), 1e-5)) << golden.name;
      EXPECT_TRUE(AllClose(got.values, head("grad_v", seen), 1e-5)) << golden.name;
    }
  }
}

// No recording has a window or grouped queries.
TEST(AttentionOracle, GradientsAreTheSlopesOfTheForwardPass) {
  constexpr float kNudge = 0x1p-7F;
  for (const bool causal : {true, false}) {
    const AttentionShape shape = {4, 2, 3, 0.6F, 3, causal};
    Random random(3);
    Floats inputs[] = {random.Normals(72), random.Normals(36), random.Normals(36)};
    const Floats of_out = random.Normals(72);
    const auto objective = [&](float& input, float nudge) {
      const float original = std::exchange(input, input + nudge);
      const Floats out = reference::Attention(shape, inputs[0], inputs[1], inputs[2]);
      input = original;
      return std::inner_product(out.begin(), out.end(), of_out.begin(), 0.0);
    };
    const auto slopes = [&](Floats& tensor) {
      Floats result;
      result.reserve(tensor.size());
      for (float& x : tensor) {
        result.push_back((objective(x, kNudge) - objective(x, -kNudge)) / (2 * kNudge));
      }
      return result;
    };
    const reference::AttentionGradients got =
        reference::AttentionBackward(shape, inputs[0], inputs[1], inputs[2], of_out);
    EXPECT_TRUE(AllClose(got.queries, slopes(inputs[0]), 2e-4));
    EXPECT_TRUE(AllClose(got.keys, slopes(inputs[1]), 2e-4));
    EXPECT_TRUE(AllClose(got.values, slopes(inputs[2]), 2e-4));
  }
}

AttentionShape ShapeOf(const GoldenCase& golden, const std::string& dim) {
  return {golden.Int("heads"), golden.Int("kv_heads"), golden.Int(dim),
          static_cast<float>(golden.arguments.at("scale")), golden.Int("window")};
}

// There, a query beyond the cache sees what the last key's own query would.
TEST(AttentionOracle, ReproducesTheServingKernels) {
  for (const char* kind : {"decode", "prefill"}) {
    for (const GoldenCase& golden : GoldenCases("attention_f32", kind)) {
      const AttentionShape shape = ShapeOf(golden, "dim");
      const Floats q = golden.Floats("q");
      const Floats k = golden.Floats("k");
      const Floats v = golden.Floats("v");
      const Floats out = golden.Floats("out");
      const int rows = golden.Int("queries");
      if (golden.Int("position") + rows == golden.Int("keys")) {
        EXPECT_TRUE(AllClose(reference::Attention(shape, q, k, v), out, 1e-5)) << golden.name;
      }
      for (int i = 0; i < rows; ++i) {
        const size_t seen = std::min(golden.Int("position") + i + 1, golden.Int("keys")) *
                            shape.num_kv_heads * shape.head_dim;
        const Floats got =
            reference::Attention(shape, Part(q, i, rows), {k.data(), seen}, {v.data(), seen});
        EXPECT_TRUE(AllClose(got, Part(out, i, rows), 1e-5)) << golden.name << " row " << i;
      }
    }
  }
}

// That kernel's window leaves out the token itself, so it is one less than ours.
TEST(AttentionOracle, ReproducesTheFlashKernelOnlyWithItsWindowPlusOne) {
  for (const GoldenCase& golden : GoldenCases("flash_sliding_window")) {
    const Floats q = golden.Floats("q");
    const Floats k = golden.Floats("k");
    const Floats v = golden.Floats("v");
    const Floats out = golden.Floats("out");
    const int batch = golden.Int("batch");
    for (const int extra : {0, 1, 2}) {
      AttentionShape shape = ShapeOf(golden, "out_dim");
      shape.window += extra;
      const Floats slopes =
          golden.Int("alibi_heads") > 0 ? reference::AlibiSlopes(shape.num_heads) : Floats();
      for (int i = 0; i < batch; ++i) {
        const Floats got = reference::Attention(shape, Part(q, i, batch), Part(k, i, batch),
                                                Part(v, i, batch), slopes);
        const testing::AssertionResult same = AllClose(got, Part(out, i, batch), 1e-3);
        EXPECT_EQ(static_cast<bool>(same), extra == 1) << golden.name << ' ' << same.message();
      }
    }
  }
}

TEST(ElementwiseOracles, GiveKnownValues) {
  EXPECT_TRUE(AllClose(reference::RmsNorm(Floats{1, 7, 0, 0}, Floats{10, -5}, 75),
                       Floats{1, -3.5, 0, 0}, 1e-6));
  EXPECT_TRUE(
      AllClose(reference::Rotary(Floats{1, 2, 3, 4}, 2, Floats{std::numbers::pi_v<float> / 4, 0}),
               Floats{-3, 2, 1, 4}, 1e-6));
  EXPECT_TRUE(AllClose(reference::GatedActivation(Activation::kSilu, Floats{1}, Floats{2}),
                       Floats{2 * 0.7310586F}, 1e-6));
  EXPECT_TRUE(AllClose(reference::GatedActivation(Activation::kGeluTanh, Floats{1}, Floats{2}),
                       Floats{2 * 0.8411920F}, 1e-6));
}

TEST(SamplingOracle, AppliesTheFiltersInTurnAndKeepsTies) {
  const Floats logits = {std::log(1.F), std::log(4.F), std::log(2.F), std::log(2.F), std::log(7.F)};
  const auto expect = [&](const SampleRow& row, const Floats& want, float total) {
    Floats got;
    for (const double chance : reference::TokenChances(logits, row, {})) {
      got.push_back(chance * total);
    }
    EXPECT_TRUE(AllClose(got, want, 1e-6));
  };
  expect({}, {0, 0, 0, 0, 1}, 1);
  expect({.temperature = 0.5F}, {1, 16, 4, 4, 49}, 74);
  expect({.temperature = 1, .min_p = 0.5F}, {0, 4, 0, 0, 7}, 11);
  expect({.temperature = 1, .top_k = 3}, {0, 4, 2, 2, 7}, 15);
  expect({.temperature = 1, .top_p = 0.7F}, {0, 4, 2, 2, 7}, 15);
  expect({.temperature = 1, .top_p = 0.7F, .top_k = 3}, {0, 4, 0, 0, 7}, 11);
  EXPECT_EQ(reference::Sample(logits, {.temperature = 1, .uniform = 0.4F}, {}).chosen.token, 2);
}

TEST(CrossEntropyOracle, GivesKnownValues) {
  const Floats logits = {std::log(1.F), std::log(5.F), -INFINITY, std::log(2.F)};
  const reference::RowLoss row = reference::CrossEntropy(logits, 3, 8, Floats{1, 1, 1, 1});
  EXPECT_FLOAT_EQ(row.loss, std::log(4.F));
  EXPECT_FALSE(row.correct);
  EXPECT_TRUE(AllClose(row.gradients, Floats{2, 6, 1, -5}, 1e-6));
  EXPECT_TRUE(reference::CrossEntropy(logits, 1, 8).correct);
}

TEST(CrossEntropyOracle, ReproducesTheRecordedKernel) {
  ExpectGoldenCrossEntropy([](const Floats& logits, int label, float scale, const Floats& in) {
    return reference::CrossEntropy(logits, label, scale, in).gradients;
  });
}

TEST(QpolaOracle, ReproducesTheRecordedKernels) {
  ExpectGoldenQpola(
      [](const QpolaCase& data) { return reference::EncodeParameters(data.type, data.Solve()); });
}

// Three steps of torch.optim.AdamW, in double.
TEST(AdamWOracle, GivesWhatPyTorchDoes) {
  OptimizerStep step = {.learning_rate = 0.1F, .epsilon = 1e-3F, .weight_decay = 0.2F};
  reference::AdamWState state = {{1, -2, 0.5}, Floats(3), Floats(3)};
  for (const Floats& gradients : {Floats{0.5, 0, -3}, Floats{-1, 0.002, -2}, Floats{4, 0, 1}}) {
    state = reference::AdamW(step, gradients, state);
    ++step.number;
  }
  EXPECT_TRUE(AllClose(state.values, Floats{0.82728686F, -1.95593308F, 0.71682486F}, 1e-6));
}

TEST(Comparers, RejectWhatIsWrong) {
  EXPECT_FALSE(AllClose(Floats{NAN, 1}, Floats{0, 1}, 1e9));
  EXPECT_FALSE(AllClose(Floats{INFINITY}, Floats{0}, 1e9));
  EXPECT_FALSE(AllClose(Floats{0}, Floats{0, 0}, 1));
  EXPECT_THAT(AllClose(Floats{1, 5, 2}, Floats{0, 0, 0}, 0.1).message(),
              testing::HasSubstr("element 1 "));
  EXPECT_FALSE(SameBits(Floats{0.F}, Floats{-0.F}));
  const SampleRow row = {.temperature = 1, .uniform = 0.499F};
  EXPECT_TRUE(IsAcceptableSample({.chosen = {0}}, Floats{3, 3}, row));
  EXPECT_FALSE(IsAcceptableSample({.chosen = {1}}, Floats{3, 3}, row));
}

}  // namespace
}  // namespace nibble::test
