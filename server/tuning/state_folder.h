// The folder of --state-dir: where everything lies in it, and the lock that keeps it to one server.
//
// Every name in it is an id of ours. A file is on the disk before the record that names it, and is
// removed after that record, so a crash can only leave files without records, which Sweep removes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>

namespace nibble::tuning {

// Each has a subfolder, and a beginning that all of its ids share.
enum class Shelf {
  kUploads,   // A file each.
  kModels,    // A PEFT folder for each checkpoint.
  kTrainers,  // For each unfinished job, the file from which it resumes.
};

std::string NewId(Shelf shelf);

// Closes a file when it ends.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_;
};

// Failures throw Error and name the path.
class StateFolder {
 public:
  // Makes the folder, for its owner alone, if there is none. Throws if another process has it.
  explicit StateFolder(const std::filesystem::path& root);

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path database() const { return root_ / "nibble.db"; }
  std::filesystem::path PathOf(Shelf shelf, const std::string& id) const;

  void MakeShelves() const;
  bool HoldsAnything() const;
  int64_t SizeOf(Shelf shelf, const std::string& id) const;  // 0 if there is no such file.

  // The file is on the disk when this returns, and gone if it throws.
  void WriteUpload(const std::string& id, std::string_view bytes) const;
  void Flush(Shelf shelf) const;  // Its list of names.

  // These two never throw: what they cannot remove is left for the next start.
  void Remove(Shelf shelf, const std::string& id) const;
  void Sweep(Shelf shelf, const std::set<std::string>& kept) const;

 private:
  const std::filesystem::path root_;
  const Descriptor lock_;
};

}  // namespace nibble::tuning
