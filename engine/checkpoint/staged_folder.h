// A folder that is filled under another name, and appears whole or not at all.
#pragma once

#include <filesystem>

namespace nibble {

// Failures throw Error and name the folder.
class StagedFolder {
 public:
  // Makes "<destination>.partial-<number>", and any parents.
  explicit StagedFolder(const std::filesystem::path& destination);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();  // Removes what was not published.

  // Throws unless there is nothing at `destination`, or an empty folder that can be replaced.
  static void CheckFree(const std::filesystem::path& destination);

  const std::filesystem::path& path() const { return path_; }

  // Flushes every file to the disk, and renames the folder. If the destination was taken meanwhile,
  // the folder keeps its own name, which the error gives: it may have taken hours to fill.
  void Publish();

 private:
  std::filesystem::path destination_;
  std::filesystem::path path_;
  bool whole_ = false;
};

// A file's bytes, or a folder's names. Throws as RefuseWrite does.
void FlushToDisk(const std::filesystem::path& path);

// Throws Error(kUnavailable): "cannot write <path>: <what the errno value means>".
[[noreturn]] void RefuseWrite(const std::filesystem::path& path, int cause);

}  // namespace nibble
