// GGUF's tensor types: how each lays out a block of weights, and its way to our description.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "kernels/weights.h"

namespace nibble {

struct GgufType {
  uint32_t id;
  std::string_view name;
  int block_cols;
  int block_bytes;
  WeightFormat format;
  // Fills all of `out` but the zeros from `count` consecutive blocks. Null for a plain type.
  void (*decode)(const uint8_t* blocks, size_t count, const WeightRows& out) = nullptr;
};

// Null for a type that is not served.
const GgufType* FindGgufType(uint32_t id);
const GgufType* FindGgufType(std::string_view name);

// "is IQ4_NL, which is not supported (supported: ...)"
std::string DescribeUnservedGgufType(uint32_t id);

}  // namespace nibble
