// Checks API keys in time that tells nothing of them: neither their bytes nor their lengths.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

class KeyRing {
 public:
  // Throws Error(kInvalidArgument) for an empty key, which a request without one would match.
  explicit KeyRing(const std::vector<std::string>& keys);

  // `authorization` is "Bearer KEY" or a bare key. An empty ring admits everybody.
  bool Admits(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest Hash(std::string_view key);

  std::vector<Digest> digests_;
};

}  // namespace nibble
