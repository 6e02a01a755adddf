// A GGUF file's tensors under the names, and in the arrangement, that transformers gives them.
#pragma once

#include <memory>

#include "engine/checkpoint/gguf/file.h"
#include "engine/checkpoint/packed_layout.h"

namespace nibble {

// For a store of `file.tensors()`.
std::unique_ptr<PackedLayout> MakeGgufLayout(const GgufFile& file);

}  // namespace nibble
