#include "kernels/cpu/attention.h"

#include <cmath>

#include "kernels/reference/attention.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

struct Sequence {
  std::vector<float> queries;  // For every position.
  std::vector<float> keys;
  std::vector<float> values;
};

// The rows [begin, end) of a sequence, whose keys end where the rows do.
struct Piece {
  const Sequence* sequence;
  int begin;
  int end;
};

class AttentionTest : public KernelTest {
 protected:
  size_t QueryWidth() const { return static_cast<size_t>(shape_.num_heads) * shape_.head_dim; }
  size_t KeyWidth() const { return static_cast<size_t>(shape_.num_kv_heads) * shape_.head_dim; }

  Sequence MakeSequence(int length) {
    return {random_.Normals(length * QueryWidth(), 2),
            random_.Normals(length * KeyWidth(), 1, DType::kF16),
            random_.Normals(length * KeyWidth(), 1, DType::kF16)};
  }

  std::span<const float> QueriesOf(const Piece& piece) const {
    return std::span(piece.sequence->queries)
        .subspan(piece.begin * QueryWidth(), (piece.end - piece.begin) * QueryWidth());
  }

  // Pages are shuffled. What no query of a piece sees is NaN, or has no page.
  std::vector<float> Attend(const cpu::Context& context, const std::vector<Piece>& pieces) {
    int num_pages = 0;
    for (const Piece& piece : pieces) num_pages += cpu::DivideUp(piece.end, cpu::kPageSize);
    std::vector<int32_t> tables = random_.Permutation(num_pages);
    std::vector<uint16_t> pages(num_pages * cpu::PageElements(shape_), FloatToF16(NAN));
    const cpu::LayerCache cache = {pages.data(), cpu::PageElements(shape_)};

    std::vector<AttentionChunk> chunks;
    std::vector<float> queries;
    int row = 0;
    int entry = 0;
    for (const Piece& piece : pieces) {
      const int first_seen = shape_.window > 0 ? std::max(piece.begin - shape_.window + 1, 0) : 0;
      std::fill_n(&tables[entry], first_seen / cpu::kPageSize, kNoPage);
      for (int i = first_seen; i < piece.end; ++i) {
        cpu::AppendToCache(kernels_, shape_, cache, &tables[entry], i,
                           &piece.sequence->keys[i * KeyWidth()],
                           &piece.sequence->values[i * KeyWidth()]);
      }
      queries.insert(queries.end(), QueriesOf(piece).begin(), QueriesOf(piece).end());
      chunks.push_back({row, piece.end - piece.begin, piece.end, entry});
      row += piece.end - piece.begin;
      entry += cpu::DivideUp(piece.end, cpu::kPageSize);
    }
    std::vector<float> out(queries.size(), NAN);
    cpu::PagedAttention(context, row * shape_.num_heads)
        .Run({shape_, cache, chunks, tables.data(), slopes_.empty() ? nullptr : slopes_.data(),
              queries.data(), out.data()});
    return out;
  }

  testing::AssertionResult MatchesOracle(const std::vector<Piece>& pieces) {
    std::vector<float> want;
    for (const Piece& piece : pieces) {
      const size_t size = piece.end * KeyWidth();
      const std::vector<float> rows =
          reference::Attention(shape_, QueriesOf(piece), {piece.sequence->keys.data(), size},
                               {piece.sequence->values.data(), size}, slopes_);
      want.insert(want.end(), rows.begin(), rows.end());
    }
    return AllClose(Attend(context_, pieces), want, 1e-5);
  }

  AttentionShape shape_ = {3, 1, 64, 0.125F};
  std::vector<float> slopes_;
};
NIBBLE_KERNEL_SUITE(AttentionTest);

TEST_P(AttentionTest, DecodesAroundEveryPageAndSegment) {
  const Sequence sequence = MakeSequence(513);
  for (const int length : {1, 2, 15, 16, 17, 31, 32, 33, 255, 256, 257, 512, 513}) {
    EXPECT_TRUE(MatchesOracle({{&sequence, length - 1, length}})) << length << " keys";
  }
}

