#include "kernels/cpu/attention.h"

#include <algorithm>

namespace nibble::cpu {
namespace {

uint16_t* KeysInPage(const LayerCache& cache, int page, int kv_head, int head_dim) {
  return cache.first_page + page * cache.page_stride + kv_head * kPageSize * head_dim;
}

}  // namespace

void AppendToCache(const KernelTable& kernels, const AttentionShape& shape, const LayerCache& cache,
                   const int32_t* page_table, int position, const float* keys,
                   const float* values) {
  const int head_dim = shape.head_dim;
  const int slot = position % kPageSize;
  uint16_t* page = KeysInPage(cache, page_table[position / kPageSize], 0, head_dim);
  // A key has a part in every line, and stores alone would wait for a few lines at a time.
  for (size_t i = 0; i < HalfElements(shape); i += kCacheLine / sizeof(uint16_t)) {
    __builtin_prefetch(page + i, 1, 2);
  }
  for (int head = 0; head < shape.num_kv_heads; ++head, page += kPageSize * head_dim) {
    uint16_t key[kMaxHeadDim];
    kernels.to_f16(keys + head * head_dim, head_dim, key);
    for (int i = 0; i < head_dim; ++i) page[i * kPageSize + slot] = key[i];
    kernels.to_f16(values + head * head_dim, head_dim,
                   page + HalfElements(shape) + slot * head_dim);
  }
}

// The steps of one batch's attention. Segments count from the first that the batch sees.
class PagedAttention::BatchRunner {
 public:
  BatchRunner(const KernelTable& kernels, const AttentionParams& params,
              std::span<const QueryBatch> batches, size_t index)
      : kernels_(kernels),
        params_(params),
        batch_(batches[index]),
        next_batch_(batches[std::min(index + 1, batches.size() - 1)]) {
    for (int head = 0, at = 0; head < batch_.num_kv_heads; ++head) {
      for (int i = 0; i < batch_.num_queries; ++i) queries_[at++] = QueryOf(batch_, head, i);
    }
  }

  int num_segments() const {
    return DivideUp(queries_[batch_.num_queries - 1].keys_end, kSegmentKeys) -
           queries_[0].keys_begin / kSegmentKeys;
  }

  void Attend(int segment, PartialAttention* out) const {
    KeySegment keys = SegmentOf(batch_, segment);
    // A thread's tasks mostly follow each other.
    const KeySegment next =
        segment + 1 < num_segments() ? SegmentOf(batch_, segment + 1) : SegmentOf(next_batch_, 0);
    const int num_pages = DivideUp(next.end, kPageSize) - next.begin / kPageSize;
    for (int i = 0; i < kHalvesAhead; ++i) {  // Its keys and, if they are few, its values.
      keys.upcoming[i] = next.pages[i % num_pages] + (i < num_pages ? 0 : keys.half_elements);
    }
    kernels_.attend(keys, queries_, batch_.num_queries, out);
  }

  void Merge(const PartialAttention* next, PartialAttention* totals) const {
    for (int i = 0; i < batch_.size(); ++i) {
      kernels_.merge(next[i], params_.shape.head_dim, totals[i]);
    }
  }

  void Finish(const PartialAttention* totals) const {
    for (int i = 0; i < batch_.size(); ++i) {
      kernels_.scale(totals[i].values, 1 / totals[i].sum, params_.shape.head_dim,
                     params_.out + (queries_[i].values - params_.queries));
    }
  }

 private:
  AttentionQuery QueryOf(const QueryBatch& batch, int kv_head, int i) const {
    const AttentionShape& shape = params_.shape;
    const AttentionChunk& chunk = *batch.chunk;
    const int group_size = shape.num_heads / shape.num_kv_heads;
    const int row = (batch.first_query + i) / group_size;
    const int head =
        (batch.first_kv_head + kv_head) * group_size + (batch.first_query + i) % group_size;
    const int position = chunk.num_keys - chunk.num_rows + row;
    const int64_t index = int64_t{chunk.first_row + row} * shape.num_heads + head;
    return {.values = params_.queries + index * shape.head_dim,
            .slope = params_.slopes != nullptr ? params_.slopes[head] : 0,
            .position = position,
            .keys_begin = FirstKeySeen(shape, position),
            .keys_end = shape.causal ? position + 1 : chunk.num_keys};
  }

