// The API key, as gRPC carries it.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_interceptor.h>

#include <memory>

#include "server/service/service.h"

namespace nibble {

// Throws Error(kUnauthenticated) unless the call's metadata lets it in.
void CheckCallKey(const Service& service, const grpc::ServerContextBase& context);

// Reflection is gRPC's own code, with no place for that check; this puts one around it.
std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> GuardReflection(
    const Service& service);

}  // namespace nibble
