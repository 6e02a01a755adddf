#include "kernels/cuda/sampling.h"

#include <cfloat>
#include <cstring>
#include <stdexcept>

#include "tests/cuda/gpu_test.h"
#include "tests/cuda/sampling_case.h"
#include "tests/support/random.h"

namespace nibble::cuda {
namespace {

class GpuSamplingTest : public GpuTest {
 protected:
  // Samples each of `all_logits` with each of `options`, in one step.
  void CheckSampling(const std::vector<std::vector<float>>& all_logits,
                     const std::vector<SampleRow>& options,
                     const std::vector<LogitAdjustment>& adjustments = {}) {
    std::vector<SampleRow> rows;
    for (SampleRow row : options) {
      row.adjustments_end = adjustments.size();
      for (size_t i = 0; i < all_logits.size(); ++i) {
        rows.push_back(row);
        if (row.uniform == kAny) rows.back().uniform = random_.Uniform();
      }
    }
    SamplingCase data(all_logits, rows, adjustments);
    data.Enqueue(Queues()[0]);
    const std::vector<SampleResult> results = data.TakeResults();
    for (size_t row = 0; row < rows.size(); ++row) EXPECT_TRUE(data.Matches(results, row));
    for (const Queue& queue : Queues()) {
      data.Enqueue(queue);
      const std::vector<SampleResult> again = data.TakeResults();
      EXPECT_EQ(std::memcmp(again.data(), results.data(), rows.size() * sizeof(SampleResult)), 0)
          << NameOf(queue.arch) << " gives other bits on the same workspace";
    }
  }

  static std::vector<SampleRow> EveryKindOfRow() {
    return {
        {},
        {.num_top_logprobs = kMaxTopLogprobs},
        {.temperature = 1, .forced_token = 0, .num_top_logprobs = 1},
        {.temperature = 1, .uniform = kAny, .num_top_logprobs = 0},
        {.temperature = 0.7, .top_p = 0.9, .uniform = kAny},
        {.temperature = 1.5, .top_k = 40, .uniform = kAny, .num_top_logprobs = 3},
        {.temperature = 1, .min_p = 0.05, .uniform = kAny},
        {.temperature = 2, .min_p = 0.01, .top_p = 0.5, .top_k = 300, .uniform = kAny},
    };
  }

  static constexpr float kAny = -1;  // Stands for a random `uniform`.
  test::Random random_{1};
};

TEST_F(GpuSamplingTest, SizesAroundASlice) {
  for (const int size : {1, 2, 19, 4095, 4096, 4097, 20001}) {
    SCOPED_TRACE(size);
    CheckSampling({random_.Normals(size, 0.01), random_.Normals(size, 4)}, EveryKindOfRow());
  }
}

TEST_F(GpuSamplingTest, ARealVocabulary) {
  CheckSampling({random_.Normals(128256, 2)}, EveryKindOfRow());
}

TEST_F(GpuSamplingTest, Ties) {
  std::vector<float> steps = random_.Normals(9000);
  for (float& logit : steps) logit = std::round(logit);
  std::vector<float> zeros(9000, 0.F);
  zeros[0] = -0.F;
  CheckSampling({steps, zeros}, EveryKindOfRow());
}

TEST_F(GpuSamplingTest, ExtremeOptions) {
  const float almost_one = std::nextafter(1.F, 0.F);
  CheckSampling({random_.Normals(9000, 3), random_.Normals(9000, 1e30)},
                {{.temperature = 1e-42, .uniform = kAny},
                 {.temperature = FLT_MAX, .uniform = kAny},
                 {.temperature = FLT_MAX, .top_k = 1, .uniform = kAny},
                 {.temperature = 1, .top_k = 8999, .uniform = kAny},
                 {.temperature = 1, .top_k = 1 << 30, .uniform = kAny},
                 {.temperature = 1, .top_p = 1e-30, .uniform = kAny},
                 {.temperature = 1, .top_p = almost_one, .uniform = kAny},
                 {.temperature = 1, .min_p = 1, .uniform = kAny},
                 {.temperature = 1, .top_k = 5, .uniform = 0},
                 {.temperature = 1, .top_k = 5, .uniform = almost_one}});
}

TEST_F(GpuSamplingTest, AdjustmentsChangeTheChoiceButNotTheLogProbabilities) {
  const std::vector<float> logits = random_.Normals(9000, 3);
  std::vector<LogitAdjustment> adjustments;
  for (int token = 0; token < 9000; ++token) {
    if (logits[token] > 7) {
      adjustments.push_back({token, 1, -INFINITY});
    } else if (token % 5 == 0) {
      adjustments.push_back({token, 1.3, 3 * random_.Normal()});
    }
  }
  CheckSampling({logits}, EveryKindOfRow(), adjustments);
  CheckSampling({logits}, EveryKindOfRow(), {{8999, 1, FLT_MAX}, {4096, 1e-40, FLT_MAX}});
}

TEST_F(GpuSamplingTest, AMaskActsAsIfItsGapsWereForbidden) {
  for (const int size : {1, 33, 4097, 128256}) {
    const std::vector<float> logits = random_.Normals(size, 3);
    std::vector<SampleRow> rows;
    std::vector<uint32_t> masks;
    std::vector<std::vector<LogitAdjustment>> gaps;
    for (SampleRow row : EveryKindOfRow()) {
      for (const float share : {0.F, 0.001F, 0.6F}) {
        row.uniform = random_.Uniform();
        row.mask_begin = masks.size();
        rows.push_back(row);
        masks.resize(masks.size() + MaskWords(size), ~0U);
        gaps.emplace_back();
        for (int token = 0; token < size; ++token) {
          if (random_.Uniform() < share) continue;
          masks[row.mask_begin + token / 32] &= ~MaskBit(token);
          gaps.back().push_back({token, 1, -INFINITY});
        }
      }
    }
    SamplingCase data({logits}, rows, {}, masks);
    for (const Queue& queue : Queues()) {
      data.Enqueue(queue);
      const std::vector<SampleResult> results = data.TakeResults();
      for (size_t i = 0; i < rows.size(); ++i) {
        SampleRow forbidding = rows[i];
        forbidding.mask_begin = kNoMask;
        forbidding.adjustments_end = gaps[i].size();
        EXPECT_TRUE(test::IsAcceptableSample(results[i], logits, forbidding, gaps[i]))
            << "size " << size << ", row " << i;
      }
    }
  }
}

TEST_F(GpuSamplingTest, LogitsThatAreNotFiniteSpoilOnlyTheirOwnRow) {
  std::vector<std::vector<float>> logits(5, random_.Normals(9000));
  logits[0][8999] = -NAN;
  logits[1][17] = INFINITY;
  std::fill_n(logits[2].begin(), 9000, -INFINITY);
  std::fill_n(logits[3].begin(), 8990, -INFINITY);
  CheckSampling(logits, EveryKindOfRow());
  CheckSampling({{1, 2}}, EveryKindOfRow(), {{0, 1, -INFINITY}, {1, 1, -INFINITY}});
}

TEST(SampleWorkspaceTest, RefusesTooLargeAVocabulary) {
  EXPECT_GT(SampleWorkspaceBytes(1, kMaxVocabSize), 0U);
  EXPECT_THROW(SampleWorkspaceBytes(1, kMaxVocabSize + 1), std::invalid_argument);
}

}  // namespace
}  // namespace nibble::cuda
