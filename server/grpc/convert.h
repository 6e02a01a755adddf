// Between the protobuf messages and the service's own types.
#pragma once

#include <grpcpp/support/status.h>

#include <exception>

#include "nibble/v1/inference.pb.h"
#include "server/service/reply.h"
#include "server/service/request.h"
#include "server/service/service.h"

namespace nibble {

// These two throw Error(kInvalidArgument) if there is no prompt. The service checks the rest.
GenerateRequest FromProto(const v1::GenerateRequest& message);
Prompt FromProto(const v1::TokenizeRequest& message);

void ToProto(const Choice& choice, const Service& service, v1::Choice& message);
void ToProto(const Usage& usage, v1::Usage& message);
void ToProto(const ModelInfo& model, v1::ModelInfo& message);

grpc::Status ToStatus(const std::exception& failure);

// Runs `work`, and returns the status of whatever it throws.
template <typename Work>
grpc::Status StatusOf(const Work& work) {
  try {
    work();
    return grpc::Status::OK;
  } catch (const std::exception& failure) {
    return ToStatus(failure);
  }
}

}  // namespace nibble
