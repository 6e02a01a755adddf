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

Response FormatError(const ErrorForm& form, std::string_view message, std::string_view field) {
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

  Response response = JsonResponse(std::move(body), form.status);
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
  using Make = std::function<std::unique_ptr<Responder>()>;

  WorkerResponder(Service& service, Make make) : service_(service), make_(std::move(make)) {}

  void Poll(Output& output, const Waker& wake) override {
    if (!slot_) Begin(wake);
    if (!result_) {
      const std::lock_guard lock(slot_->mutex);
      result_ = std::move(slot_->result);
    }
    if (result_) result_->Poll(output, wake);
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::unique_ptr<Responder> result;
  };

  void Begin(const Waker& wake) {
    slot_ = std::make_shared<Slot>();
    try {
      service_.Post([weak = std::weak_ptr(slot_), make = std::move(make_), wake] {
        const std::shared_ptr<Slot> slot = weak.lock();
        if (!slot) return;
        std::unique_ptr<Responder> result = MakeOrExplain(make);
        const std::lock_guard lock(slot->mutex);
        slot->result = std::move(result);
        wake();
      });
    } catch (const Error& error) {
      result_ = Immediately(ErrorResponse(error));
    }
  }

  static std::unique_ptr<Responder> MakeOrExplain(const Make& make) {
    try {
      return make();
    } catch (const Error& error) {
      return Immediately(ErrorResponse(error));
    } catch (const std::exception& error) {
      return Immediately(ErrorResponse(Error(ErrorKind::kInternal, error.what())));
    }
  }

  Service& service_;
  Make make_;
  std::shared_ptr<Slot> slot_;
  std::unique_ptr<Responder> result_;
};

}  // namespace

Response JsonResponse(std::string body, int status) {
  return {{status, {{"Content-Type", "application/json"}}}, std::move(body)};
}

Response ErrorResponse(const Error& error) {
  return FormatError(FormOf(error), error.what(), error.field());
}

Response ErrorResponse(int status, std::string_view message) {
  return FormatError({status, "invalid_request_error"}, message, {});
}

std::unique_ptr<Responder> Immediately(Response response) {
  return std::make_unique<FixedResponder>(std::move(response));
}

std::unique_ptr<Responder> OnWorker(Service& service,
                                    std::function<std::unique_ptr<Responder>()> make) {
  return std::make_unique<WorkerResponder>(service, std::move(make));
}

}  // namespace nibble::http
