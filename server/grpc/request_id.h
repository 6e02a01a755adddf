// The id by which a client follows one call through proxies and logs.
#pragma once

#include <grpcpp/server_context.h>

#include <string>

namespace nibble {

// Puts `x-request-id` in the reply's initial metadata: the client's own if that is 1 to 128
// printable ASCII characters, and else a random one. Returns it.
std::string AnswerRequestId(grpc::CallbackServerContext& context);

}  // namespace nibble
