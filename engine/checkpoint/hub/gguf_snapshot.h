// Fetches one of the GGUF models of a repository, which usually has many: "owner/name:Q4_K_M".
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "engine/checkpoint/hub/hub.h"
#include "engine/checkpoint/hub/hub_cache.h"
#include "engine/checkpoint/hub/hub_client.h"

namespace nibble {

struct GgufChoice {
  std::string repository;
  std::string revision;
  std::string tag;  // A word of the file's name, or all of it.
};

// Each returns the model's first file, and throws as HubClient and HubCache do.

// Only if every part is there.
std::optional<std::filesystem::path> FindCachedGguf(const GgufChoice& choice,
                                                    const HubCache& cache);

std::filesystem::path FetchGguf(const GgufChoice& choice, HubClient& client, const HubCache& cache,
                                const ProgressCallback& progress);

// The files that it gives may end soon after their headers.
std::filesystem::path FetchGgufHeaders(const GgufChoice& choice, HubClient& client,
                                       const HubCache& cache);

// For a repository that was named without a tag: what to name instead, if it has GGUF files.
std::string SuggestGgufTags(const GgufChoice& choice, HubClient& client);

}  // namespace nibble
