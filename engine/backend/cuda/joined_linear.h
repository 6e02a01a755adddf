// Several linear layers with one input as a single layer, their outputs in the order that a fused
// kernel wants.
#pragma once

#include <vector>

#include "engine/backend/cuda/placement.h"
#include "engine/model/program.h"

namespace nibble::cuda {

// Where dim `dim` of a query or key head comes from: the two dims that turn together become
// neighbours. Queries and keys move alike, so their products do not change.
int RotarySourceDim(int dim, const RotaryTable& rotary);

// Whether one packed matrix can hold both.
bool CanJoin(const LinearOp& a, const LinearOp& b);

class JoinedLinear : public WeightSource {
 public:
  struct Part {
    const LinearOp* linear;
    const RotaryTable* rotary = nullptr;  // If set, see RotarySourceDim.
  };
  enum class Order { kEndToEnd, kAlternating };

  // The parts can all be joined.
  JoinedLinear(std::vector<Part> parts, Order order);

  std::span<const int32_t> input_order() const override {
    return parts_[0].linear->weights->input_order();
  }
  void ReadRows(int begin, int end, const WeightRows& out) const override;

  // Empty when no part has one.
  std::vector<float> Bias() const;
  // Notes where the parts lie in `matrix`, which is this layer packed.
  void Place(const PackedMatrix& matrix, Placements& placements) const;

 private:
  struct Origin {
    int part;
    int row;
  };

  void ReadPart(int part, int begin, int end, const WeightRows& out) const;

  std::vector<Part> parts_;
  std::vector<Origin> origins_;  // One for each row.
};

}  // namespace nibble::cuda
