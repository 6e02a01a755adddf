#include "engine/checkpoint/staged_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <system_error>

#include "engine/base/error.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// Absolute, with links followed and no separator at the end.
fs::path ResolveDestination(const fs::path& destination) {
  std::error_code failure;
  const fs::path path = fs::weakly_canonical(fs::current_path() / destination, failure);
  if (failure) RefuseWrite(destination, failure.value());
  return path.has_filename() ? path : path.parent_path();
}

bool IsMountPoint(const fs::path& folder) {
  struct statx facts = {};
  return statx(AT_FDCWD, folder.c_str(), 0, 0, &facts) == 0 &&
         (facts.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

}  // namespace

void FlushToDisk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) RefuseWrite(path, errno);
  const int cause = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // Some file systems cannot flush a folder.
  if (cause != 0 && cause != EINVAL) RefuseWrite(path, cause);
}

void RefuseWrite(const fs::path& path, int cause) {
  throw Error(ErrorKind::kUnavailable,
              "cannot write " + path.string() + ": " + std::strerror(cause));
}

void StagedFolder::CheckFree(const fs::path& destination) {
  const fs::path path = ResolveDestination(destination);
  if (!fs::exists(fs::symlink_status(path))) return;
  if (!fs::is_directory(path) || !fs::is_empty(path)) {
    throw Error(ErrorKind::kInvalidArgument,
                destination.string() + " already exists; remove it, or name a new folder");
  }
  if (IsMountPoint(path) || fs::equivalent(path, ".")) {
    throw Error(ErrorKind::kInvalidArgument,
                destination.string() +
                    " is the current folder or a mount point, which cannot be replaced; name a new "
                    "folder inside it");
  }
}

StagedFolder::StagedFolder(const fs::path& destination)
    : destination_(ResolveDestination(destination)) {
  CheckFree(destination);
  std::error_code failure;
  fs::create_directories(destination_.parent_path(), failure);
  if (failure) RefuseWrite(destination, failure.value());
  // Not mkdtemp, whose folder only its owner could read.
  for (int number = getpid();; ++number) {
    path_ = destination_.string() + ".partial-" + std::to_string(number);
    if (mkdir(path_.c_str(), 0777) == 0) return;
    if (errno != EEXIST) RefuseWrite(destination, errno);
  }
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (!whole_) fs::remove_all(path_, ignored);
}

void StagedFolder::Publish() {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    FlushToDisk(entry.path());
  }
  FlushToDisk(path_);
  whole_ = true;
  // A rename replaces an empty folder, and nothing else.
  std::error_code failure;
  fs::rename(path_, destination_, failure);
  if (failure) {
    throw Error(ErrorKind::kUnavailable, "cannot make " + destination_.string() + ": " +
                                             failure.message() + "; the finished model is in " +
                                             path_.string());
  }
}

}  // namespace nibble
