// The quantizer's dense algebra works on panels: kPanelRows rows of a matrix, stored column by
// column. That is how the CPU kernels store fp32 weights, so they do the heavy products.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/cpu/kernel_table.h"

namespace nibble::quantize {

using cpu::kPanelRows;

// Loops over its lanes have a fixed length, and the compiler vectorizes them.
struct alignas(cpu::kCacheLine) Column : std::array<float, kPanelRows> {};
using Panel = std::vector<Column>;

// sum += factor * addend
inline void AddScaled(Column& __restrict sum, float factor, const Column& __restrict addend) {
#pragma GCC unroll 4
  for (int lane = 0; lane < kPanelRows; ++lane) sum[lane] += factor * addend[lane];
}

// sums[i] += the sum over j of factors[i][j] * columns[j], where `factors` is dense.
void AddProduct(const cpu::KernelTable& kernels, const float* factors,
                std::span<const Column> columns, std::span<Column> sums);

// Rows [begin, end) of a plain matrix.
std::vector<float> ReadPlainRows(const WeightSource& weights, int begin, int end);

}  // namespace nibble::quantize
