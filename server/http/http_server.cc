#include "server/http/http_server.h"

#include <utility>

#include "server/http/browser_guard.h"
#include "server/http/responses.h"
#include "server/http/routes.h"
#include "server/http/wire/listener.h"
#include "server/service/request_id.h"

namespace nibble {
namespace http {

// Decides who may call what, before any body is read, and hands the rest to the routes.
class Gate final : public Handler {
 public:
  Gate(Service& service, BrowserGuard guard) : service_(service), guard_(std::move(guard)) {}

  std::optional<Response> Screen(const Request& request) const override {
    if (std::optional<Response> response = guard_.Screen(request)) return response;
    const Route* route = FindRoute(request.path);
    try {
      if (route == nullptr || route->needs_key) CheckKey(request);
    } catch (const Error& error) {
      return ErrorResponse(error, DialectOf(request));
    }
    if (route == nullptr) {
      return Refuse(
          request, 404,
          "there is no route " + request.path +
              "; an OpenAI client's base URL must end in /v1, and an Anthropic client's must not");
    }
    if (route->method == (request.method == "HEAD" ? "GET" : request.method)) return std::nullopt;
    Response response = Refuse(request, 405, request.path + " takes " + std::string(route->method));
    response.head.headers.emplace_back("Allow", route->method);
    return response;
  }

  std::unique_ptr<Responder> Start(Request request) const override {
    const Route* route = FindRoute(request.path);
    const Dialect dialect = DialectOf(request);
    if (route->method == "POST") {
      return OnWorker(service_, dialect,
                      [route, &service = service_, request = std::move(request)] {
                        return route->answer(service, request);
                      });
    }
    try {
      return route->answer(service_, request);
    } catch (const Error& error) {
      return Immediately(ErrorResponse(error, dialect));
    }
  }

  Response Refuse(const Request& request, int status, const std::string& reason) const override {
    return ErrorResponse(status, reason, DialectOf(request));
  }

  Headers CommonHeaders(const Request& request) const override {
    Headers headers = guard_.CorsHeaders(request);
    const std::string id = RequestId(request.Header("x-request-id"));
    headers.emplace_back("X-Request-Id", id);
    if (DialectOf(request) == Dialect::kAnthropic) headers.emplace_back("Request-Id", id);
    return headers;
  }

 private:
  // Anthropic's clients send either header, or both with different keys.
  void CheckKey(const Request& request) const {
    try {
      service_.CheckKey(request.Header("authorization"));
    } catch (const Error&) {
      const std::string_view other = request.Header("x-api-key");
      if (other.empty()) throw;
      service_.CheckKey(other);
    }
  }

  Service& service_;
  const BrowserGuard guard_;
};

}  // namespace http

struct HttpServer::Parts {
  std::optional<http::Gate> gate;  // First, so that it outlives the listener's threads.
  std::optional<http::Listener> listener;
};

HttpServer::HttpServer(Service& service, const HttpOptions& options)
    : parts_(std::make_unique<Parts>()) {
  http::Listener& listener = parts_->listener.emplace(options);
  listener.Serve(
      parts_->gate.emplace(service, http::BrowserGuard(options, listener.is_loopback())));
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return parts_->listener->port(); }

}  // namespace nibble
