// Several linear layers with one input as a single layer, their outputs in the order that a fused
// kernel wants.
#pragma once

#include <vector>

#include "engine/backend/cuda/stages.h"

namespace nibble::cuda {

// Where dim `dim` of a query or key head comes from: the two dims that turn together become
// neighbours. Queries and keys move alike, so their products do not change.
constexpr int RotarySourceDim(int dim, int head_dim) { return dim / 2 + dim % 2 * (head_dim / 2); }

class JoinedLinear : public WeightSource {
 public:
  // Queries, keys, then values; see RotarySourceDim.
  explicit JoinedLinear(const AttentionStage& stage);
  // Gate and up, alternating.
  explicit JoinedLinear(const GatedStage& stage);

  void ReadRows(int begin, int end, const WeightRows& out) const override;

  // Empty when no part has one.
  std::vector<float> Bias() const;

 private:
  struct Origin {
    int part;
    int row;
  };

  explicit JoinedLinear(std::vector<const LinearOp*> parts);
  void ReadPart(int part, int begin, int end, const WeightRows& out) const;

  std::vector<const LinearOp*> parts_;
  std::vector<Origin> origins_;  // One for each row.
};

}  // namespace nibble::cuda
