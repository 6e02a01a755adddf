#include "kernels/cpu/attention_plan.h"

#include <algorithm>

#include "kernels/cpu/context.h"

namespace nibble::cpu {
namespace {

// Threads that have fewer batches than this, before heads are joined, would end unevenly. Then keys
// are split too.
constexpr int kBatchesPerThread = 8;
// Up to this many queries of a head wait for memory, which delivers neighbouring heads faster
// together than apart.
constexpr int kFewQueries = 8;
// So heads are joined, as long as a task stays below this part of a thread's share of the keys.
constexpr int kJoinedTasksPerThread = 4;

int QueriesPerHead(const AttentionShape& shape, const AttentionChunk& chunk) {
  return chunk.num_rows * (shape.num_heads / shape.num_kv_heads);
}

int KeysBegin(const AttentionShape& shape, const AttentionChunk& chunk) {
  return FirstKeySeen(shape, chunk.num_keys - chunk.num_rows);
}

// `task_keys` is how many a task should read at most, over all its heads.
void MakeBatches(const AttentionShape& shape, std::span<const AttentionChunk> chunks,
                 int64_t task_keys, AttentionPlan& plan) {
  plan.batches.clear();
  plan.max_heads = 0;
  plan.max_size = 0;
  for (const AttentionChunk& chunk : chunks) {
    const int num_queries = QueriesPerHead(shape, chunk);
    if (num_queries == 0) continue;
    const int num_keys = chunk.num_keys - KeysBegin(shape, chunk);
    const int head_keys = plan.is_split ? std::min(num_keys, kSegmentKeys) : num_keys;
    const int most_heads = num_queries <= kFewQueries ? kQueriesPerBatch / num_queries : 1;
    const int joined = static_cast<int>(std::clamp<int64_t>(task_keys / head_keys, 1, most_heads));
    for (int head = 0, groups = DivideUp(shape.num_kv_heads, joined); groups > 0; --groups) {
      const int num_heads = (shape.num_kv_heads - head) / groups;
      for (int first = 0; first < num_queries; first += kQueriesPerBatch) {
        plan.batches.push_back(
            {&chunk, head, num_heads, first, std::min(kQueriesPerBatch, num_queries - first)});
        plan.max_size = std::max(plan.max_size, plan.batches.back().size());
      }
      plan.max_heads = std::max(plan.max_heads, num_heads);
      head += num_heads;
    }
  }
}

}  // namespace

void AttentionPlan::Make(const AttentionShape& shape, std::span<const AttentionChunk> chunks,
                         int num_threads) {
  int64_t num_keys = 0;
  int num_unjoined = 0;
  max_segments = 0;
  for (const AttentionChunk& chunk : chunks) {
    const int begin = KeysBegin(shape, chunk);
    num_keys += int64_t{chunk.num_keys - begin} * shape.num_kv_heads;
    num_unjoined += DivideUp(QueriesPerHead(shape, chunk), kQueriesPerBatch) * shape.num_kv_heads;
    max_segments =
        std::max(max_segments, DivideUp(chunk.num_keys, kSegmentKeys) - begin / kSegmentKeys);
  }
  const int64_t task_keys = num_keys / (num_threads > 1 ? kJoinedTasksPerThread * num_threads : 1);
  is_split = num_threads > 1 && max_segments > 1 && num_unjoined < kBatchesPerThread * num_threads;
  MakeBatches(shape, chunks, task_keys, *this);
  if (is_split && std::ssize(batches) * max_segments * max_size > kMaxPartials) {
    is_split = false;
    MakeBatches(shape, chunks, task_keys, *this);
  }
}

}  // namespace nibble::cpu
