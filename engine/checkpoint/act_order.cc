#include "engine/checkpoint/act_order.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

namespace nibble {
namespace {

class ReorderedWeights final : public WeightSource {
 public:
  ReorderedWeights(std::shared_ptr<const WeightSource> stored, std::vector<int32_t> order)
      : WeightSource(stored->rows(), stored->cols(), stored->format()),
        stored_(std::move(stored)),
        order_(std::move(order)) {}

  std::span<const int32_t> input_order() const override { return order_; }

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    stored_->ReadRows(begin, end, out);
    std::vector<uint8_t> levels(cols());
    for (int row = 0; row < end - begin; ++row) {
      uint8_t* values = out.values + row * format().RowBytes(cols());
      if (format().bits == 4) {
        GatherNibbles(order_, levels.data(), values);
      } else {
        std::memcpy(levels.data(), values, levels.size());
        for (size_t col = 0; col < levels.size(); ++col) values[col] = levels[order_[col]];
      }
    }
  }

 private:
  static void GatherNibbles(std::span<const int32_t> order, uint8_t* __restrict levels,
                            uint8_t* __restrict values) {
    // Runs of a constant length, which the compiler turns into vector code.
    for (size_t run = 0; run < order.size() / 2; run += 16) {
      for (size_t i = 0; i < 16; ++i) {
        levels[2 * (run + i)] = values[run + i] & 0xF;
        levels[2 * (run + i) + 1] = values[run + i] >> 4;
      }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < order.size() / 2; ++i) {
      values[i] = levels[order[2 * i]] | levels[order[2 * i + 1]] << 4;
    }
  }

  std::shared_ptr<const WeightSource> stored_;
  std::vector<int32_t> order_;
};

}  // namespace

std::shared_ptr<const WeightSource> SortColumnsByGroup(std::shared_ptr<const WeightSource> weights,
                                                       const Tensor& group_index) {
  const int group_size = weights->format().group_size;
  const std::vector<int32_t> groups = group_index.ReadAll<int32_t>();
  std::vector<int> sizes(weights->cols() / group_size);
  std::vector<int32_t> order(groups.size());
  for (int input = 0; input < std::ssize(groups); ++input) {
    const int32_t group = groups[input];
    if (group < 0 || group >= std::ssize(sizes)) {
      group_index.Refuse("names group " + std::to_string(group) + ", but there are only " +
                         std::to_string(sizes.size()));
    }
    if (sizes[group] == group_size) {
      group_index.Refuse("puts more than " + std::to_string(group_size) + " inputs in group " +
                         std::to_string(group));
    }
    order[group * group_size + sizes[group]++] = input;
  }
  if (std::is_sorted(order.begin(), order.end())) return weights;
  return std::make_shared<ReorderedWeights>(std::move(weights), std::move(order));
}

}  // namespace nibble
