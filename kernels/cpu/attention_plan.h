// Divides a step's attention into tasks for the threads. No division changes a bit of the result.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/cpu/layout.h"

namespace nibble::cpu {

// The most partial results of a split plan: 64 heads of one token at 65,536 keys.
constexpr int kMaxPartials = 64 * 65536 / kSegmentKeys;

constexpr int FirstKeySeen(const AttentionShape& shape, int position) {
  return shape.window > 0 && position >= shape.window ? position - shape.window + 1 : 0;
}

// For each of some KV heads, the same queries among those of one chunk that read it. They are
// counted through the heads of each row in turn.
struct QueryBatch {
  const AttentionChunk* chunk;
  int first_kv_head;
  int num_kv_heads;
  int first_query;
  int num_queries;

  int size() const { return num_kv_heads * num_queries; }
};

struct AttentionPlan {
  // Keeps the room of `batches`, which then point into `chunks`.
  void Make(const AttentionShape& shape, std::span<const AttentionChunk> chunks, int num_threads);

  std::vector<QueryBatch> batches;
  bool is_split = false;  // A task is one segment of a batch, and not all of them.
  int max_segments = 0;   // Of any batch.
  int max_heads = 0;      // Likewise.
  int max_size = 0;       // Likewise. At most kQueriesPerBatch.
};

}  // namespace nibble::cpu
