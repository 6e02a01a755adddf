#include "server/http/http_server.h"

#include <utility>

#include "server/http/browser_guard.h"
#include "server/http/responses.h"
#include "server/http/routes.h"
#include "server/http/wire/listener.h"
#include "server/service/request_id.h"
#include "server/service/worker_pool.h"

namespace nibble {
namespace http {

// Decides who may call what, before any body is read, and hands the rest to the routes.
class Gate final : public Handler {
 public:
  Gate(Service& service, Tuner* tuner, BrowserGuard guard)
      : service_(service), tuner_(tuner), guard_(std::move(guard)) {}

  std::optional<Response> Screen(const Request& request) const override {
    if (std::optional<Response> response = guard_.Screen(request)) return response;
    const RouteMatch match = FindRoute(request.method, request.path);
    try {
      if (match.route == nullptr || match.route->access != Access::kOpen) CheckKey(request);
    } catch (const Error& error) {
      return ErrorResponse(error, DialectOf(request));
    }
    if (match.allowed.empty()) {
      return Refuse(
          request, 404,
          "there is no route " + request.path +
              "; an OpenAI client's base URL must end in /v1, and an Anthropic client's must not");
    }
    if (match.route != nullptr) return std::nullopt;
    Response response = Refuse(request, 405, request.path + " takes " + match.allowed);
    response.head.headers.emplace_back("Allow", match.allowed);
    return response;
  }

  std::unique_ptr<Responder> Start(Request request) const override {
    RouteMatch match = FindRoute(request.method, request.path);
    const Thread thread = match.route->thread;
    const Dialect dialect = DialectOf(request);
    auto answer = [&service = service_, tuner = tuner_, disk = on_disk_, match = std::move(match),
                   request = std::move(request)] {
      return match.route->answer({service, tuner, request, match.argument, disk});
    };
    if (thread != Thread::kConnection) {
      return OnWorker(thread == Thread::kDisk ? on_disk_ : on_worker_, dialect, std::move(answer));
    }
    try {
      return answer();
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
  Tuner* const tuner_;
  const BrowserGuard guard_;
  WorkerPool disk_threads_{/*num_threads=*/2, /*max_waiting=*/1024};
  const Executor on_disk_ = [this](std::function<void()> task) {
    disk_threads_.Post(std::move(task));
  };
  const Executor on_worker_ = [this](std::function<void()> task) {
    service_.Post(std::move(task));
  };
};

}  // namespace http

struct HttpServer::Parts {
  std::optional<http::Gate> gate;  // First, so that it outlives the listener's threads.
  std::optional<http::Listener> listener;
};

HttpServer::HttpServer(Service& service, const HttpOptions& options, Tuner* tuner)
    : parts_(std::make_unique<Parts>()) {
  http::Listener& listener = parts_->listener.emplace(options);
  listener.Serve(
      parts_->gate.emplace(service, tuner, http::BrowserGuard(options, listener.is_loopback())));
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return parts_->listener->port(); }

}  // namespace nibble
