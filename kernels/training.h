// What the kernels of training share on every device.
#pragma once

#include <cstdint>

namespace nibble {

// The label of a row that the loss leaves out.
constexpr int32_t kIgnoredLabel = -1;

enum class Optimizer { kAdamW, kQpola };

// One step of either optimizer. QPOLA reads the first two fields alone.
struct OptimizerStep {
  float learning_rate = 0;
  float epsilon = 1e-8F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float weight_decay = 0;
  float gradient_scale = 1;  // Multiplies every gradient first, as clipping does.
  int number = 1;            // From 1.
};

}  // namespace nibble
