// Some consecutive rows of a matrix, seen as a matrix.
#pragma once

#include <memory>
#include <utility>

#include "kernels/weights.h"

namespace nibble {

class WeightRowRange final : public WeightSource {
 public:
  WeightRowRange(std::shared_ptr<const WeightSource> whole, int first_row, int rows)
      : WeightSource(rows, whole->cols(), whole->format()),
        whole_(std::move(whole)),
        first_row_(first_row) {}

  std::span<const int32_t> input_order() const override { return whole_->input_order(); }

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    whole_->ReadRows(first_row_ + begin, first_row_ + end, out);
  }

 private:
  std::shared_ptr<const WeightSource> whole_;
  int first_row_;
};

}  // namespace nibble
