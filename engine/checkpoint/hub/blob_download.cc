#include "engine/checkpoint/hub/blob_download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <memory>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "engine/checkpoint/hub/hub_names.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kProgressInterval{100};

// A file of the cache, open for reading and appending. Closing it releases its lock.
class CacheFile {
 public:
  explicit CacheFile(const std::filesystem::path& path) : path_(path) {
    std::filesystem::create_directories(path.parent_path());
    descriptor_ = Checked(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  }
  CacheFile(const CacheFile&) = delete;
  CacheFile& operator=(const CacheFile&) = delete;
  ~CacheFile() { close(descriptor_); }

  bool TryLock() const {
    const int result = flock(descriptor_, LOCK_EX | LOCK_NB);
    return (result == 0 || errno != EWOULDBLOCK) && Checked(result) == 0;
  }

  std::string_view Read(std::vector<char>& buffer) const {
    const ssize_t size = Checked(read(descriptor_, buffer.data(), buffer.size()));
    return {buffer.data(), static_cast<size_t>(size)};
  }

  void Append(std::string_view bytes) const {
    while (!bytes.empty()) {
      bytes.remove_prefix(Checked(write(descriptor_, bytes.data(), bytes.size())));
    }
  }

  void Clear() const { Checked(ftruncate(descriptor_, 0)); }

  void PublishAs(const std::filesystem::path& path) const {
    Checked(fdatasync(descriptor_));
    std::filesystem::rename(path_, path);
  }

 private:
  template <typename Result>
  Result Checked(Result result) const {
    if (result < 0) throw std::system_error(errno, std::generic_category(), path_);
    return result;
  }

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// The start of a blob on disk, and its running checksum.
class PartialBlob {
 public:
  PartialBlob(const std::filesystem::path& path, const RemoteFile& remote)
      : file_(path), remote_(remote) {
    StartDigest();
    std::vector<char> buffer(size_t{1} << 20);
    for (auto bytes = file_.Read(buffer); !bytes.empty(); bytes = file_.Read(buffer)) Count(bytes);
  }

  uint64_t size() const { return size_; }
  const CacheFile& file() const { return file_; }

  void Clear() {
    file_.Clear();
    size_ = 0;
    StartDigest();
  }

  void Write(uint64_t offset, std::string_view bytes) {
    if (offset != size_) Clear();
    if (size_ + bytes.size() > remote_.size) {
      Clear();
      throw HubFault(ErrorKind::kUnavailable, remote_.name + " is longer than the hub said");
    }
    file_.Append(bytes);
    Count(bytes);
  }

  // Ends the checksum. A mirror's ETag may be no checksum at all, which leaves just the size.
  bool IsIntact() {
    if (size_ != remote_.size) return false;
    if (!IsHexadecimal(remote_.etag, 40) && !IsHexadecimal(remote_.etag, 64)) return true;
    std::array<uint8_t, EVP_MAX_MD_SIZE> digest{};
    unsigned length = 0;
    EVP_DigestFinal_ex(digest_.get(), digest.data(), &length);
    constexpr std::string_view kDigits = "0123456789abcdef";
    std::string text;
    for (unsigned i = 0; i < length; ++i) {
      text += {kDigits[digest[i] >> 4], kDigits[digest[i] & 15]};
    }
    return text == remote_.etag;
  }

 private:
  // A small file is named as git names it, by the SHA-1 of a header and its bytes.
  void StartDigest() {
    const bool is_git_object = remote_.etag.size() == 40;
    EVP_DigestInit_ex(digest_.get(), is_git_object ? EVP_sha1() : EVP_sha256(), nullptr);
    const std::string header = "blob " + std::to_string(remote_.size) + '\0';
    if (is_git_object) EVP_DigestUpdate(digest_.get(), header.data(), header.size());
  }

  void Count(std::string_view bytes) {
    EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
    size_ += bytes.size();
  }

  CacheFile file_;
  const RemoteFile& remote_;
  uint64_t size_ = 0;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> digest_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

class ProgressReporter {
 public:
  ProgressReporter(const RemoteFile& file, const ProgressCallback& callback)
      : file_(file), callback_(callback) {}

  void Update(uint64_t done_bytes) {
    const auto now = std::chrono::steady_clock::now();
    if (!callback_ || now < next_ || done_bytes >= file_.size) return;
    next_ = now + kProgressInterval;
    callback_({file_.name, done_bytes, file_.size});
  }

  void Finish() const {
    if (callback_) callback_({file_.name, file_.size, file_.size});
  }

 private:
  const RemoteFile& file_;
  const ProgressCallback& callback_;
  std::chrono::steady_clock::time_point next_;
};

void RequireDiskSpace(const std::filesystem::path& folder, const RemoteFile& file, uint64_t have) {
  const uint64_t needed = file.size - std::min(have, file.size);
  if (needed <= std::filesystem::space(folder).available) return;
  throw std::system_error(ENOSPC, std::generic_category(),
                          file.name + " needs " + std::to_string(needed >> 20) + " MiB more");
}

// Only attempts that get no further than the ones before count against the limit, so a large file
// survives any number of broken connections.
void ReceiveRest(HubClient& client, const RemoteFile& file, PartialBlob& partial,
                 ProgressReporter& reporter) {
  const HubClient::Receiver receiver{
      .write = [&](uint64_t offset, std::string_view bytes) { partial.Write(offset, bytes); },
      .tick = [&] { reporter.Update(partial.size()); }};
  uint64_t furthest = partial.size();
  for (Retries retries; partial.size() < file.size;) {
    try {
      client.Download(file, partial.size(), receiver);
      if (partial.size() == file.size) return;
      throw HubFault(ErrorKind::kUnavailable, "the download of " + file.name + " ended early",
                     /*transient=*/true);
    } catch (const HubFault& fault) {
      if (partial.size() > furthest) retries = {};
      furthest = std::max(furthest, partial.size());
      retries.WaitOrThrow(fault);
    }
  }
}

void ReceiveVerified(HubClient& client, const RemoteFile& file, PartialBlob& partial,
                     ProgressReporter& reporter) {
  const bool resumed = partial.size() > 0;
  ReceiveRest(client, file, partial, reporter);
  if (partial.IsIntact()) return;
  partial.Clear();
  if (!resumed) {
    throw HubFault(ErrorKind::kUnavailable,
                   file.name + " arrived with the wrong checksum and was discarded; try again");
  }
  ReceiveVerified(client, file, partial, reporter);  // The part from before may be what was wrong.
}

}  // namespace

void DownloadBlob(HubClient& client, const HubCache& cache, const RemoteFile& file,
                  const ProgressCallback& progress) {
  const std::filesystem::path blob = cache.Blob(file.etag);
  const std::filesystem::path incomplete = blob.string() + ".incomplete";
  if (std::filesystem::exists(blob)) return;

  ProgressReporter reporter(file, progress);
  const CacheFile lock(cache.BlobLock(file.etag));
  while (!lock.TryLock()) {
    std::error_code missing;
    const uint64_t size = std::filesystem::file_size(incomplete, missing);
    reporter.Update(missing ? 0 : size);
    std::this_thread::sleep_for(kProgressInterval);
  }
  if (!std::filesystem::exists(blob)) {
    PartialBlob partial(incomplete, file);
    RequireDiskSpace(blob.parent_path(), file, partial.size());
    ReceiveVerified(client, file, partial, reporter);
    partial.file().PublishAs(blob);
  }
  reporter.Finish();
}

}  // namespace nibble
