// What a layer's sample inputs say about rounding its weights: the order in which to round the
// columns, and how each column can make up for the errors of those before it.
//
// With inputs X and H = X'X = LL', a row of weight errors e costs |Xe|^2 = |L'e|^2, which is the
// sum over k of L[k][k]^2 (e[k] + the sum over j > k of e[j] L[j][k] / L[k][k])^2. Rounding from
// the last k to the first, with that inner sum added to weight k beforehand, leaves in each term
// only one rounding's own error. This is GPTQ, in a form that needs no inverse.
#pragma once

#include <span>
#include <vector>

#include "engine/quantize/panel.h"
#include "engine/quantize/workers.h"

namespace nibble::quantize {

struct Feedback {
  // L[j][k] / L[k][k] for a run of kPanelRows steps k.
  struct Block {
    std::array<Column, kPanelRows> within;  // [k][j], both counted from the block's start.
    std::vector<float> later;               // [k][j], for every j after the block.
  };

  // The column of each step. The largest inputs come last, and so are rounded first, while most
  // other columns can still make up for them.
  std::vector<int> columns;
  std::vector<float> costs;  // By column: L[k][k]^2, what its own squared error costs.
  std::vector<Block> blocks;
};

// Each sample is [tokens][width], and `width` a multiple of kPanelRows. Throws Error(kBadModel) if
// an input is not finite.
Feedback ComputeFeedback(const Workers& workers, std::span<const std::span<const float>> samples,
                         int width);

}  // namespace nibble::quantize
