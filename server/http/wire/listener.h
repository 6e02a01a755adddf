// Accepts HTTP/1.1 connections and spreads them over a few threads, each with an event loop.
#pragma once

#include <memory>

#include "server/http/http_options.h"
#include "server/http/wire/message.h"

namespace nibble::http {

class Listener {
 public:
  // Throws Error(kUnavailable) if it cannot listen.
  explicit Listener(const HttpOptions& options);
  // Closes every connection and waits for the threads.
  ~Listener();

  // Starts answering, and returns. `handler` must outlive this.
  void Serve(const Handler& handler);

  int port() const;
  bool is_loopback() const;

 private:
  class Loops;
  std::unique_ptr<Loops> loops_;
};

}  // namespace nibble::http
