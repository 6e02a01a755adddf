// The table of RPCs, and what the simple ones do.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/grpc/call.h"

namespace nibble {

// The service nibble.v1.Inference. `site` must outlive it.
std::unique_ptr<grpc::Service> MakeInferenceRpcs(CallSite& site);

}  // namespace nibble
