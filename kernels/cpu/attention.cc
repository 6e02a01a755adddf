#include "kernels/cpu/attention.h"

#include <algorithm>

namespace nibble::cpu {
namespace {

// With fewer batches a thread than this, threads would end unevenly, so keys are split too.
constexpr int kBatchesPerThread = 8;
// Room for 64 heads of one token at 65,536 keys. Only what is used becomes resident.
constexpr int kMaxPartials = 64 * 65536 / kSegmentKeys;

uint16_t* HeadInPage(const LayerCache& cache, int page, int kv_head, int head_dim) {
  return cache.first_page + page * cache.page_stride + kv_head * 2 * kPageSize * head_dim;
}

int FirstKeySeen(const AttentionShape& shape, int position) {
  return shape.window > 0 ? std::max(position - shape.window + 1, 0) : 0;
}

}  // namespace

void AppendToCache(const KernelTable& kernels, const AttentionShape& shape, const LayerCache& cache,
                   const int32_t* page_table, int position, const float* keys,
                   const float* values) {
  const int head_dim = shape.head_dim;
  const int slot = position % kPageSize;
  for (int head = 0; head < shape.num_kv_heads; ++head) {
    uint16_t* page = HeadInPage(cache, page_table[position / kPageSize], head, head_dim);
    uint16_t key[kMaxHeadDim];
    kernels.to_f16(keys + head * head_dim, head_dim, key);
    for (int i = 0; i < head_dim; ++i) page[i * kPageSize + slot] = key[i];
    kernels.to_f16(values + head * head_dim, head_dim, page + (kPageSize + slot) * head_dim);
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
    for (int i = 0; i < batch_.num_queries; ++i) queries_[i] = QueryOf(batch_, i);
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
      keys.upcoming[i] =
          next.pages[i % num_pages] + (i < num_pages ? 0 : kPageSize * keys.head_dim);
    }
    kernels_.attend(keys, queries_, batch_.num_queries, out);
  }

  void Merge(const PartialAttention* next, PartialAttention* totals) const {
    for (int i = 0; i < batch_.num_queries; ++i) {
      kernels_.merge(next[i], params_.shape.head_dim, totals[i]);
    }
  }

  void Finish(const PartialAttention* totals) const {
    for (int i = 0; i < batch_.num_queries; ++i) {
      kernels_.scale(totals[i].values, 1 / totals[i].sum, params_.shape.head_dim,
                     params_.out + (queries_[i].values - params_.queries));
    }
  }

 private:
  AttentionQuery QueryOf(const QueryBatch& batch, int i) const {
    const AttentionShape& shape = params_.shape;
    const AttentionChunk& chunk = *batch.chunk;
    const int group_size = shape.num_heads / shape.num_kv_heads;
    const int row = (batch.first_query + i) / group_size;
    const int head = batch.kv_head * group_size + (batch.first_query + i) % group_size;
    const int position = chunk.num_keys - chunk.num_rows + row;
    const int64_t index = int64_t{chunk.first_row + row} * shape.num_heads + head;
    return {.values = params_.queries + index * shape.head_dim,
            .slope = params_.slopes != nullptr ? params_.slopes[head] : 0,
            .position = position,
            .keys_begin = FirstKeySeen(shape, position),
            .keys_end = shape.causal ? position + 1 : chunk.num_keys};
  }

  KeySegment SegmentOf(const QueryBatch& batch, int segment) const {
    const int keys_begin = QueryOf(batch, 0).keys_begin;
    const int keys_end = QueryOf(batch, batch.num_queries - 1).keys_end;
    const int start = (keys_begin / kSegmentKeys + segment) * kSegmentKeys;
    KeySegment keys = {.begin = std::max(start, keys_begin),
                       .end = std::min(start + kSegmentKeys, keys_end),
                       .head_dim = params_.shape.head_dim,
                       .scale = params_.shape.scale};
    const int32_t* table = params_.page_tables + batch.chunk->first_table_entry;
    for (int page = keys.begin / kPageSize, i = 0; page * kPageSize < keys.end; ++page, ++i) {
      keys.pages[i] = HeadInPage(params_.cache, table[page], batch.kv_head, keys.head_dim);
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
  batches_.reserve(max_queries);
}

void PagedAttention::Run(const AttentionParams& params) {
  const AttentionShape& shape = params.shape;
  batches_.clear();
  int max_segments = 0;
  int max_queries = 0;
  for (const AttentionChunk& chunk : params.chunks) {
    const int num_queries = chunk.num_rows * (shape.num_heads / shape.num_kv_heads);
    const int first_segment = FirstKeySeen(shape, chunk.num_keys - chunk.num_rows) / kSegmentKeys;
    max_segments = std::max(max_segments, DivideUp(chunk.num_keys, kSegmentKeys) - first_segment);
    max_queries = std::max(max_queries, std::min(num_queries, kQueriesPerBatch));
    for (int kv_head = 0; kv_head < shape.num_kv_heads; ++kv_head) {
      for (int first = 0; first < num_queries; first += kQueriesPerBatch) {
        batches_.push_back(
            {&chunk, kv_head, first, std::min(kQueriesPerBatch, num_queries - first)});
      }
    }
  }
  const int64_t num_batches = std::ssize(batches_);
  const int num_threads = context_.pool.num_threads();
  if (num_threads > 1 && max_segments > 1 && num_batches < kBatchesPerThread * num_threads &&
      num_batches * max_segments * max_queries <= kMaxPartials) {
    RunSplit(params, max_segments, max_queries);
  } else {
    RunWhole(params);
  }
}

void PagedAttention::RunWhole(const AttentionParams& params) {
  context_.pool.ForEach(static_cast<int>(batches_.size()), [&](int batch, int thread) {
    const BatchRunner runner(context_.kernels, params, batches_, batch);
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

void PagedAttention::RunSplit(const AttentionParams& params, int max_segments, int max_queries) {
  const int num_batches = static_cast<int>(batches_.size());
  const auto partials_of = [&](int batch, int segment) {
    return &partials_[(batch * max_segments + segment) * max_queries];
  };
  context_.pool.ForEach(num_batches * max_segments, [&](int task, int /*thread*/) {
    const int batch = task / max_segments;
    const int segment = task % max_segments;
    const BatchRunner runner(context_.kernels, params, batches_, batch);
    if (segment < runner.num_segments()) runner.Attend(segment, partials_of(batch, segment));
  });
  context_.pool.ForEach(num_batches, [&](int batch, int /*thread*/) {
    const BatchRunner runner(context_.kernels, params, batches_, batch);
    for (int segment = 1; segment < runner.num_segments(); ++segment) {
      runner.Merge(partials_of(batch, segment), partials_of(batch, 0));
    }
    runner.Finish(partials_of(batch, 0));
  });
}

}  // namespace nibble::cpu
