// Paged attention (see kernels/attention.h) over an fp16 cache, for prefill and decode alike.
#pragma once

#include <span>

#include "kernels/attention.h"
#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/memory.h"

namespace nibble::cpu {

constexpr bool IsSupportedHeadDim(int head_dim) {
  return head_dim > 0 && head_dim % 32 == 0 && head_dim <= kMaxHeadDim;
}

// One layer's keys and values. See kPageSize for the layout of a page.
struct LayerCache {
  uint16_t* first_page = nullptr;
  size_t page_stride = 0;  // In elements; at least PageElements.
};

// Of a page's keys, and of its values.
constexpr size_t HalfElements(const AttentionShape& shape) {
  return size_t{kPageSize} * shape.num_kv_heads * shape.head_dim;
}

constexpr size_t PageElements(const AttentionShape& shape) { return 2 * HalfElements(shape); }

// Stores the [num_kv_heads][head_dim] keys and values of the token at `position`.
void AppendToCache(const KernelTable& kernels, const AttentionShape& shape, const LayerCache& cache,
                   const int32_t* page_table, int position, const float* keys, const float* values);

struct AttentionParams {
  AttentionShape shape;
  LayerCache cache;
  std::span<const AttentionChunk> chunks;
  const int32_t* page_tables = nullptr;
  const float* slopes = nullptr;   // ALiBi, one a head; optional.
  const float* queries = nullptr;  // [rows][num_heads][head_dim], as `out` is.
  float* out = nullptr;
};

// Owns the scratch space, so that a run allocates nothing.
class PagedAttention {
 public:
  // `max_queries` bounds a step's rows times its heads.
  PagedAttention(const Context& context, int max_queries);

  void Run(const AttentionParams& params);

 private:
  class BatchRunner;

  void RunWhole(const AttentionParams& params);
  void RunSplit(const AttentionParams& params);

  Context context_;
  AttentionPlan plan_;
  MappedArray<PartialAttention> partials_;
};

}  // namespace nibble::cpu
