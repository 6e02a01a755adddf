#include "engine/served_adapter.h"

#include <span>
#include <utility>

#include "engine/cache/prefix_keys.h"

namespace nibble {
namespace {

AdapterDigest DigestOf(const Adapter& adapter) {
  static_assert(sizeof(LoraPair) == sizeof(int) + sizeof(float) + 2 * sizeof(size_t),
                "padding would be hashed");
  constexpr PageKey kOrigin = {1};  // Salts start from zero, and none may spell an adapter.
  const PageKey layout = ChainKey(kOrigin, std::as_bytes(std::span(adapter.pairs)));
  return ChainKey(layout, std::as_bytes(std::span(adapter.values)));
}

}  // namespace

ServedAdapter::ServedAdapter(std::string served_name, Adapter adapter)
    : name(std::move(served_name)), weights(std::move(adapter)), digest(DigestOf(weights)) {}

}  // namespace nibble
