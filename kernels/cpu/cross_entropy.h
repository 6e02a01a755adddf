// Cross-entropy from labels, forward and backward, with the rows shared among threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/training.h"

namespace nibble::cpu {

// gradients[row] = incoming[row] + scale * (softmax(logits[row]) - one_hot(label)). A row with
// kIgnoredLabel has loss 0, is not correct and passes `incoming` on; its logits are not read. A
// logit that is NaN or +inf makes its row's loss and gradients NaN.
struct CrossEntropyParams {
  int num_rows = 0;
  int vocab_size = 0;
  size_t row_stride = 0;  // Of logits, incoming and gradients, in elements.
  const float* logits = nullptr;
  const int32_t* labels = nullptr;
  float scale = 1;
  const float* incoming = nullptr;  // Optional.
  float* gradients = nullptr;       // Optional; may be `logits`, but not `incoming`.
  float* losses = nullptr;          // Optional; one a row, not scaled.
  int32_t* correct = nullptr;       // Optional; one a row: whether no logit exceeds the label's.
};
void CrossEntropy(const Context& context, const CrossEntropyParams& params);

}  // namespace nibble::cpu
