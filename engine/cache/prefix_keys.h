// Names for the full pages of a sequence. A page's key is the SHA-256 of the key before it and of
// its tokens, so equal keys mean equal prefixes, even when a user tries to make two collide.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace nibble {

using PageKey = std::array<uint64_t, 4>;

struct PageKeyHash {
  size_t operator()(const PageKey& key) const noexcept { return key[0]; }
};

// The SHA-256 of `parent` followed by `bytes`.
PageKey ChainKey(const PageKey& parent, std::span<const std::byte> bytes);

class PrefixKeys {
 public:
  // `adapter` is the digest of the adapter that computes the pages, or zero for none.
  PrefixKeys(std::string_view salt, const PageKey& adapter, int page_size);

  // Adds keys for the pages that `tokens` has filled since the last call.
  void Extend(std::span<const int32_t> tokens);

  std::span<const PageKey> keys() const { return keys_; }

 private:
  size_t page_size_;
  PageKey root_;
  std::vector<PageKey> keys_;
};

}  // namespace nibble
