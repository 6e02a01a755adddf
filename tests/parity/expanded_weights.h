// A program's linear layers as plain floats, which the CPU multiplies without rounding their inputs
// to 8 bits.
#pragma once

#include <cstring>

#include "engine/model/program.h"
#include "kernels/reference/linear.h"

namespace nibble::parity {

// The same weights, in the inputs' order.
class ExpandedWeights final : public WeightSource {
 public:
  explicit ExpandedWeights(Weights packed)
      : WeightSource(packed->rows(), packed->cols(), {.type = DType::kF32}),
        packed_(std::move(packed)) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    for (int row = begin; row < end; ++row) {
      const std::vector<float> weights = reference::WeightRow(*packed_, row);
      std::memcpy(out.values + (row - begin) * format().RowBytes(cols()), weights.data(),
                  format().RowBytes(cols()));
    }
  }

 private:
  Weights packed_;
};

inline Program Expanded(Program program) {
  const auto expand = [](Weights& weights) {
    weights = std::make_shared<ExpandedWeights>(weights);
  };
  for (Op& op : program.ops) {
    if (auto* linear = std::get_if<LinearOp>(&op)) expand(linear->weights);
    if (auto* logits = std::get_if<LogitsOp>(&op)) expand(logits->head);
  }
  return program;
}

}  // namespace nibble::parity