TEST_P(AttentionTest, ServesRaggedBatchesOfEveryHeadSizeAndGroup) {
  for (const AttentionShape& shape :
       {AttentionShape{2, 2, 64}, {4, 2, 96}, {4, 1, 128}, {5, 1, 256}, {14, 2, 32}, {50, 1, 32}}) {
    shape_ = shape;
    shape_.scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
    const Sequence a = MakeSequence(260);
    const Sequence b = MakeSequence(20);
    EXPECT_TRUE(MatchesOracle({{&b, 19, 20}, {&a, 254, 259}, {&b, 0, 17}}))
        << shape.num_heads << " heads of " << shape.head_dim;
  }
}

TEST_P(AttentionTest, HonoursWindowsAlibiAndCausality) {
  const Sequence sequence = MakeSequence(530);
  for (const bool causal : {true, false}) {
    for (const int window : {0, 1, 2, 16, 17, 256, 300}) {
      shape_.causal = causal;
      shape_.window = window;
      slopes_ = window % 2 == 0 ? reference::AlibiSlopes(shape_.num_heads) : std::vector<float>();
      EXPECT_TRUE(MatchesOracle({{&sequence, 529, 530}, {&sequence, 0, 20}, {&sequence, 503, 520}}))
          << "window " << window << (causal ? ", causal" : "");
    }
  }
}

TEST_P(AttentionTest, SurvivesScoresFarApart) {
  shape_.scale = 30;
  const Sequence sequence = MakeSequence(600);
  EXPECT_TRUE(MatchesOracle({{&sequence, 599, 600}}));
}

TEST_P(AttentionTest, ARowGetsTheSameBitsInAnyChunkOnAnyThreads) {
  const Sequence sequence = MakeSequence(540);
  for (const int window : {0, 5, 270}) {
    shape_.window = window;
    const std::vector<float> whole = Attend(lone_context_, {{&sequence, 0, 540}});
    for (const auto& [begin, end] : {std::pair{0, 1},
                                     {17, 18},
                                     {256, 257},
                                     {539, 540},
                                     {515, 516},
                                     {1, 30},
                                     {251, 335},
                                     {505, 540}}) {
      const std::span<const float> want(&whole[begin * QueryWidth()], (end - begin) * QueryWidth());
      EXPECT_TRUE(SameBits(Attend(context_, {{&sequence, begin, end}}), want))
          << "window " << window << ", rows from " << begin;
    }
  }
}

// One thread takes all the KV heads of a few rows together, and three threads some of them.
TEST_P(AttentionTest, JoiningHeadsChangesNoBit) {
  for (const AttentionShape& shape : {AttentionShape{15, 5, 32, 0.2F},
                                      {26, 26, 32, 0.2F, 270},
                                      {14, 2, 96, 0.1F, 20},
                                      {200, 25, 32, 0.2F}}) {
    shape_ = shape;
    slopes_ = reference::AlibiSlopes(shape.num_heads);
    const Sequence sequence = MakeSequence(290);
    const std::vector<float> prompt = Attend(context_, {{&sequence, 250, 290}});
    for (const auto& [begin, end] : {std::pair{289, 290}, {255, 257}, {251, 259}}) {
      const std::span<const float> want(&prompt[(begin - 250) * QueryWidth()],
                                        (end - begin) * QueryWidth());
      for (const cpu::Context& context : {context_, lone_context_}) {
        EXPECT_TRUE(SameBits(Attend(context, {{&sequence, begin, end}}), want))
            << shape.num_heads << " heads, rows from " << begin;
      }
    }
    EXPECT_TRUE(MatchesOracle({{&sequence, 289, 290}, {&sequence, 0, 1}, {&sequence, 255, 257}}));
  }
}

TEST_P(AttentionTest, TheCacheSaturatesButKeepsNan) {
  Sequence sequence = MakeSequence(1);
  sequence.keys[0] = 1e9F;
  sequence.values[0] = 1e9F;
  sequence.values[1] = -INFINITY;
  sequence.values[2] = NAN;
  const std::vector<float> out = Attend(context_, {{&sequence, 0, 1}});
  EXPECT_EQ(out[0], 65504);
  EXPECT_EQ(out[1], -65504);
  EXPECT_TRUE(std::isnan(out[2]));
}

}  // namespace
}  // namespace nibble::test
