#include "kernels/reference/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace nibble::reference {
namespace {

// One head of one query, and the keys that it sees.
struct HeadView {
  size_t query_at;              // Where its query and its result start.
  std::vector<size_t> keys_at;  // Where each key and each value starts.
  std::vector<double> weights;  // The softmax.
};

double Dot(const float* a, const float* b, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

void AddMultiple(double factor, const float* in, size_t count, double* sums) {
  for (size_t i = 0; i < count; ++i) sums[i] += factor * in[i];
}

void Softmax(std::vector<double>& scores) {
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  for (double& score : scores) {
    score = std::exp(score - largest);
    total += score;
  }
  for (double& score : scores) score /= total;
}

template <typename Visit>
void ForEachHead(const AttentionShape& shape, std::span<const float> queries,
                 std::span<const float> keys, std::span<const float> slopes, Visit visit) {
  const size_t dim = shape.head_dim;
  const int num_rows = queries.size() / (shape.num_heads * dim);
  const int num_keys = keys.size() / (shape.num_kv_heads * dim);
  for (int row = 0; row < num_rows; ++row) {
    const int position = num_keys - num_rows + row;
    const int begin = shape.window > 0 ? std::max(position - shape.window + 1, 0) : 0;
    const int end = shape.causal ? position + 1 : num_keys;
    for (int head = 0; head < shape.num_heads; ++head) {
      const int kv_head = head / (shape.num_heads / shape.num_kv_heads);
      const double slope = slopes.empty() ? 0 : slopes[head];
      HeadView view = {(row * shape.num_heads + head) * dim};
      for (int j = begin; j < end; ++j) {
        const size_t key_at = (j * shape.num_kv_heads + kv_head) * dim;
        view.keys_at.push_back(key_at);
        view.weights.push_back(shape.scale * Dot(&queries[view.query_at], &keys[key_at], dim) +
                               slope * (j - position));
      }
      Softmax(view.weights);
      visit(view);
    }
  }
}

std::vector<float> Narrowed(const std::vector<double>& values) {
  return {values.begin(), values.end()};
}

}  // namespace

std::vector<float> Attention(const AttentionShape& shape, std::span<const float> queries,
                             std::span<const float> keys, std::span<const float> values,
                             std::span<const float> slopes) {
  std::vector<double> out(queries.size());
  ForEachHead(shape, queries, keys, slopes, [&](const HeadView& view) {
    for (size_t j = 0; j < view.weights.size(); ++j) {
      AddMultiple(view.weights[j], &values[view.keys_at[j]], shape.head_dim, &out[view.query_at]);
    }
  });
  return Narrowed(out);
}

AttentionGradients AttentionBackward(const AttentionShape& shape, std::span<const float> queries,
                                     std::span<const float> keys, std::span<const float> values,
                                     std::span<const float> out_gradients) {
  const size_t dim = shape.head_dim;
  std::vector<double> of_queries(queries.size());
  std::vector<double> of_keys(keys.size());
  std::vector<double> of_values(values.size());
  ForEachHead(shape, queries, keys, {}, [&](const HeadView& view) {
    const float* of_out = &out_gradients[view.query_at];
    std::vector<double> of_weights;
    double mean = 0;
    for (size_t j = 0; j < view.weights.size(); ++j) {
      of_weights.push_back(Dot(of_out, &values[view.keys_at[j]], dim));
      mean += view.weights[j] * of_weights[j];
    }
    for (size_t j = 0; j < view.weights.size(); ++j) {
      const size_t key_at = view.keys_at[j];
      const double of_dot = shape.scale * view.weights[j] * (of_weights[j] - mean);
      AddMultiple(of_dot, &keys[key_at], dim, &of_queries[view.query_at]);
      AddMultiple(of_dot, &queries[view.query_at], dim, &of_keys[key_at]);
      AddMultiple(view.weights[j], of_out, dim, &of_values[key_at]);
    }
  });
  return {Narrowed(of_queries), Narrowed(of_keys), Narrowed(of_values)};
}

std::vector<float> AlibiSlopes(int num_heads) {
  const int n = std::bit_floor(static_cast<unsigned>(num_heads));
  std::vector<float> slopes(num_heads);
  for (int head = 0; head < num_heads; ++head) {
    slopes[head] = std::exp2(-4.0 / n * (head < n ? 2 * head + 2 : 2 * (head - n) + 1));
  }
  return slopes;
}

}  // namespace nibble::reference
