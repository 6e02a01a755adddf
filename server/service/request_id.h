// Names a request, so that a client and the proxies on its way can tell of the same one.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "server/service/random_id.h"

namespace nibble {

// `own` is the client's `x-request-id`, which is kept if it is safe to write into a header.
inline std::string RequestId(std::string_view own) {
  constexpr size_t kMaxBytes = 128;
  const bool printable =
      std::all_of(own.begin(), own.end(), [](char c) { return c >= ' ' && c <= '~'; });
  return printable && !own.empty() && own.size() <= kMaxBytes ? std::string(own) : RandomId();
}

}  // namespace nibble
