#include "engine/checkpoint/hub/gguf_snapshot.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <system_error>
#include <vector>

#include "engine/base/gguf_names.h"
#include "engine/checkpoint/hub/blob_download.h"

namespace nibble {
namespace {

// The largest vocabularies take half of this. Only the first part holds one.
constexpr size_t kFirstGgufHeaderBytes = 24 << 20;
constexpr size_t kLaterGgufHeaderBytes = 1 << 20;

std::string ChooseGguf(const GgufChoice& choice, const RemoteListing& listing) {
  const std::vector<std::string> models = GgufModelsAmong(listing.names);
  const std::vector<std::string> tagged = GgufModelsTagged(models, choice.tag);
  if (tagged.size() == 1) return tagged[0];
  if (models.empty()) {
    throw HubFault(ErrorKind::kNotFound,
                   choice.repository + " has no GGUF files; name it without :" + choice.tag);
  }
  throw HubFault(tagged.empty() ? ErrorKind::kNotFound : ErrorKind::kInvalidArgument,
                 fmt::format("{} has {} for {}; after the colon, name one of {}", choice.repository,
                             tagged.empty() ? "no GGUF file" : "several GGUF files", choice.tag,
                             fmt::join(tagged.empty() ? models : tagged, ", ")));
}

RemoteFile DescribeGgufPart(const GgufChoice& choice, HubClient& client, const std::string& commit,
                            const std::string& name) {
  RemoteFile file = client.Describe(commit, name);
  if (file.exists) return file;
  throw HubFault(ErrorKind::kBadModel, choice.repository + " cannot be served: it has no " + name);
}

bool HasAllGgufParts(const HubCache& cache, const std::string& commit, const std::string& name) {
  const std::vector<std::string> parts = GgufParts(name);
  return std::all_of(parts.begin(), parts.end(),
                     [&](const std::string& part) { return cache.Has(commit, part); });
}

std::string DownloadBeginning(HubClient& client, const RemoteFile& file, size_t size) {
  struct Enough {};
  std::string bytes;
  const auto append = [&](uint64_t /*offset*/, std::string_view more) {
    if (bytes.append(more).size() >= size) throw Enough();
  };
  try {
    client.Download(file, 0, {append, [] {}});
  } catch (const Enough&) {
    bytes.resize(size);
  }
  return bytes;
}

}  // namespace

std::optional<std::filesystem::path> FindCachedGguf(const GgufChoice& choice,
                                                    const HubCache& cache) {
  const std::optional<std::string> commit = cache.CommitOf(choice.revision);
  if (!commit) return std::nullopt;
  const std::filesystem::path snapshot = cache.Snapshot(*commit);
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(snapshot, ignored)) {
    names.push_back(entry.path().lexically_relative(snapshot));
  }
  const std::vector<std::string> tagged = GgufModelsTagged(GgufModelsAmong(names), choice.tag);
  if (tagged.size() != 1 || !HasAllGgufParts(cache, *commit, tagged[0])) return std::nullopt;
  return snapshot / tagged[0];
}

std::filesystem::path FetchGguf(const GgufChoice& choice, HubClient& client, const HubCache& cache,
                                const ProgressCallback& progress) {
  const RemoteListing listing = client.List(choice.revision);
  const std::string name = ChooseGguf(choice, listing);
  for (const std::string& part : GgufParts(name)) {
    if (cache.Has(listing.commit, part)) continue;
    const RemoteFile file = DescribeGgufPart(choice, client, listing.commit, part);
    DownloadBlob(client, cache, file, progress);
    cache.Link(listing.commit, part, file.etag);
  }
  cache.SetCommit(choice.revision, listing.commit);
  return cache.Snapshot(listing.commit) / name;
}

std::filesystem::path FetchGgufHeaders(const GgufChoice& choice, HubClient& client,
                                       const HubCache& cache) {
  const RemoteListing listing = client.List(choice.revision);
  const std::string name = ChooseGguf(choice, listing);
  if (HasAllGgufParts(cache, listing.commit, name)) return cache.Snapshot(listing.commit) / name;
  for (const std::string& part : GgufParts(name)) {
    if (std::filesystem::exists(cache.Beginning(listing.commit, part))) continue;
    const RemoteFile file = DescribeGgufPart(choice, client, listing.commit, part);
    const size_t size = part == name ? kFirstGgufHeaderBytes : kLaterGgufHeaderBytes;
    cache.SetBeginning(listing.commit, part, DownloadBeginning(client, file, size));
  }
  return cache.Beginning(listing.commit, name);
}

std::string SuggestGgufTags(const GgufChoice& choice, HubClient& client) {
  std::vector<std::string> models;
  try {
    models = GgufModelsAmong(client.List(choice.revision).names);
  } catch (const HubFault&) {
    return "";  // Not every mirror lists files, and this is only advice.
  }
  if (models.empty()) return "";
  return fmt::format("; choose a GGUF file by its type, as in {}:Q4_K_M (it has {})",
                     choice.repository, fmt::join(models, ", "));
}

}  // namespace nibble
