// The gRPC listener: the API of proto/nibble/v1 over a Service, with standard health checking and
// reflection.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "server/service/tls_identity.h"

namespace nibble {

class Service;

struct GrpcOptions {
  std::string host = "127.0.0.1";
  int port = 50051;  // 0 takes any free port.
  std::optional<TlsIdentity> tls;

  // Open at once, over all connections, of which there may be kMaxSurplusConnections more.
  size_t max_calls = 16384;
  int max_request_bytes = 32 << 20;
  size_t max_held_request_bytes = size_t{1} << 30;  // Of all that wait for a worker.
  std::chrono::milliseconds read_timeout = std::chrono::minutes(5);  // 32 MiB at 1 Mbit/s.
  // A call is cancelled if its client accepts nothing for between one and two of these.
  std::chrono::milliseconds write_timeout = std::chrono::seconds(30);
  std::chrono::milliseconds ping_interval = std::chrono::seconds(30);
};

class GrpcServer {
 public:
  // Starts serving. `service` must outlive this. Throws Error(kUnavailable) if it cannot listen.
  GrpcServer(Service& service, const GrpcOptions& options);

  // Cancels the calls that are still open, so drain the service first.
  ~GrpcServer();

  int port() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
