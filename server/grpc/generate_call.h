// The calls of Generate and GenerateStream.
#pragma once

#include <memory>

#include "nibble/v1/inference.pb.h"
#include "server/grpc/call.h"

namespace nibble {

using GenerateRpc = RpcCall<v1::GenerateRequest, v1::GenerateResponse>;

std::unique_ptr<GenerateRpc> MakeUnaryCall(const CallSetting& setting);
std::unique_ptr<GenerateRpc> MakeStreamCall(const CallSetting& setting);

}  // namespace nibble
