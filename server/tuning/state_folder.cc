#include "server/tuning/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "engine/base/error.h"
#include "engine/checkpoint/staged_folder.h"
#include "server/service/random_id.h"

namespace nibble::tuning {
namespace {

namespace fs = std::filesystem;

struct ShelfNames {
  const char* folder;
  std::string_view prefix;
};

constexpr Shelf kShelves[] = {Shelf::kUploads, Shelf::kModels, Shelf::kTrainers};
constexpr size_t kIdDigits = 24;

ShelfNames NamesOf(Shelf shelf) {
  constexpr ShelfNames kNames[] = {
      {"files", "file-"}, {"models", "ftckpt_"}, {"trainers", "ftjob-"}};
  return kNames[static_cast<int>(shelf)];
}

// The names that begin with an id. Anything else there is not ours, and is never touched.
std::vector<std::string> ListShelf(const fs::path& root, Shelf shelf) {
  const std::string_view prefix = NamesOf(shelf).prefix;
  std::vector<std::string> names;
  std::error_code failure;
  for (fs::directory_iterator entry(root / NamesOf(shelf).folder, failure);
       !failure && entry != fs::directory_iterator(); entry.increment(failure)) {
    std::string name = entry->path().filename();
    const size_t id_end =
        std::min(name.find_first_not_of("0123456789abcdef", prefix.size()), name.size());
    if (name.starts_with(prefix) && id_end == prefix.size() + kIdDigits) {
      names.push_back(std::move(name));
    }
  }
  return names;
}

[[noreturn]] void RefuseStateFolder(const fs::path& root, const std::error_code& cause) {
  throw Error(ErrorKind::kUnavailable, "cannot keep fine-tuning's state in " + root.string() +
                                           ": " + cause.message() + "; name another --state-dir");
}

fs::path MakeStateFolder(const fs::path& path) {
  std::error_code failure;
  const bool is_new = fs::create_directories(path, failure);
  if (failure) RefuseStateFolder(path, failure);
  fs::path root = fs::canonical(path);
  if (is_new) {
    fs::permissions(root, fs::perms::owner_all, failure);  // Some mounts have no permissions.
    FlushToDisk(root.parent_path());
  }
  return root;
}

}  // namespace

std::string NewId(Shelf shelf) { return std::string(NamesOf(shelf).prefix) + RandomId(); }

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

StateFolder::StateFolder(const fs::path& root)
    : root_(MakeStateFolder(root)),
      lock_(open((root_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (lock_.number() >= 0 && flock(lock_.number(), LOCK_EX | LOCK_NB) == 0) return;
  if (errno != EWOULDBLOCK) RefuseStateFolder(root_, {errno, std::generic_category()});
  throw Error(ErrorKind::kUnavailable,
              "another server is using " + root_.string() + "; give each its own --state-dir");
}

fs::path StateFolder::PathOf(Shelf shelf, const std::string& id) const {
  return root_ / NamesOf(shelf).folder / id;
}

void StateFolder::MakeShelves() const {
  for (const Shelf shelf : kShelves) {
    std::error_code failure;
    fs::create_directory(root_ / NamesOf(shelf).folder, failure);
    if (failure) RefuseStateFolder(root_, failure);
  }
  FlushToDisk(root_);
}

bool StateFolder::HoldsAnything() const {
  return std::any_of(std::begin(kShelves), std::end(kShelves),
                     [this](Shelf shelf) { return !ListShelf(root_, shelf).empty(); });
}

int64_t StateFolder::SizeOf(Shelf shelf, const std::string& id) const {
  std::error_code absent;
  const uintmax_t bytes = fs::file_size(PathOf(shelf, id), absent);
  return absent ? 0 : static_cast<int64_t>(bytes);
}

void StateFolder::WriteUpload(const std::string& id, std::string_view bytes) const {
  const fs::path path = PathOf(Shelf::kUploads, id);
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() < 0) RefuseWrite(path, errno);
  try {
    while (!bytes.empty()) {
      const ssize_t written = write(file.number(), bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) RefuseWrite(path, errno);
      if (written > 0) bytes.remove_prefix(written);
    }
    if (fsync(file.number()) != 0) RefuseWrite(path, errno);
    Flush(Shelf::kUploads);
  } catch (const Error&) {
    Remove(Shelf::kUploads, id);
    throw;
  }
}

void StateFolder::Flush(Shelf shelf) const { FlushToDisk(root_ / NamesOf(shelf).folder); }

void StateFolder::Remove(Shelf shelf, const std::string& id) const {
  std::error_code ignored;
  fs::remove_all(PathOf(shelf, id), ignored);
}

void StateFolder::Sweep(Shelf shelf, const std::set<std::string>& kept) const {
  for (const std::string& name : ListShelf(root_, shelf)) {
    if (!kept.contains(name)) Remove(shelf, name);
  }
}

}  // namespace nibble::tuning
