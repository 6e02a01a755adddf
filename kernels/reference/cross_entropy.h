// The scalar oracle of cross-entropy, for one row of logits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/training.h"

namespace nibble::reference {

struct RowLoss {
  float loss = 0;
  bool correct = false;  // Whether no logit exceeds the label's.
  std::vector<float> gradients;
};

// gradients = incoming + scale * (softmax(logits) - one_hot(label)), where `incoming` may be empty.
// A row with kIgnoredLabel has loss 0, is not correct and passes `incoming` on.
RowLoss CrossEntropy(std::span<const float> logits, int32_t label, float scale,
                     std::span<const float> incoming = {});

}  // namespace nibble::reference
