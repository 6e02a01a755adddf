#include "kernels/cpu/dense_attention.h"

#include <algorithm>
#include <climits>

#include "kernels/cpu/transpose.h"

namespace nibble::cpu {
namespace {

// Short sequences share a batch, so that it is worth handing to other threads.
constexpr int kMinBatchKeys = 512;
// So many keys or values of a head stay in the first-level cache. It is a multiple of every tile.
constexpr int kKeysAtOnce = 48;

RowRange CommonRows(RowRange a, RowRange b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

RowRange PositionsSeen(const AttentionShape& shape, int position, int length) {
  return {shape.window > 0 ? std::max(position - shape.window + 1, 0) : 0,
          shape.causal ? position + 1 : length};
}

size_t BatchWeights(int max_heads, int max_length) {
  return static_cast<size_t>(std::max(max_length, kMinBatchKeys)) * max_heads * kPanelRows;
}

}  // namespace

// The products of one head of one panel. Queries lie along the lanes, so that the softmax sums no
// lanes and only the queries have to be transposed.
class DenseAttention::HeadRunner {
 public:
  HeadRunner(const DenseAttention& owner, const DenseAttentionParams& params,
             const QueryPanel& panel, int head)
      : kernels_(owner.context_.kernels),
        shape_(params.shape),
        arrays_(params.arrays),
        panel_(panel),
        head_(head) {
    const size_t keys_before =
        static_cast<size_t>(panel.keys_before) * shape_.num_heads + head * panel.keys.size();
    weights_ = &owner.weights_[keys_before * kPanelRows];
    score_gradients_ = &owner.score_gradients_[keys_before * kPanelRows];
  }

  void Forward() const {
    Weigh();
    SumOverKeys(weights_, arrays_.values, arrays_.out, /*adds=*/false);
  }

  void BackwardToQueries(const AttentionArrays& gradients) const {
    Weigh();
    MultiplyByKeys(gradients.out, arrays_.values, score_gradients_);
    kernels_.softmax_columns_backward(weights_, shape_.scale, panel_.keys.size(), score_gradients_);
    SumOverKeys(score_gradients_, arrays_.keys, gradients.queries, /*adds=*/true);
  }

  void BackwardToKeys(const AttentionArrays& gradients, RowRange key_rows) const {
    SumOverQueries(weights_, gradients.out, gradients.values, key_rows);
    SumOverQueries(score_gradients_, arrays_.queries, gradients.keys, key_rows);
  }

 private:
  template <typename Float>
  Strided<Float> OfQueries(Float* array) const {
    const size_t stride = static_cast<size_t>(shape_.num_heads) * shape_.head_dim;
    return {array + panel_.rows.begin * stride + head_ * shape_.head_dim, stride};
  }

  template <typename Float>
  Strided<Float> OfKeys(Float* array, int row) const {
    const size_t stride = static_cast<size_t>(shape_.num_kv_heads) * shape_.head_dim;
    const int kv_head = head_ / (shape_.num_heads / shape_.num_kv_heads);
    return {array + row * stride + kv_head * shape_.head_dim, stride};
  }

  // Calls body(rows, offset) for the panel's keys that lie `within`, a few at a time. `offset` is
  // that of their weights.
  template <typename Body>
  void ForKeys(RowRange within, const Body& body) const {
    int position = 0;
    for (const RowRange run : *panel_.sequence) {
      const int first_row = run.begin - position + panel_.keys.begin;
      const RowRange rows =
          CommonRows(CommonRows(run, within), {first_row, first_row + panel_.keys.size()});
      for (int row = rows.begin; row < rows.end; row += kKeysAtOnce) {
        body(RowRange{row, std::min(row + kKeysAtOnce, rows.end)}, (row - first_row) * kPanelRows);
      }
      position += run.size();
    }
  }

  // out[key][query] = dot(keys[key], queries[query])
  void MultiplyByKeys(const float* queries, const float* keys, float* out) const {
    alignas(kCacheLine) float turned[kMaxHeadDim * kPanelRows];
    if (panel_.rows.size() < kPanelRows) std::fill_n(turned, shape_.head_dim * kPanelRows, 0.F);
    const Strided<const float> from = OfQueries(queries);
    Transpose(from.data, from.row_stride, panel_.rows.size(), shape_.head_dim, turned, kPanelRows);
    ForKeys({0, INT_MAX}, [&](RowRange rows, int offset) {
      kernels_.multiply({.rows = rows.size(),
                         .cols = kPanelRows,
                         .depth = shape_.head_dim,
                         .left = OfKeys(keys, rows.begin),
                         .right = {turned, kPanelRows},
                         .out = {out + offset, kPanelRows}});
    });
  }

  void Weigh() const {
    MultiplyByKeys(arrays_.queries, arrays_.keys, weights_);
    KeysSeen seen;
    for (int i = 0; i < kPanelRows; ++i) {
      const int position = panel_.position + std::min(i, panel_.rows.size() - 1);
      const RowRange keys = PositionsSeen(shape_, position, panel_.keys.end);
      seen.begins[i] = keys.begin - panel_.keys.begin;
      seen.ends[i] = keys.end - panel_.keys.begin;
    }
    kernels_.softmax_columns(seen, shape_.scale, panel_.keys.size(), weights_);
  }

