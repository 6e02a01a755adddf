// How GGUF files are named and recognized, on a disk or on the hub.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace nibble {

// The files of the model that `name` belongs to: itself, or all that "x-00002-of-00003.gguf"
// implies, in order.
std::vector<std::string> GgufParts(const std::string& name);

// The first file of each language model among `names`, sorted. Image encoders and importance
// matrices, which are published beside the models, are left out.
std::vector<std::string> GgufModelsAmong(const std::vector<std::string>& names);

// Those of `models` whose name is `tag`, or has it as a word in either case: "Q4_K_M" is one of
// "x.q4_k_m.gguf", but "Q4_K" is not. Of a model that is there both whole and split, the whole.
std::vector<std::string> GgufModelsTagged(const std::vector<std::string>& models,
                                          const std::string& tag);

// Goes by the extension or else the first bytes, since caches store files under their hashes.
bool IsGgufFile(const std::filesystem::path& path);

}  // namespace nibble
