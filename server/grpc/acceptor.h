// Accepts the connections of the gRPC port, up to a limit. gRPC 1.51's own listener has no limit,
// and stops for good the first time that the process is out of descriptors.
#pragma once

#include <poll.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace nibble {

class Acceptor {
 public:
  // These run on the acceptor's thread, and must not throw.
  struct Handlers {
    std::function<void(int listener, int connection)> adopt;  // It closes the connection in time.
    std::function<void()> note_refusal;                       // One past the limit was closed.
  };

  // Listens on every address of `host`. Throws Error(kUnavailable) if it can on none.
  Acceptor(const std::string& host, int port, size_t max_connections);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

  void Start(Handlers handlers);
  // Closes the port. The connections that were adopted stay open.
  void Stop();

  int port() const { return port_; }  // The one that was chosen, if it was given as 0.

 private:
  void Run(const Handlers& handlers);
  void Accept(int listener, const Handlers& handlers);
  bool HasRoom();

  const size_t max_connections_;
  int port_;
  std::vector<pollfd> watched_;  // The listening sockets, and last the event that stops the thread.
  std::set<int> adopted_;        // Descriptors, some of which may have been closed since.
  std::chrono::steady_clock::time_point next_recount_;
  std::thread thread_;
};

}  // namespace nibble
