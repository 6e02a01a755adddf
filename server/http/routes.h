// The table of routes, and what each one does.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "server/http/responses.h"
#include "server/http/wire/message.h"
#include "server/service/service.h"

namespace nibble {
class Tuner;
}

namespace nibble::http {

// What a route answers from. It lasts only as long as the call.
struct Call {
  Service& service;
  Tuner* tuner;  // Null when fine-tuning is off.
  const Request& request;
  std::string argument;  // What stood for the "{name}" of the route's path, with escapes undone.
  Executor disk;         // The threads of Thread::kDisk.
  Refuser refuse;        // For work that goes on after the call.
};

enum class Access {
  kOpen,
  kKey,
  kAdmin,  // Changes what the server serves, or shows what was trained on.
};

// Where a route runs.
enum class Thread {
  kConnection,  // It never blocks.
  kWorker,      // It computes.
  kDisk,        // It waits for files, which must not hold up the workers.
};

enum class Body { kJson, kUpload };  // Each has its limit of size.

struct Route {
  std::string_view method;
  // It may hold one "{name}", which stands for any text at the end and for one segment elsewhere.
  std::string_view path;
  std::unique_ptr<Responder> (*answer)(const Call& call);  // May throw Error.
  Access access = Access::kKey;
  Thread thread = Thread::kWorker;
  Body body = Body::kJson;
};

std::span<const Route> Routes();

struct RouteMatch {
  const Route* route = nullptr;  // Null if the path has none for this method.
  std::string argument;
  std::string allowed;  // The path's methods, as "GET, POST". Empty if there is no such path.
};

// The first path of the table that fits is the one. HEAD finds the route of GET.
RouteMatch FindRoute(std::string_view method, std::string_view path);

}  // namespace nibble::http
