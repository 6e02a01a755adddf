// One call of Generate or GenerateStream, from its request to its status. No call holds a thread.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <chrono>

#include "nibble/v1/inference.pb.h"
#include "server/grpc/task_loop.h"
#include "server/service/service.h"

namespace nibble {

// What a call works with. All of it outlives the call.
struct CallSetting {
  Service& service;
  TaskLoop& loop;
  grpc::CallbackServerContext& context;
  const v1::GenerateRequest& request;
};

// The reactors free themselves when gRPC has done with them.
grpc::ServerUnaryReactor* StartUnaryCall(const CallSetting& setting,
                                         v1::GenerateResponse& response);

// A stream is cancelled if its client accepts nothing for between one and two `write_timeout`s.
grpc::ServerWriteReactor<v1::GenerateResponse>* StartStreamCall(
    const CallSetting& setting, std::chrono::milliseconds write_timeout);

}  // namespace nibble
