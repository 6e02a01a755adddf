#include "engine/checkpoint/hub/hub_cache.h"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "engine/checkpoint/hub/hub_names.h"

namespace nibble {
namespace {

// Makes `path` under another name and renames it, so that other processes see it whole or not at
// all.
template <typename Make>
void PublishAtomically(const std::filesystem::path& path, const Make& make) {
  std::filesystem::create_directories(path.parent_path());
  const std::filesystem::path draft = path.string() + "." + std::to_string(std::random_device()());
  make(draft);
  std::filesystem::rename(draft, path);
}

void PublishText(const std::filesystem::path& path, const std::string& text) {
  PublishAtomically(path, [&](const std::filesystem::path& draft) {
    std::ofstream file(draft);
    if (!(file << text).flush()) throw std::system_error(errno, std::generic_category(), draft);
  });
}

bool IsReachableFile(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

}  // namespace

HubCache::HubCache(const std::filesystem::path& cache, const std::string& repository) {
  std::string name = "models--" + repository;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  folder_ = cache / name;
}

std::optional<std::string> HubCache::CommitOf(const std::string& revision) const {
  if (IsCommitHash(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  if (!IsCommitHash(commit)) return std::nullopt;
  return commit;
}

std::filesystem::path HubCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

std::filesystem::path HubCache::Blob(const std::string& etag) const {
  return folder_ / "blobs" / etag;
}

std::filesystem::path HubCache::BlobLock(const std::string& etag) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (etag + ".lock");
}

std::filesystem::path HubCache::Beginning(const std::string& commit,
                                          const std::string& name) const {
  return folder_ / ".beginnings" / commit / name;
}

bool HubCache::Has(const std::string& commit, const std::string& name) const {
  return IsReachableFile(Snapshot(commit) / name);
}

bool HubCache::IsKnownAbsent(const std::string& commit, const std::string& name) const {
  return IsReachableFile(folder_ / ".no_exist" / commit / name);
}

bool HubCache::IsWritable() const { return access(folder_.c_str(), W_OK) == 0; }

void HubCache::SetCommit(const std::string& revision, const std::string& commit) const {
  if (!IsCommitHash(revision) && CommitOf(revision) != commit) {
    PublishText(folder_ / "refs" / revision, commit);
  }
}

void HubCache::Link(const std::string& commit, const std::string& name,
                    const std::string& etag) const {
  const std::filesystem::path link = Snapshot(commit) / name;
  PublishAtomically(link, [&](const std::filesystem::path& draft) {
    std::filesystem::create_symlink(Blob(etag).lexically_relative(link.parent_path()), draft);
  });
}

void HubCache::SetBeginning(const std::string& commit, const std::string& name,
                            const std::string& bytes) const {
  PublishText(Beginning(commit, name), bytes);
}

void HubCache::MarkAbsent(const std::string& commit, const std::string& name) const {
  PublishText(folder_ / ".no_exist" / commit / name, "");
}

}  // namespace nibble
