#include "engine/quantize/panel.h"

#include <algorithm>
#include <cstdint>

namespace nibble::quantize {

static_assert(sizeof(Column) == kPanelRows * sizeof(float), "the kernels read columns end to end");

void AddProduct(const cpu::KernelTable& kernels, const float* factors,
                std::span<const Column> columns, std::span<Column> sums) {
  if (columns.empty()) return;
  const cpu::PackedMatrix matrix = {
      .data = reinterpret_cast<uint8_t*>(const_cast<Column*>(columns.data())),
      .panel_stride = columns.size_bytes(),
      .rows = kPanelRows,
      .cols = static_cast<int>(columns.size()),
      .format = {.type = DType::kF32}};
  constexpr size_t kPass = 96;  // A multiple of every register tile.
  alignas(cpu::kCacheLine) float products[kPass * kPanelRows];
  for (size_t first = 0; first < sums.size(); first += kPass) {
    const auto count = static_cast<int>(std::min(kPass, sums.size() - first));
    const cpu::Activations in = {.values = factors + first * columns.size(), .num_tokens = count};
    kernels.multiply_panel(matrix, 0, in, products);
    auto* sum = reinterpret_cast<float*>(&sums[first]);
    kernels.add(sum, products, count * kPanelRows, sum);
  }
}

std::vector<float> ReadPlainRows(const WeightSource& weights, int begin, int end) {
  WeightRowBuffer buffer(weights.format(), end - begin, weights.cols());
  const WeightRows rows = buffer.rows();
  weights.ReadRows(begin, end, rows);
  const DType type = weights.format().type;
  std::vector<float> values(static_cast<size_t>(end - begin) * weights.cols());
  for (size_t i = 0; i < values.size(); ++i) values[i] = LoadAs(type, rows.values, i);
  return values;
}

}  // namespace nibble::quantize
