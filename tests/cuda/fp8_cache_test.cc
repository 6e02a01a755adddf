// What the kernels write into an fp8 cache, and that attention reads back exactly that.
#include <algorithm>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/fp8.h"
#include "kernels/cuda/rows.h"
#include "tests/cuda/fp8_oracle.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/operands.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::cuda {
namespace {

// Every fp8 number, every tie and the floats beside it, and numbers too large or small, shuffled.
std::vector<float> AwkwardForFp8() {
  std::vector<float> sizes = {448, 449, 463.9, 464, 480, 1e5, 1e30, 1e-30};
  for (int bits = 0; bits < kLargestFp8Bits; ++bits) {
    const float tie = (Fp8ToFloat(bits) + Fp8ToFloat(bits + 1)) / 2;
    sizes.insert(sizes.end(),
                 {Fp8ToFloat(bits), std::nextafter(tie, 0.F), tie, std::nextafter(tie, INFINITY)});
  }
  std::vector<float> values;
  for (const int i : test::Random(1).Permutation(2 * sizes.size())) {
    values.push_back(i % 2 == 0 ? sizes[i / 2] : -sizes[i / 2]);
  }
  return values;
}

TEST(Fp8Test, RoundsToNearestEvenAndSaturates) {
  for (const float value : AwkwardForFp8())
    ASSERT_EQ(FloatToFp8(value), NearestFp8(value)) << value;
  EXPECT_EQ(Fp8ToFloat(FloatToFp8(-INFINITY)), -448);
  EXPECT_EQ(Fp8ToFloat(FloatToFp8(0.002)), 0x1p-9);
  EXPECT_TRUE(std::isnan(Fp8ToFloat(FloatToFp8(NAN))));
}

// Rows of equal sums, in which the query, key and value heads each hold all the awkward numbers.
// Nothing turns. Each row is a sequence of one token, but the last, which has no slot.
class Fp8Heads {
 public:
  Fp8Heads(DType type, int head_dim, int num_rows)
      : type_(type), rows_(num_rows), device_(type), values_(AwkwardForFp8()) {
    const int heads = (values_.size() - 1) / head_dim + 1;
    values_.resize(heads * head_dim, 1);
    for (int kind = 0; kind < 3; ++kind) sums_.insert(sums_.end(), values_.begin(), values_.end());
    // A row's token lies at a place of its own page that only a window of one token can single out.
    for (int row = 0; row < rows_; ++row) slots_.push_back(row * kPageSize + row * 13 % kPageSize);
    slots_.back() = -1;
    KvCache cache = {nullptr, heads, head_dim, true};
    cache.data = device_.Filled<uint8_t>(rows_ * cache.PageBytes(), 0xFF);
    out_ = {device_.Filled<uint16_t>(rows_ * values_.size(), 0xFF), heads, cache,
            device_.Copy(slots_), device_.Copy(std::vector(rows_ * head_dim / 2, float2{1, 0}))};
  }

  void WriteByLinear(const Queue& queue) {
    constexpr int kInputs = 128;
    const test::RandomWeights weights(sums_.size(), kInputs, {4, 128, true, DType::kBF16}, 1);
    Linear(queue, {.weights = device_.Pack(weights),
                   .in = device_.Lay(std::vector<float>(rows_ * kInputs), kInputs),
                   .num_rows = rows_,
                   .bias = device_.Copy(sums_),
                   .out = out_,
                   .workspace = device_.Workspace()});
  }

  // Gains of zero make the queries and keys zero.
  void WriteByHeadNorm(const Queue& queue) {
    std::vector<float> all_rows;
    for (int row = 0; row < rows_; ++row)
      all_rows.insert(all_rows.end(), sums_.begin(), sums_.end());
    const float* gain = device_.Filled<float>(out_.cache.head_dim);
    NormalizeHeads(queue, {device_.Copy(all_rows), rows_, gain, gain, 1, type_, out_});
  }

