// The gRPC listener: the API of proto/nibble/v1 over a Service, with standard health checking and
// reflection.
#pragma once

#include <chrono>
#include <memory>
#include <string>

namespace nibble {

class Service;

struct GrpcOptions {
  std::string host = "127.0.0.1";
  int port = 50051;  // 0 takes any free port.
  int max_request_bytes = 32 << 20;
  std::chrono::milliseconds write_timeout = std::chrono::seconds(30);  // With nothing accepted.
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
