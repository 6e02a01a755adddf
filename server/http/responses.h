// The responses that all routes share: JSON, errors in OpenAI's shape, and work done off the
// connection's thread.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "engine/base/error.h"
#include "server/http/wire/message.h"
#include "server/service/service.h"

namespace nibble::http {

Response JsonResponse(std::string body, int status = 200);
Response ErrorResponse(const Error& error);
// For a fault of HTTP itself, which has no ErrorKind.
Response ErrorResponse(int status, std::string_view message);

std::unique_ptr<Responder> Immediately(Response response);

// Calls `make` on the service's worker pool, unless the client has left by then, and answers as its
// result does, or with what it throws.
std::unique_ptr<Responder> OnWorker(Service& service,
                                    std::function<std::unique_ptr<Responder>()> make);

}  // namespace nibble::http
