// A connection to the server under test, which runs many streams on the caller's thread.
#pragma once

#include <memory>
#include <string>

#include "server/bench/prompts.h"
#include "server/bench/trace.h"
#include "server/service/client_access.h"

namespace nibble::bench {

constexpr int kConnectSeconds = 10;

// What every request of a test has in common.
struct RequestOptions {
  std::string model;
  double temperature = 0;
  double top_p = 1;
  bool ignore_eos = false;
  std::string extra_body;  // A JSON object, merged into each HTTP request; or empty.
};

class Client {
 public:
  virtual ~Client() = default;

  // The first model that the server lists. Throws Error(kUnavailable).
  virtual std::string FindModel() = 0;

  // Starts a stream, which fills `trace` until it ends or is cancelled.
  virtual void Send(const Prompt& prompt, const RequestOptions& options, Trace& trace) = 0;

  // Handles what has arrived, waiting for it until `deadline` at most.
  virtual void Poll(double deadline) = 0;

  virtual int NumOpen() const = 0;

  // Drops the open streams, whose traces stay open.
  virtual void CancelAll() = 0;
};

// For any OpenAI-style server. `url` may end in /v1.
std::unique_ptr<Client> MakeHttpClient(const std::string& url, const ClientAccess& access);

// For nibble's gRPC API at "host:port".
std::unique_ptr<Client> MakeGrpcClient(const std::string& address, const ClientAccess& access);

}  // namespace nibble::bench
