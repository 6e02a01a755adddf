// Cross-entropy from labels, forward and backward in one pass over each row of logits.
#pragma once

#include "kernels/cuda/runtime.h"
#include "kernels/cuda/training/matrix.h"
#include "kernels/training.h"

namespace nibble::cuda {

// gradients[row] = incoming[row] + scale * (softmax(logits[row]) - one_hot(label)). A row with
// kIgnoredLabel has loss 0, is not correct and passes `incoming` on; its logits are not read. A
// logit that is NaN or +inf makes its row's loss and gradients NaN.
//
// Rows need no alignment, but are slow unless a row starts at the same place within 16 bytes in all
// the matrices.
struct CrossEntropyParams {
  int num_rows = 0;
  int vocab_size = 0;
  Matrix logits;
  const int32_t* labels = nullptr;
  float scale = 1;
  Matrix incoming;          // Optional.
  Matrix gradients;         // Optional; may be `logits`. Columns from vocab_size on are left alone.
  float* losses = nullptr;  // Optional; one a row.
  int32_t* correct = nullptr;  // Optional; one a row: whether no logit exceeds the label's.
};
void CrossEntropy(const Queue& queue, const CrossEntropyParams& params);

}  // namespace nibble::cuda
