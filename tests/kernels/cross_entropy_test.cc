#include "kernels/cpu/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "kernels/reference/cross_entropy.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

using CrossEntropyTest = KernelTest;
NIBBLE_KERNEL_SUITE(CrossEntropyTest);

TEST_P(CrossEntropyTest, MatchesTheOracleInPlace) {
  constexpr int kRows = 4;
  for (const int vocab : {1, 2, 15, 17, 2047, 2048, 2049, 9001}) {
    const size_t stride = vocab + 3;
    std::vector<float> logits = random_.Normals(kRows * stride, 6);
    const std::vector<float> incoming = random_.Normals(logits.size(), 0.01F);
    const int32_t labels[kRows] = {0, vocab - 1, kIgnoredLabel, vocab / 2};
    logits[2 * stride] = NAN;
    logits[3 * stride] = -INFINITY;
    logits[3 * stride + labels[3]] = 30;
    std::vector<float> got = logits;
    std::vector<float> losses(kRows, NAN);
    std::vector<int32_t> correct(kRows, -1);
    const bool has_incoming = vocab % 2 == 1;
    cpu::CrossEntropy(context_, {kRows, vocab, stride, got.data(), labels, 0.5F,
                                 has_incoming ? incoming.data() : nullptr, got.data(),
                                 losses.data(), correct.data()});
    for (int row = 0; row < kRows; ++row) {
      const auto part = [&](const std::vector<float>& all, size_t begin, size_t count) {
        return std::span(all).subspan(row * stride + begin, count);
      };
      const reference::RowLoss want = reference::CrossEntropy(
          part(logits, 0, vocab), labels[row], 0.5F, part(incoming, 0, has_incoming ? vocab : 0));
      EXPECT_TRUE(AllClose(part(got, 0, vocab), want.gradients, 2e-6)) << vocab;
      EXPECT_TRUE(SameBits(part(got, vocab, 3), part(logits, vocab, 3))) << vocab;
      EXPECT_NEAR(losses[row], want.loss, 1e-5) << vocab;
      EXPECT_EQ(correct[row], want.correct) << vocab;
    }
  }
}

TEST_P(CrossEntropyTest, GivesTheLossAlone) {
  const std::vector<float> logits = random_.Normals(5000, 3);
  const int32_t label = 4321;
  float loss = NAN;
  cpu::CrossEntropy(context_, {.num_rows = 1,
                               .vocab_size = 5000,
                               .logits = logits.data(),
                               .labels = &label,
                               .losses = &loss});
  EXPECT_NEAR(loss, reference::CrossEntropy(logits, label, 1).loss, 1e-5);
}

TEST_P(CrossEntropyTest, ALogitThatDivergedShows) {
  for (const float logit : {NAN, INFINITY}) {
    std::vector<float> row = random_.Normals(40);
    row[17] = logit;
    const int32_t label = 3;
    float loss = 0;
    cpu::CrossEntropy(context_, {1, 40, 40, row.data(), &label, 1, nullptr, row.data(), &loss});
    EXPECT_TRUE(std::isnan(loss));
    EXPECT_TRUE(std::all_of(row.begin(), row.end(), [](float x) { return std::isnan(x); }));
  }
}

}  // namespace
}  // namespace nibble::test