  void CheckCache(bool zero_keys) const {
    const KvCache& cache = out_.cache;
    const auto bytes = Download(static_cast<uint8_t*>(cache.data), rows_ * cache.PageBytes());
    EXPECT_EQ(bytes.size() - std::count(bytes.begin(), bytes.end(), 0xFF),
              (rows_ - 1) * 2 * values_.size());
    for (int i = 0; i < std::ssize(values_); ++i) {
      const float want = Fp8ToFloat(NearestFp8(values_[i]));
      for (int row = 0; row < rows_ - 1; ++row) {
        const auto held = [&](KvPart part) {
          return Fp8ToFloat(bytes[cache.Index(row, i / cache.head_dim, part,
                                              slots_[row] % kPageSize, i % cache.head_dim)]);
        };
        ASSERT_EQ(held(KvPart::kKeys), zero_keys ? 0 : want) << values_[i];
        ASSERT_EQ(held(KvPart::kValues), want) << values_[i];
      }
    }
  }

  // With one key to see, a query's output is that token's values.
  void CheckReadBack(const Queue& queue, bool decode) {
    std::vector<AttentionChunk> chunks;
    std::vector<int32_t> pages;
    for (int row = 0; row < rows_ - 1; ++row) {
      chunks.push_back({row, 1, slots_[row] % kPageSize + 1, row});
      pages.push_back(row);
    }
    const AttentionParams params = {
        .shape = {out_.num_heads, out_.num_heads, out_.cache.head_dim, 1, /*window=*/1, true},
        .dtype = type_,
        .fp8_cache = true,
        .queries = out_.queries,
        .cache = out_.cache.data,
        .page_tables = device_.Copy(pages),
        .output = device_.Poisoned(rows_, values_.size())};
    if (decode) {
      DecodeAttention(queue, params, device_.Copy(chunks), chunks.size(),
                      device_.Filled<char>(DecodeWorkspaceBytes(queue)));
    } else {
      const std::vector<PrefillTile> plan = PlanPrefill(params.shape, chunks);
      PrefillAttention(queue, params, device_.Copy(plan), plan.size());
    }
    const std::vector<float> got = device_.Read(params.output, chunks.size());
    for (size_t i = 0; i < got.size(); ++i) {
      ASSERT_EQ(got[i], Fp8ToFloat(NearestFp8(values_[i % values_.size()]))) << "decode " << decode;
    }
  }

 private:
  DType type_;
  int rows_;
  Operands device_;
  std::vector<float> values_;
  std::vector<float> sums_;
  std::vector<int32_t> slots_;
  AttentionInput out_;
};

class GpuFp8CacheTest : public GpuTest {
 protected:
  template <typename Visit>
  void ForEveryKernel(Visit visit) const {
    for (const Queue& queue : Queues()) {
      for (const DType type : {DType::kF16, DType::kBF16}) {
        for (const int head_dim : {64, 96, 128, 256}) {
          SCOPED_TRACE(testing::Message() << NameOf(queue.arch) << ", heads of " << head_dim);
          visit(queue, type, head_dim);
        }
      }
    }
  }
};

TEST_F(GpuFp8CacheTest, LinearLayersRoundAndSaturate) {
  ForEveryKernel([](const Queue& queue, DType type, int head_dim) {
    for (const int rows : {5, 70}) {
      Fp8Heads heads(type, head_dim, rows);
      heads.WriteByLinear(queue);
      heads.CheckCache(false);
    }
  });
}

TEST_F(GpuFp8CacheTest, HeadNormsRoundAndAttentionReadsEveryNumberExactly) {
  ForEveryKernel([](const Queue& queue, DType type, int head_dim) {
    Fp8Heads heads(type, head_dim, 6);
    heads.WriteByHeadNorm(queue);
    heads.CheckCache(true);
    for (const bool decode : {true, false}) heads.CheckReadBack(queue, decode);
  });
}

}  // namespace
}  // namespace nibble::cuda
