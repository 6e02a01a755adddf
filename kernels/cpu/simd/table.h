// Every kernel, built from the primitives that the including file has defined.
#pragma once

#include "kernels/cpu/simd/attend.h"
#include "kernels/cpu/simd/backward.h"
#include "kernels/cpu/simd/convert.h"
#include "kernels/cpu/simd/dense_matmul.h"
#include "kernels/cpu/simd/expand.h"
#include "kernels/cpu/simd/matmul.h"
#include "kernels/cpu/simd/optimizer_steps.h"
#include "kernels/cpu/simd/rowwise.h"

namespace nibble::cpu {
namespace {

template <typename Tiles = VectorTiles>
constexpr KernelTable MakeTable(const char* name) {
  return {.name = name,
          .dequantize_row = DequantizeRow,
          .quantize = Quantize,
          .multiply_panel = MultiplyPanel<Tiles>,
          .store_panel = StorePanel,
          .multiply = MultiplyDense,
          .multiply_rows = MultiplyRows,
          .expand = Expand,
          .rms_norm = RmsNorm,
          .gated_activation = GatedActivation,
          .add = Add,
          .scale = Scale,
          .rotate = Rotate,
          .rms_norm_backward = RmsNormBackward,
          .gated_activation_backward = GatedActivationBackward,
          .softmax_columns = SoftmaxColumns,
          .softmax_columns_backward = SoftmaxColumnsBackward,
          .to_f16 = ToF16,
          .attend = Attend,
          .merge = Merge,
          .largest = Largest,
          .find_at_least = FindAtLeast,
          .weigh = Weigh,
          .qpola = QpolaElements,
          .adamw = AdamWElements};
}

}  // namespace
}  // namespace nibble::cpu
