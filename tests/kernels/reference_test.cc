// The oracles against recorded GPU kernels, and against cases worked out on paper.
#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "kernels/reference/attention.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/sampling.h"
#include "tests/kernels/golden.h"
#include "tests/support/compare.h"

namespace nibble::test {
namespace {

using Floats = std::vector<float>;

// Part `index` of `count` equal parts.
std::span<const float> Part(const Floats& whole, size_t index, size_t count) {
  return std::span(whole).subspan(index * whole.size() / count, whole.size() / count);
}

// That kernel's tensors are [batch][head][token][dim], and its causal mask starts at key 0.
TEST(AttentionOracle, ReproducesTheTrainingKernel) {
  for (const GoldenCase& golden : GoldenCases("attention_f32", "fwd")) {
    const AttentionShape shape = {1,
                                  1,
                                  golden.Int("dim"),
                                  static_cast<float>(golden.arguments.at("scale")),
                                  0,
                                  golden.Int("causal") != 0};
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
