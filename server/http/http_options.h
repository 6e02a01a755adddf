// Where the HTTP server listens, whom it answers, and its limits.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "server/service/tls_identity.h"

namespace nibble {

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;      // 0 takes a free one.
  int num_threads = 0;  // 0: one for every four cores, from 1 to 4.
  std::optional<TlsIdentity> tls;

  // Names that the Host header may carry besides localhost and IP addresses; "*" is any. It is
  // checked when listening on loopback, or when this list is not empty.
  std::vector<std::string> allowed_hosts;
  // Origins whose web pages may call us, such as "https://chat.example.com"; "*" is any.
  std::vector<std::string> allowed_origins;

  size_t max_connections = 16384;
  size_t max_header_bytes = size_t{32} << 10;
  size_t max_body_bytes = size_t{32} << 20;
  size_t max_upload_bytes = size_t{256} << 20;   // The body of a route that takes a file.
  size_t max_held_body_bytes = size_t{1} << 30;  // Of all bodies that arrive or wait for a worker.
  // For a request's headers, idle time before them included. It outlasts the 60 s for which load
  // balancers keep idle connections, so that they close first.
  std::chrono::milliseconds header_timeout = std::chrono::seconds(75);
  std::chrono::milliseconds body_timeout = std::chrono::seconds(60);   // More for a large one.
  std::chrono::milliseconds write_timeout = std::chrono::seconds(30);  // With no byte accepted.
  std::chrono::milliseconds keep_alive_interval = std::chrono::seconds(10);  // In a silent stream.
};

}  // namespace nibble
