// One repository's part of the hub cache. Names must have passed the checks of hub_names.h, and
// a failure to write throws std::system_error.
//
//   models--OWNER--NAME/refs/REVISION            holds a commit
//                       snapshots/COMMIT/FILE    a symbolic link to a blob
//                       .no_exist/COMMIT/FILE    empty: the commit has no such file
//                       blobs/ETAG
//                       .beginnings/COMMIT/FILE  the first bytes of a file; ours alone
//   .locks/models--OWNER--NAME/ETAG.lock         held while the blob is downloaded
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace nibble {

class HubCache {
 public:
  HubCache(const std::filesystem::path& cache, const std::string& repository);

  std::optional<std::string> CommitOf(const std::string& revision) const;
  std::filesystem::path Snapshot(const std::string& commit) const;
  std::filesystem::path Blob(const std::string& etag) const;
  std::filesystem::path BlobLock(const std::string& etag) const;
  std::filesystem::path Beginning(const std::string& commit, const std::string& name) const;
  bool Has(const std::string& commit, const std::string& name) const;
  bool IsKnownAbsent(const std::string& commit, const std::string& name) const;
  bool IsWritable() const;

  void SetCommit(const std::string& revision, const std::string& commit) const;
  void Link(const std::string& commit, const std::string& name, const std::string& etag) const;
  void SetBeginning(const std::string& commit, const std::string& name,
                    const std::string& bytes) const;
  void MarkAbsent(const std::string& commit, const std::string& name) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace nibble