  // out[query] = the sum of factors[key][query] * keys[key]
  void SumOverKeys(const float* factors, const float* keys, float* out, bool adds) const {
    ForKeys({0, INT_MAX}, [&](RowRange rows, int offset) {
      kernels_.multiply({.rows = panel_.rows.size(),
                         .cols = shape_.head_dim,
                         .depth = rows.size(),
                         .left = {factors + offset, kPanelRows},
                         .right = OfKeys(keys, rows.begin),
                         .out = OfQueries(out),
                         .adds = adds || offset > 0,
                         .left_is_turned = true});
    });
  }

  // out[key] += the sum of factors[key][query] * queries[query]
  void SumOverQueries(const float* factors, const float* queries, float* out,
                      RowRange key_rows) const {
    ForKeys(key_rows, [&](RowRange rows, int offset) {
      kernels_.multiply({.rows = rows.size(),
                         .cols = shape_.head_dim,
                         .depth = panel_.rows.size(),
                         .left = {factors + offset, kPanelRows},
                         .right = OfQueries(queries),
                         .out = OfKeys(out, rows.begin),
                         .adds = true});
    });
  }

  const KernelTable& kernels_;
  const AttentionShape& shape_;
  const AttentionArrays& arrays_;
  const QueryPanel& panel_;
  const int head_;
  float* weights_;
  float* score_gradients_;
};

DenseAttention::DenseAttention(const Context& context, int max_heads, int max_length)
    : context_(context),
      max_batch_keys_(std::max(max_length, kMinBatchKeys)),
      weights_(MapArray<float>(BatchWeights(max_heads, max_length))),
      score_gradients_(MapArray<float>(BatchWeights(max_heads, max_length))) {}

size_t DenseAttention::SizeBytes(int max_heads, int max_length) {
  return 2 * BatchWeights(max_heads, max_length) * sizeof(float);
}

// Fills batch_ with as many panels as the scratch space holds, and calls body(), until none is
// left.
template <typename Body>
void DenseAttention::ForEachBatch(const DenseAttentionParams& params, const Body& body) {
  batch_.clear();
  int num_keys = 0;
  for (const SequenceRuns& sequence : params.sequences) {
    const RowRange rows = CommonRows(sequence.back(), params.queries);
    int length = 0;
    for (const RowRange run : sequence) length += run.size();
    for (int row = rows.begin; row < rows.end; row += kPanelRows) {
      const int count = std::min(kPanelRows, rows.end - row);
      const int position = length - (sequence.back().end - row);
      const RowRange keys = {PositionsSeen(params.shape, position, length).begin,
                             PositionsSeen(params.shape, position + count - 1, length).end};
      if (num_keys + keys.size() > max_batch_keys_) {
        body();
        batch_.clear();
        num_keys = 0;
      }
      batch_.push_back({&sequence, {row, row + count}, position, keys, num_keys});
      num_keys += keys.size();
    }
  }
  body();
}

template <typename Body>
void DenseAttention::ForEachHead(const DenseAttentionParams& params, const Body& body) {
  const int num_panels = static_cast<int>(batch_.size());
  context_.pool.ForEach(num_panels * params.shape.num_heads, [&](int task, int /*thread*/) {
    body(HeadRunner(*this, params, batch_[task % num_panels], task / num_panels));
  });
}

// A task owns some rows of one KV head, and visits their queries in order.
void DenseAttention::AddKeyGradients(const DenseAttentionParams& params,
                                     const AttentionArrays& gradients) {
  int num_rows = 0;
  for (const QueryPanel& panel : batch_) {
    num_rows =
        std::max(num_rows, params.shape.causal ? panel.rows.end : panel.sequence->back().end);
  }
  const int num_blocks = DivideUp(num_rows, kKeysAtOnce);
  const int group_size = params.shape.num_heads / params.shape.num_kv_heads;
  context_.pool.ForEach(num_blocks * params.shape.num_kv_heads, [&](int task, int /*thread*/) {
    const int row = task % num_blocks * kKeysAtOnce;
    const int first_head = task / num_blocks * group_size;
    for (const QueryPanel& panel : batch_) {
      for (int head = first_head; head < first_head + group_size; ++head) {
        HeadRunner(*this, params, panel, head).BackwardToKeys(gradients, {row, row + kKeysAtOnce});
      }
    }
  });
}

void DenseAttention::Forward(const DenseAttentionParams& params) {
  ForEachBatch(params,
               [&] { ForEachHead(params, [](const HeadRunner& head) { head.Forward(); }); });
}

void DenseAttention::Backward(const DenseAttentionParams& params,
                              const AttentionArrays& gradients) {
  ForEachBatch(params, [&] {
    ForEachHead(params, [&](const HeadRunner& head) { head.BackwardToQueries(gradients); });
    AddKeyGradients(params, gradients);
  });
}

}  // namespace nibble::cpu
