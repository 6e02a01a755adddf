// A part of a text, by position.
#pragma once

#include <cstddef>

namespace nibble {

// The bytes [begin, end).
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

}  // namespace nibble
