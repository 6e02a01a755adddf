// The scalar oracle of kernels/attention.h, for one sequence whose keys are contiguous.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention.h"

namespace nibble::reference {

// `queries` and the result are [rows][num_heads][head_dim]; `keys` and `values` are
// [keys][num_kv_heads][head_dim], of any head size. The queries are the last positions. `slopes`
// has one ALiBi slope a head, or is empty.
std::vector<float> Attention(const AttentionShape& shape, std::span<const float> queries,
                             std::span<const float> keys, std::span<const float> values,
                             std::span<const float> slopes = {});

struct AttentionGradients {
  std::vector<float> queries;
  std::vector<float> keys;
  std::vector<float> values;
};

// The gradients of Attention's inputs, laid out as those are, given that of its result. No ALiBi.
AttentionGradients AttentionBackward(const AttentionShape& shape, std::span<const float> queries,
                                     std::span<const float> keys, std::span<const float> values,
                                     std::span<const float> out_gradients);

// The slopes of the ALiBi paper, for any number of heads.
std::vector<float> AlibiSlopes(int num_heads);

}  // namespace nibble::reference
