#include "kernels/cpu/attention_plan.h"

#include <gtest/gtest.h>

#include "tests/support/random.h"

namespace nibble::test {
namespace {

std::vector<AttentionChunk> DecodingRows(const std::vector<int>& contexts) {
  std::vector<AttentionChunk> chunks(contexts.size());
  for (int row = 0; row < std::ssize(chunks); ++row) chunks[row] = {row, 1, contexts[row]};
  return chunks;
}

TEST(AttentionPlan, CoversEveryQueryOnceWithinItsLimits) {
  Random random(1);
  cpu::AttentionPlan plan;
  for (int trial = 0; trial < 500; ++trial) {
    const int group = random.Int(1, 10);
    const int num_kv_heads = random.Int(1, 70);
    const AttentionShape shape = {group * num_kv_heads, num_kv_heads, 64, 1, trial % 3 * 200};
    std::vector<AttentionChunk> chunks(random.Int(0, 5));
    int num_rows = 0;
    for (AttentionChunk& chunk : chunks) {
      const int rows = random.Int(0, 2 << random.Int(0, 7));
      chunk = {num_rows, rows, rows + random.Int(0, 1 << random.Int(0, 18))};
      num_rows += rows;
    }
    plan.Make(shape, chunks, random.Int(1, 64));

    std::vector<int> visits(static_cast<size_t>(num_rows) * shape.num_heads);
    for (const cpu::QueryBatch& batch : plan.batches) {
      ASSERT_GT(batch.size(), 0);
      ASSERT_LE(batch.size(), plan.max_size);
      ASSERT_LE(batch.num_kv_heads, plan.max_heads);
      for (int i = 0; i < batch.size(); ++i) {
        const int query = batch.first_query + i % batch.num_queries;
        const int head = (batch.first_kv_head + i / batch.num_queries) * group + query % group;
        ++visits.at((batch.chunk->first_row + query / group) * shape.num_heads + head);
      }
    }
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1)) << "trial " << trial;
    ASSERT_LE(plan.max_size, cpu::kQueriesPerBatch);
    if (plan.is_split) {
      ASSERT_LE(std::ssize(plan.batches) * plan.max_segments * plan.max_size, cpu::kMaxPartials);
    }
  }
}

TEST(AttentionPlan, JoinsHeadsOnlyWhileThereAreTasksForEveryThread) {
  const AttentionShape shape = {15, 5, 64};
  cpu::AttentionPlan plan;
  const std::vector<AttentionChunk> many = DecodingRows(std::vector<int>(16, 300));
  plan.Make(shape, many, 2);
  EXPECT_EQ(plan.batches.size(), 16U);
  plan.Make(shape, many, 16);
  EXPECT_TRUE(plan.is_split);
  EXPECT_EQ(plan.batches.size(), 80U);

  const std::vector<AttentionChunk> one_long = DecodingRows({4000});
  plan.Make(shape, one_long, 2);
  EXPECT_TRUE(plan.is_split);
  EXPECT_EQ(plan.batches.size(), 1U);

  // Joined, the first would keep one thread busy long after the other had finished.
  const std::vector<AttentionChunk> uneven = DecodingRows({30000, 100, 100, 100});
  plan.Make(shape, uneven, 2);
  EXPECT_FALSE(plan.is_split);
  EXPECT_EQ(plan.batches.size(), 5U + 3U);
}

}  // namespace
}  // namespace nibble::test
