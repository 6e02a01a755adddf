// An adapter as requests name it to the engine: weights that never change, known by their content.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "engine/model/adapter.h"

namespace nibble {

using AdapterDigest = std::array<uint64_t, 4>;

struct ServedAdapter {
  ServedAdapter(std::string served_name, Adapter adapter);

  const std::string name;  // For metrics alone. Two versions of an adapter may share it.
  const Adapter weights;
  // The SHA-256 of the weights. Adapters with one digest share a slot and cached prefixes.
  const AdapterDigest digest;
};

}  // namespace nibble
