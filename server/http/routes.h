// The table of routes, and what each one does.
#pragma once

#include <memory>
#include <string_view>

#include "server/http/wire/message.h"
#include "server/service/service.h"

namespace nibble::http {

struct Route {
  std::string_view method;
  std::string_view path;  // It may end in a "{name}", which stands for any text.
  // Runs on the worker pool for a POST, and on the connection's thread for a GET. May throw Error.
  std::unique_ptr<Responder> (*answer)(Service& service, const Request& request);
  bool needs_key = true;
};

// Null if there is none.
const Route* FindRoute(std::string_view path);

}  // namespace nibble::http
