// Takes the calibration text through a program a few operations at a time, on the CPU's kernels,
// so that each layer is fitted to what the layers before it give once they are quantized.
#pragma once

#include <span>
#include <vector>

#include "engine/evaluate/text_windows.h"
#include "engine/model/program.h"
#include "engine/quantize/workers.h"

namespace nibble::quantize {

class CalibrationRun {
 public:
  // The arguments must outlive this object.
  CalibrationRun(const Workers& workers, const Program& program,
                 std::span<const TokenWindow> windows);

  // Runs the next operations, whose linears are quantized, on every window. Afterwards only the
  // residual and `wanted` are kept. Returns each window's `wanted`, valid until the next call.
  std::vector<std::span<const float>> Advance(std::span<const Op> ops, ValueId wanted);

 private:
  // Each is [tokens][width].
  struct Kept {
    std::vector<float> residual;
    std::vector<float> wanted;
  };

  const Workers& workers_;
  const Program& program_;
  const std::span<const TokenWindow> windows_;
  const ValueId residual_;
  ValueId wanted_;
  std::vector<Kept> kept_;  // By window.
};

}  // namespace nibble::quantize
