// What a constraint may cost, and how one that costs more is refused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "engine/base/error.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble::grammar {

constexpr size_t kMaxConstraintBytes = 1 << 20;
constexpr int kMaxNesting = 128;  // Of a schema's text, a pattern's groups, and constraints.
constexpr int kMaxReferenceDepth = 256;
// For compiling, and again for each mask. A step takes some tens of nanoseconds.
constexpr int64_t kMaxSteps = 5'000'000;

[[noreturn]] inline void Refuse(const std::string& message) {
  throw Error(ErrorKind::kInvalidArgument, message);
}

// The start of a user's text, for a message.
inline std::string Quoted(std::string_view text) {
  const std::string_view start = text.substr(0, ValidUtf8Size(text.substr(0, 80)));
  return "`" + std::string(start) + (start.size() < text.size() ? "...`" : "`");
}

class Budget {
 public:
  void Spend(size_t steps) {
    left_ -= static_cast<int64_t>(steps);
    if (left_ >= 0) return;
    Refuse("the constraint is too complex: it takes more than " + std::to_string(kMaxSteps) +
           " steps; simplify its patterns and unions");
  }

 private:
  int64_t left_ = kMaxSteps;
};

}  // namespace nibble::grammar
