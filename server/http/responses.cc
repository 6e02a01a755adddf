#include "server/http/responses.h"

#include <mutex>
#include <utility>

#include "server/http/json_text.h"

namespace nibble::http {
namespace {

struct ErrorForm {
  int status = 500;
  std::string_view type = "server_error";
  std::string_view code;
};

ErrorForm FormOf(const Error& error) {
  switch (error.kind()) {
    case ErrorKind::kInvalidArgument:
      return {400, "invalid_request_error"};
    case ErrorKind::kContextOverflow:
      return {400, "invalid_request_error", "context_length_exceeded"};
    case ErrorKind::kUnauthenticated:
      return {401, "invalid_request_error", "invalid_api_key"};
    case ErrorKind::kPermissionDenied:
      return {403, "invalid_request_error", "insufficient_permissions"};
    case ErrorKind::kNotFound:
      return {404, "invalid_request_error", error.field() == "model" ? "model_not_found" : ""};
    case ErrorKind::kOverloaded:
      return {429, "rate_limit_error", "rate_limit_exceeded"};
    case ErrorKind::kUnavailable:
      return {503, "server_error"};
    case ErrorKind::kBadModel:
    case ErrorKind::kInternal:
      break;
  }
  return {};
}

std::string OpenAiErrorBody(const ErrorForm& form, std::string_view message,
                            std::string_view field) {
  std::string body;
  JsonText json(body);
  const auto optional = [&json](std::string_view text) {
    text.empty() ? json.Raw("null") : json.String(text);
  };
  json.Raw(R"({"error":{"message":)").String(message).Raw(R"(,"type":)").String(form.type);
  json.Raw(R"(,"param":)");
  optional(field);
  json.Raw(R"(,"code":)");
  optional(form.code);
  json.Raw("}}");
  return body;
}

std::string_view AnthropicErrorType(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

std::string AnthropicErrorBody(int status, std::string_view message) {
  std::string body;
  JsonText json(body);
  json.Raw(R"({"type":"error","error":{"type":)").String(AnthropicErrorType(status));
  json.Raw(R"(,"message":)").String(message).Raw("}}");
  return body;
}

Response FormatError(Dialect dialect, const ErrorForm& form, std::string_view message,
                     std::string_view field) {
  Response response =
      JsonResponse(dialect == Dialect::kOpenAi ? OpenAiErrorBody(form, message, field)
                                               : AnthropicErrorBody(form.status, message),
                   form.status);
  Headers& headers = response.head.headers;
  if (form.status == 401) headers.emplace_back("WWW-Authenticate", "Bearer");
  if (form.status == 429 || form.status == 503) headers.emplace_back("Retry-After", "1");
  return response;
}

class FixedResponder final : public Responder {
 public:
  explicit FixedResponder(Response response) : response_(std::move(response)) {}

  void Poll(Output& output, const Waker&) override {
    output = {std::move(response_.head), std::move(response_.body), true};
  }

 private:
  Response response_;
};

class WorkerResponder final : public Responder {
 public:
  WorkerResponder(Executor executor, MakeResponder make, Refuser refuse)
      : executor_(std::move(executor)), make_(std::move(make)), refuse_(std::move(refuse)) {}

  void Poll(Output& output, const Waker& wake) override {
    if (!slot_) Begin(wake);
    if (!result_) {
      const std::lock_guard lock(slot_->mutex);
      result_ = std::move(slot_->result);
    }
    if (result_) result_->Poll(output, wake);
  }

  std::string KeepAlive() override { return result_ ? result_->KeepAlive() : ""; }

 private:
  struct Slot {
    MakeResponder make;  // Here and not in the task, so that a body goes when its client does.
    std::mutex mutex;
    std::unique_ptr<Responder> result;
  };

  void Begin(const Waker& wake) {
    slot_ = std::make_shared<Slot>();
    slot_->make = std::move(make_);
    try {
      executor_([weak = std::weak_ptr(slot_), refuse = refuse_, wake] {
        const std::shared_ptr<Slot> slot = weak.lock();
        if (!slot) return;
        std::unique_ptr<Responder> result =
            MakeOrRefuse(std::exchange(slot->make, nullptr), refuse);
        const std::lock_guard lock(slot->mutex);
        slot->result = std::move(result);
        wake();
      });
    } catch (const Error& error) {
      result_ = Immediately(refuse_(error));
    }
  }

  const Executor executor_;
  MakeResponder make_;
  const Refuser refuse_;
  std::shared_ptr<Slot> slot_;
  std::unique_ptr<Responder> result_;
};

}  // namespace

Dialect DialectOf(const Request& request) {
  return request.path.starts_with("/v1/messages") ? Dialect::kAnthropic : Dialect::kOpenAi;
}

ResponseHead EventStreamHead() {
  return {.headers = {{"Content-Type", "text/event-stream; charset=utf-8"},
                      {"Cache-Control", "no-cache"},
                      {"X-Accel-Buffering", "no"}}};  // Or nginx would hold the events back.
}

Response JsonResponse(std::string body, int status) {
  return {{status, {{"Content-Type", "application/json"}}}, std::move(body)};
}

Response ErrorResponse(const Error& error, Dialect dialect) {
  return FormatError(dialect, FormOf(error), error.what(), error.field());
}

Response ErrorResponse(int status, std::string_view message, Dialect dialect) {
  if (status == 429) {
    return ErrorResponse(Error(ErrorKind::kOverloaded, std::string(message)), dialect);
  }
  return FormatError(dialect, {status, "invalid_request_error"}, message, {});
}

std::unique_ptr<Responder> Immediately(Response response) {
  return std::make_unique<FixedResponder>(std::move(response));
}

std::unique_ptr<Responder> MakeOrRefuse(const MakeResponder& make, const Refuser& refuse) {
  try {
    return make();
  } catch (const Error& error) {
    return Immediately(refuse(error));
  } catch (const std::exception& error) {
    return Immediately(refuse(Error(ErrorKind::kInternal, error.what())));
  }
}

std::unique_ptr<Responder> OnWorker(Executor executor, MakeResponder make, Refuser refuse) {
  return std::make_unique<WorkerResponder>(std::move(executor), std::move(make), std::move(refuse));
}

}  // namespace nibble::http
