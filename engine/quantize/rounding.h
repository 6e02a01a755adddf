// Rounds one plain matrix to 4 bits with zero points.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/quantize/feedback.h"
#include "engine/quantize/workers.h"
#include "kernels/weights.h"

namespace nibble::quantize {

// A quantized matrix in memory. Its arrays are those of WeightRows.
struct RoundedMatrix final : WeightSource {
  RoundedMatrix(int rows, int cols, const WeightFormat& format);
  void ReadRows(int begin, int end, const WeightRows& out) const override;

  std::vector<uint8_t> values;
  std::vector<float> scales;
  std::vector<uint8_t> zeros;
};

// Without `feedback`, each group's levels span its weights and each weight takes the nearest. With
// it, the scales and levels are those that change the layer's outputs least. The rows must be a
// multiple of kPanelRows. Throws Error(kBadModel) if a weight is not finite, or too large for the
// scales' type.
std::shared_ptr<const RoundedMatrix> RoundMatrix(const Workers& workers, const WeightSource& plain,
                                                 const WeightFormat& format,
                                                 const Feedback* feedback);

}  // namespace nibble::quantize