  KeySegment SegmentOf(const QueryBatch& batch, int segment) const {
    const int keys_begin = QueryOf(batch, 0, 0).keys_begin;
    const int keys_end = QueryOf(batch, 0, batch.num_queries - 1).keys_end;
    const int start = (keys_begin / kSegmentKeys + segment) * kSegmentKeys;
    KeySegment keys = {.half_elements = HalfElements(params_.shape),
                       .num_heads = batch.num_kv_heads,
                       .begin = std::max(start, keys_begin),
                       .end = std::min(start + kSegmentKeys, keys_end),
                       .head_dim = params_.shape.head_dim,
                       .scale = params_.shape.scale};
    const int32_t* table = params_.page_tables + batch.chunk->first_table_entry;
    for (int page = keys.begin / kPageSize, i = 0; page * kPageSize < keys.end; ++page, ++i) {
      keys.pages[i] = KeysInPage(params_.cache, table[page], batch.first_kv_head, keys.head_dim);
    }
    return keys;
  }

  const KernelTable& kernels_;
  const AttentionParams& params_;
  const QueryBatch& batch_;
  const QueryBatch& next_batch_;
  AttentionQuery queries_[kQueriesPerBatch];
};

PagedAttention::PagedAttention(const Context& context, int max_queries)
    : context_(context),
      partials_(MapArray<PartialAttention>(
          std::max(kMaxPartials, 2 * kQueriesPerBatch * context.pool.num_threads()))) {
  plan_.batches.reserve(max_queries);
}

void PagedAttention::Run(const AttentionParams& params) {
  plan_.Make(params.shape, params.chunks, context_.pool.num_threads());
  if (plan_.is_split) {
    RunSplit(params);
  } else {
    RunWhole(params);
  }
}

void PagedAttention::RunWhole(const AttentionParams& params) {
  context_.pool.ForEach(static_cast<int>(plan_.batches.size()), [&](int batch, int thread) {
    const BatchRunner runner(context_.kernels, params, plan_.batches, batch);
    PartialAttention* totals = &partials_[thread * 2 * kQueriesPerBatch];
    PartialAttention* next = totals + kQueriesPerBatch;
    runner.Attend(0, totals);
    for (int segment = 1; segment < runner.num_segments(); ++segment) {
      runner.Attend(segment, next);
      runner.Merge(next, totals);
    }
    runner.Finish(totals);
  });
}

void PagedAttention::RunSplit(const AttentionParams& params) {
  const int max_segments = plan_.max_segments;
  const int num_batches = static_cast<int>(plan_.batches.size());
  const auto partials_of = [&](int batch, int segment) {
    return &partials_[(batch * max_segments + segment) * plan_.max_size];
  };
  context_.pool.ForEach(num_batches * max_segments, [&](int task, int /*thread*/) {
    const int batch = task / max_segments;
    const int segment = task % max_segments;
    const BatchRunner runner(context_.kernels, params, plan_.batches, batch);
    if (segment < runner.num_segments()) runner.Attend(segment, partials_of(batch, segment));
  });
  // Joined heads part again, or one thread would merge all of a long sequence.
  context_.pool.ForEach(num_batches * plan_.max_heads, [&](int task, int /*thread*/) {
    const int batch = task / plan_.max_heads;
    const int head = task % plan_.max_heads;
    QueryBatch of_head = plan_.batches[batch];
    if (head >= of_head.num_kv_heads) return;
    of_head.first_kv_head += head;
    of_head.num_kv_heads = 1;
    const BatchRunner runner(context_.kernels, params, {&of_head, 1}, 0);
    const int first = head * of_head.num_queries;
    for (int segment = 1; segment < runner.num_segments(); ++segment) {
      runner.Merge(partials_of(batch, segment) + first, partials_of(batch, 0) + first);
    }
    runner.Finish(partials_of(batch, 0) + first);
  });
}

}  // namespace nibble::cpu
