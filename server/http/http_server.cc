#include "server/http/http_server.h"

#include <utility>

#include "server/http/browser_guard.h"
#include "server/http/responses.h"
#include "server/http/routes.h"
#include "server/http/tuning/tuning_routes.h"
#include "server/http/wire/listener.h"
#include "server/service/quota.h"
#include "server/service/request_id.h"
#include "server/service/worker_pool.h"

namespace nibble {
namespace http {
namespace {

// The table's spelling, since the request's is the client's text. Empty if there is no such route.
std::string_view RouteName(const Request& request) {
  const Route* const route = FindRoute(request.method, request.path).route;
  return route == nullptr ? "" : route->path;
}

ErrorKind KindOfStatus(int status) {
  if (status == 403) return ErrorKind::kPermissionDenied;
  if (status == 404) return ErrorKind::kNotFound;
  return status == 429 ? ErrorKind::kOverloaded : ErrorKind::kInvalidArgument;
}

Refuser RefuserOf(Service& service, const Route& route, const Request& request) {
  return [&service, &route, id = request.id, dialect = DialectOf(request)](const Error& error) {
    const bool is_probe = route.access == Access::kOpen;
    if (!is_probe) service.NoteRefusal(error.kind(), id, route.path);
    return ErrorResponse(error, dialect);
  };
}

}  // namespace

// Decides who may call what, before any body is read, and hands the rest to the routes.
class Gate final : public Handler {
 public:
  Gate(Service& service, Tuner* tuner, const HttpOptions& options, bool is_loopback)
      : service_(service),
        tuner_(tuner),
        guard_(options, is_loopback),
        max_body_bytes_(options.max_body_bytes),
        max_upload_bytes_(options.max_upload_bytes) {}

  Headers Label(Request& request) const override {
    request.id = RequestId(request.Header("x-request-id"));
    Headers headers = guard_.CorsHeaders(request);
    headers.emplace_back("X-Request-Id", request.id);
    if (DialectOf(request) == Dialect::kAnthropic) headers.emplace_back("Request-Id", request.id);
    return headers;
  }

  std::optional<Response> Screen(const Request& request) const override {
    if (std::optional<Response> response = guard_.Screen(request)) {
      if (response->head.status == 403) NoteRefusal(ErrorKind::kPermissionDenied, request);
      return response;
    }
    const RouteMatch match = FindRoute(request.method, request.path);
    if (const auto error = WhyDenied(request, match.route ? match.route->access : Access::kKey)) {
      NoteRefusal(error->kind(), request);
      return ErrorResponse(*error, DialectOf(request));
    }
    if (match.allowed.empty()) {
      return Refuse(
          request, 404,
          "there is no route " + request.path +
              "; an OpenAI client's base URL must end in /v1, and an Anthropic client's must not");
    }
    // Before the file is sent, which might be refused for its size instead.
    if (match.route != nullptr && match.route->body == Body::kUpload && tuner_ == nullptr) {
      return Refuse(request, 400, kFineTuningIsOff);
    }
    if (match.route != nullptr) return std::nullopt;
    Response response = Refuse(request, 405, request.path + " takes " + match.allowed);
    response.head.headers.emplace_back("Allow", match.allowed);
    return response;
  }

  // An open route reads no body, and anybody could make it hold one.
  size_t BodyLimit(const Request& request) const override {
    const Route& route = *FindRoute(request.method, request.path).route;
    if (route.access == Access::kOpen) return kUnmeteredRequestBytes;
    return route.body == Body::kUpload ? max_upload_bytes_ : max_body_bytes_;
  }

  std::unique_ptr<Responder> Start(Request request) const override {
    RouteMatch match = FindRoute(request.method, request.path);
    const Route& route = *match.route;
    Refuser refuse = RefuserOf(service_, route, request);
    Executor executor = route.thread == Thread::kDisk ? on_disk_ : WorkersFor(request);
    MakeResponder answer = [&service = service_, tuner = tuner_, disk = on_disk_, refuse,
                            match = std::move(match), request = std::move(request)] {
      return match.route->answer({service, tuner, request, match.argument, disk, refuse});
    };
    if (route.thread == Thread::kConnection) return MakeOrRefuse(answer, refuse);
    return OnWorker(std::move(executor), std::move(answer), std::move(refuse));
  }

  Response Refuse(const Request& request, int status, const std::string& reason) const override {
    NoteRefusal(KindOfStatus(status), request);
    return ErrorResponse(status, reason, DialectOf(request));
  }

  bool IsProbe(const Request& request) const override {
    return request.path == "/health" || request.path == "/ready" || request.path == "/metrics";
  }

  bool KeepsConnections() const override { return !service_.withdrawn(); }

 private:
  // Anthropic's clients send either header, or both with different keys.
  std::optional<Error> WhyDenied(const Request& request, Access access) const {
    const auto try_key = [&](std::string_view key) -> std::optional<Error> {
      try {
        if (access == Access::kKey) service_.CheckKey(key);
        if (access == Access::kAdmin) service_.CheckAdminKey(key);
        return std::nullopt;
      } catch (const Error& error) {
        return error;
      }
    };
    std::optional<Error> denial = try_key(request.Header("authorization"));
    const std::string_view other = request.Header("x-api-key");
    return denial && !other.empty() ? try_key(other) : denial;
  }

  Executor WorkersFor(const Request& request) const {
    return [this, size = request.body.size()](std::function<void()> task) {
      service_.Post(std::move(task), size);
    };
  }

  void NoteRefusal(ErrorKind kind, const Request& request) const {
    service_.NoteRefusal(kind, request.id, RouteName(request));
  }

  Service& service_;
  Tuner* const tuner_;
  const BrowserGuard guard_;
  const size_t max_body_bytes_;
  const size_t max_upload_bytes_;
  WorkerPool disk_threads_{/*num_threads=*/2, /*max_waiting=*/1024};
  const Executor on_disk_ = [this](std::function<void()> task) {
    disk_threads_.Post(std::move(task));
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
  listener.Serve(parts_->gate.emplace(service, tuner, options, listener.is_loopback()));
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return parts_->listener->port(); }

}  // namespace nibble
