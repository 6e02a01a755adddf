// The bounds on what one template may do, and how the Jinja engine reports a fault.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "engine/base/error.h"

namespace nibble::jinja {

// The longest chat templates in use have some 20 KB.
constexpr size_t kMaxSourceBytes = size_t{1} << 20;
// Any one string, the output included: about 16 million tokens of English.
constexpr size_t kMaxTextBytes = size_t{64} << 20;
constexpr size_t kMaxListItems = size_t{1} << 22;
// Blocks and brackets within one another in the source, or lists and dicts in a value.
constexpr int kMaxNesting = 128;
// Evaluations under way at once. A level takes about 1 KB of stack, and a macro call five levels.
constexpr int kMaxRecursion = 1000;
// A step is a node evaluated, an item visited, or kBytesPerStep bytes read or written.
constexpr size_t kMaxSteps = 50'000'000;
constexpr size_t kBytesPerStep = 16;

// Throws Error(kInvalidArgument) with the pieces joined.
template <typename... Pieces>
[[noreturn]] void Fail(const Pieces&... pieces) {
  std::string message;
  (message.append(std::string_view(pieces)), ...);
  throw Error(ErrorKind::kInvalidArgument, message);
}

// Counts one level of a recursion for as long as it lives.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit, std::string_view what) : depth_(depth) {
    if (depth_ >= limit) Fail(what, " is more than ", std::to_string(limit), " levels deep");
    ++depth_;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace nibble::jinja
