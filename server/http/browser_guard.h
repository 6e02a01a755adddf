// Keeps web pages away from a server that only its own machine should reach. A page can call it
// across origins, or under a name of the page's own that is made to resolve to loopback.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/http/http_options.h"
#include "server/http/wire/message.h"

namespace nibble::http {

class BrowserGuard {
 public:
  BrowserGuard(const HttpOptions& options, bool is_loopback);

  // A refusal, the answer to a CORS preflight, or nothing if the request may go on.
  std::optional<Response> Screen(const Request& request) const;
  Headers CorsHeaders(const Request& request) const;

 private:
  bool AllowsHost(std::string_view authority) const;

  const std::vector<std::string> hosts_;
  const std::vector<std::string> origins_;
  const bool checks_host_;
};

}  // namespace nibble::http
