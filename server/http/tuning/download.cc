#include "server/http/tuning/download.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "server/tuning/state_folder.h"

namespace nibble::http {
namespace {

constexpr size_t kDownloadPieceBytes = size_t{1} << 20;

// RFC 8187's form, in which no byte of the name can mean anything to a header's reader.
std::string AttachmentHeader(std::string_view filename) {
  constexpr char kDigits[] = "0123456789ABCDEF";
  std::string value = "attachment; filename*=UTF-8''";
  for (const unsigned char c : filename) {
    const bool is_plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
                          (c >= '0' && c <= '9') || c == '.' || c == '_' || c == '-';
    value += is_plain ? std::string(1, static_cast<char>(c))
                      : std::string{'%', kDigits[c / 16], kDigits[c % 16]};
  }
  return value;
}

// Shared with the task that reads the next piece, which may outlast the response.
struct OpenDownload {
  explicit OpenDownload(int descriptor) : file(descriptor) {}

  const tuning::Descriptor file;
  std::mutex mutex;
  std::optional<std::string> piece;  // Empty if it could not be read.
};

class DownloadResponder final : public Responder {
 public:
  DownloadResponder(Executor disk, std::shared_ptr<OpenDownload> open, ResponseHead head,
                    size_t num_bytes)
      : disk_(std::move(disk)),
        open_(std::move(open)),
        head_(std::move(head)),
        num_left_(num_bytes) {}

  void Poll(Output& output, const Waker& wake) override {
    if (head_) {
      output.head = std::exchange(head_, std::nullopt);
      return ReadAhead(wake);
    }
    std::unique_lock lock(open_->mutex);
    std::optional<std::string> piece = std::exchange(open_->piece, std::nullopt);
    lock.unlock();
    if (!piece) return;
    // This closes the connection, and the client sees that bytes are missing.
    if (piece->empty() && num_left_ > 0) throw Error(ErrorKind::kInternal, "a read failed");
    num_left_ -= piece->size();
    output.body = std::move(*piece);
    output.done = num_left_ == 0;
    if (!output.done) ReadAhead(wake);
  }

 private:
  void ReadAhead(const Waker& wake) {
    disk_([open = open_, size = std::min(num_left_, kDownloadPieceBytes), wake] {
      std::string piece(size, '\0');
      ssize_t num_read = 0;
      do {
        num_read = read(open->file.number(), piece.data(), size);
      } while (num_read < 0 && errno == EINTR);
      piece.resize(std::max<ssize_t>(num_read, 0));
      const std::lock_guard lock(open->mutex);
      open->piece = std::move(piece);
      wake();
    });
  }

  const Executor disk_;
  const std::shared_ptr<OpenDownload> open_;
  std::optional<ResponseHead> head_;
  size_t num_left_;
};

}  // namespace

std::unique_ptr<Responder> Download(const Call& call, const std::filesystem::path& path,
                                    std::string_view filename) {
  auto opened = std::make_shared<OpenDownload>(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat facts = {};
  if (opened->file.number() < 0 || fstat(opened->file.number(), &facts) != 0) {
    const int cause = errno;
    throw Error(cause == ENOENT ? ErrorKind::kNotFound : ErrorKind::kInternal,
                "cannot read " + path.string() + ": " + std::strerror(cause));
  }
  const auto size = static_cast<size_t>(facts.st_size);
  ResponseHead head = {.headers = {{"Content-Type", "application/octet-stream"},
                                   {"Content-Disposition", AttachmentHeader(filename)},
                                   {"X-Content-Type-Options", "nosniff"}},
                       .content_length = size};
  return std::make_unique<DownloadResponder>(call.disk, std::move(opened), std::move(head),
                                             call.request.method == "HEAD" ? 0 : size);
}

}  // namespace nibble::http
