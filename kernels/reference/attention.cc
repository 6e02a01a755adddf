#include "kernels/reference/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace nibble::reference {
namespace {

// `keys` and `values` point at the head's columns of key 0.
void AttendOneHead(const AttentionShape& shape, int position, int num_keys, double slope,
                   const float* query, const float* keys, const float* values, float* out) {
  const size_t stride = static_cast<size_t>(shape.num_kv_heads) * shape.head_dim;
  const int begin = shape.window > 0 ? std::max(position - shape.window + 1, 0) : 0;
  const int end = shape.causal ? position + 1 : num_keys;

  std::vector<double> scores;
  for (int j = begin; j < end; ++j) {
    double dot = 0;
    for (int d = 0; d < shape.head_dim; ++d) dot += double{query[d]} * keys[j * stride + d];
    scores.push_back(shape.scale * dot + slope * (j - position));
  }
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  std::vector<double> weighted(shape.head_dim);
  double* sums = weighted.data();
  for (int j = begin; j < end; ++j) {
    const double weight = std::exp(scores[j - begin] - largest);
    total += weight;
    for (int d = 0; d < shape.head_dim; ++d) sums[d] += weight * values[j * stride + d];
  }
  for (int d = 0; d < shape.head_dim; ++d) out[d] = sums[d] / total;
}

}  // namespace

std::vector<float> Attention(const AttentionShape& shape, std::span<const float> queries,
                             std::span<const float> keys, std::span<const float> values,
                             std::span<const float> slopes) {
  const size_t dim = shape.head_dim;
  const int num_rows = queries.size() / (shape.num_heads * dim);
  const int num_keys = keys.size() / (shape.num_kv_heads * dim);
  std::vector<float> out(queries.size());
  for (int row = 0; row < num_rows; ++row) {
    for (int head = 0; head < shape.num_heads; ++head) {
      const size_t at = (row * shape.num_heads + head) * dim;
      const size_t kv_at = head / (shape.num_heads / shape.num_kv_heads) * dim;
      AttendOneHead(shape, num_keys - num_rows + row, num_keys, slopes.empty() ? 0 : slopes[head],
                    &queries[at], &keys[kv_at], &values[kv_at], &out[at]);
    }
  }
  return out;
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
