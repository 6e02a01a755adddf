// The HTTP requests that we make of the hub, for one repository: which files it has, what one is,
// and its bytes.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "engine/base/error.h"
#include "engine/checkpoint/hub/hub.h"

namespace nibble {

// The hub could not be reached, refused, or answered wrongly.
class HubFault : public Error {
 public:
  HubFault(ErrorKind kind, const std::string& message, bool transient = false)
      : Error(kind, message), transient_(transient) {}

  // Whether asking again might work.
  bool transient() const { return transient_; }

 private:
  bool transient_;
};

// Spaces out the attempts at one request.
class Retries {
 public:
  // Waits before the next attempt, or throws `fault` if there should be none.
  void WaitOrThrow(const HubFault& fault) {
    if (!fault.transient() || ++failures_ == kMaxAttempts) throw fault;
    std::this_thread::sleep_for(std::chrono::milliseconds(100) * (1 << failures_));
  }

 private:
  static constexpr int kMaxAttempts = 4;
  int failures_ = 0;
};

struct RemoteFile {
  std::string name;
  bool exists = false;
  std::string commit;  // For an absent file, empty unless the hub itself vouches for the absence.
  std::string etag;    // Names the blob. From the hub itself, a SHA-256 or a git object's SHA-1.
  uint64_t size = 0;
};

struct RemoteListing {
  std::string commit;
  std::vector<std::string> names;  // Without any that would lead out of a folder.
};

class HubClient {
 public:
  struct Receiver {
    // Gets the bytes in order. They start at offset 0 if the server cannot resume.
    std::function<void(uint64_t offset, std::string_view bytes)> write;
    std::function<void()> tick;  // Called often, even when nothing arrives.
  };

  // An `impatient` client asks about a file once and briefly: there is a cached copy to use.
  HubClient(const HubOptions& options, std::string repository, bool impatient);

  // These throw HubFault, and pass on whatever the receiver throws.
  RemoteListing List(const std::string& revision);
  RemoteFile Describe(const std::string& revision, const std::string& name);
  void Download(const RemoteFile& file, uint64_t offset, const Receiver& receiver);

 private:
  struct Exchange;

  template <typename Ask>
  auto Persist(const Ask& ask);
  RemoteListing ListOnce(const std::string& revision);
  RemoteFile DescribeOnce(const std::string& revision, const std::string& name);
  void Prepare(const std::string& revision, const std::string& name, Exchange& exchange);
  void PrepareUrl(const std::string& url, Exchange& exchange);
  void LimitTime();
  void Perform(Exchange& exchange);
  [[noreturn]] void ThrowRefusal(const Exchange& exchange) const;

  const HubOptions& options_;
  std::string repository_;
  bool impatient_;
  std::unique_ptr<void, void (*)(void*)> curl_;  // One handle, so that connections are reused.
};

}  // namespace nibble
