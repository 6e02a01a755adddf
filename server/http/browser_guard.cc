#include "server/http/browser_guard.h"

#include <arpa/inet.h>
#include <strings.h>

#include <algorithm>

#include "server/http/responses.h"

namespace nibble::http {
namespace {

bool SameName(std::string_view a, std::string_view b) {
  return a.size() == b.size() && strncasecmp(a.data(), b.data(), a.size()) == 0;
}

bool IsListed(std::string_view name, const std::vector<std::string>& list) {
  return std::any_of(list.begin(), list.end(), [name](const std::string& entry) {
    return entry == "*" || SameName(entry, name);
  });
}

// "name:80" gives "name", and "[::1]:80" gives "::1".
std::string HostOf(std::string_view authority) {
  if (authority.starts_with('[')) return std::string(authority.substr(1, authority.find(']') - 1));
  return std::string(authority.substr(0, authority.find(':')));
}

bool IsIpAddress(const std::string& host) {
  in6_addr address;
  return inet_pton(AF_INET, host.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &address) == 1;
}

bool IsSameOrigin(std::string_view origin, std::string_view authority) {
  const size_t scheme_end = origin.find("://");
  return scheme_end != std::string_view::npos && SameName(origin.substr(scheme_end + 3), authority);
}

}  // namespace

BrowserGuard::BrowserGuard(const HttpOptions& options, bool is_loopback)
    : hosts_(options.allowed_hosts),
      origins_(options.allowed_origins),
      checks_host_(is_loopback || !hosts_.empty()) {}

std::optional<Response> BrowserGuard::Screen(const Request& request) const {
  const std::string_view authority = request.Header("host");
  if (checks_host_ && !AllowsHost(authority)) {
    return ErrorResponse(403, "the Host header is not allowed: add it to --allowed-hosts",
                         DialectOf(request));
  }
  const std::string_view origin = request.Header("origin");
  if (origin.empty() || IsSameOrigin(origin, authority)) return std::nullopt;
  // Leaving out the CORS headers would hide the reply from the page, but still do its work.
  if (!IsListed(origin, origins_)) {
    return ErrorResponse(403, "the Origin header is not allowed: add it to --allowed-origins",
                         DialectOf(request));
  }
  if (request.method != "OPTIONS") return std::nullopt;
  const std::string wanted_headers(request.Header("access-control-request-headers"));
  return Response{{.headers = {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                               {"Access-Control-Allow-Headers", wanted_headers},
                               {"Access-Control-Max-Age", "600"}}}};
}

Headers BrowserGuard::CorsHeaders(const Request& request) const {
  const std::string_view origin = request.Header("origin");
  if (origin.empty() || !IsListed(origin, origins_)) return {};
  return {{"Access-Control-Allow-Origin", std::string(origin)},
          {"Access-Control-Expose-Headers", "Retry-After, X-Request-Id, Request-Id"},
          {"Vary", "Origin"}};
}

// A browser always sends a Host, and an address cannot be made to resolve to another.
bool BrowserGuard::AllowsHost(std::string_view authority) const {
  const std::string host = HostOf(authority);
  return authority.empty() || SameName(host, "localhost") || IsIpAddress(host) ||
         IsListed(host, hosts_) || IsListed(authority, hosts_);
}

}  // namespace nibble::http
