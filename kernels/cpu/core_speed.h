// How fast one core multiplies, which differs fourfold between CPUs with one instruction set.
#pragma once

#include "kernels/cpu/kernel_table.h"

namespace nibble::cpu {

// Multiply-adds a second, with operands in cache.
struct CoreSpeed {
  double int4 = 1;
  double int8 = 1;
  double plain = 1;

  double For(const WeightFormat& format) const {
    return !format.quantized() ? plain : format.bits < 6 ? int4 : int8;
  }
};

// Takes about a millisecond.
CoreSpeed MeasureCoreSpeed(const KernelTable& kernels);

}  // namespace nibble::cpu
