// The responses that all routes share: JSON, errors in the shape of the API that was called,
// and work done off the connection's thread.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "engine/base/error.h"
#include "server/http/wire/message.h"
#include "server/service/service.h"

namespace nibble::http {

enum class Dialect { kOpenAi, kAnthropic };

Dialect DialectOf(const Request& request);

// The head of a stream of server-sent events.
ResponseHead EventStreamHead();

Response JsonResponse(std::string body, int status = 200);
Response ErrorResponse(const Error& error, Dialect dialect = Dialect::kOpenAi);
// For a fault of HTTP itself, which has no ErrorKind.
Response ErrorResponse(int status, std::string_view message, Dialect dialect);

std::unique_ptr<Responder> Immediately(Response response);

// Runs a task on another thread, or throws Error(kOverloaded).
using Executor = std::function<void(std::function<void()> task)>;

// Gives the response to one request that is turned away, and has that logged and counted.
using Refuser = std::function<Response(const Error& error)>;
using MakeResponder = std::function<std::unique_ptr<Responder>()>;

// What `make` returns, or else the refusal for what it throws.
std::unique_ptr<Responder> MakeOrRefuse(const MakeResponder& make, const Refuser& refuse);
// Has `executor` do the same, unless the client has left by then.
std::unique_ptr<Responder> OnWorker(Executor executor, MakeResponder make, Refuser refuse);

}  // namespace nibble::http
