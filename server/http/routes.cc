#include "server/http/routes.h"

#include <charconv>
#include <iterator>
#include <string>
#include <utility>

#include "server/http/assets.h"
#include "server/http/blocks/messages_reply.h"
#include "server/http/blocks/messages_request.h"
#include "server/http/blocks/responses_reply.h"
#include "server/http/blocks/responses_request.h"
#include "server/http/json_text.h"
#include "server/http/openai_reply.h"
#include "server/http/openai_request.h"
#include "server/http/responses.h"

namespace nibble::http {
namespace {

constexpr std::string_view kModelPath = "/v1/models/";
constexpr std::string_view kAssetPath = "/assets/";

template <Api kApi>
std::unique_ptr<Responder> AnswerGenerate(Service& service, const Request& request) {
  const GenerateCall call = ParseGenerateCall(kApi, request.body);
  return RespondWith(service.Generate(call.request), call.style, service);
}

std::unique_ptr<Responder> AnswerResponses(Service& service, const Request& request) {
  ResponsesCall call = ParseResponsesCall(request.body);
  return RespondInBlocks(service.Generate(call.request), MakeResponsesWriter(std::move(call.style)),
                         call.stream);
}

std::unique_ptr<Responder> AnswerMessages(Service& service, const Request& request) {
  const MessagesCall call = ParseMessagesCall(request.body);
  return RespondInBlocks(service.Generate(call.request),
                         MakeMessagesWriter(call.request.max_tokens.value_or(0)), call.stream);
}

std::unique_ptr<Responder> AnswerCountTokens(Service& service, const Request& request) {
  const CountTokensCall call = ParseCountTokensCall(request.body);
  service.ResolveModel(call.model);
  std::string body;
  JsonText(body)
      .Raw(R"({"input_tokens":)")
      .Integer(std::ssize(service.Tokenize(call.prompt)))
      .Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerTokenize(Service& service, const Request& request) {
  const TokenizeCall call = ParseTokenizeCall(request.body);
  service.ResolveModel(call.model);
  const std::vector<int32_t> tokens = service.Tokenize(call.prompt);
  std::string body;
  JsonText json(body);
  json.Raw(R"({"count":)").Integer(std::ssize(tokens));
  json.Raw(R"(,"max_model_len":)").Integer(service.model().max_model_len);
  json.Raw(R"(,"tokens":)").Array(tokens, [&json](int32_t token) { json.Integer(token); }).Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerDetokenize(Service& service, const Request& request) {
  const DetokenizeCall call = ParseDetokenizeCall(request.body);
  service.ResolveModel(call.model);
  std::string body;
  JsonText(body).Raw(R"({"prompt":)").String(service.Detokenize(call.tokens)).Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

void WriteModel(const std::string& name, const ModelInfo& model, JsonText& json) {
  json.Raw(R"({"id":)").String(name).Raw(R"(,"object":"model","created":)").Integer(model.created);
  json.Raw(R"(,"owned_by":"nibble","max_model_len":)").Integer(model.max_model_len).Raw("}");
}

std::unique_ptr<Responder> AnswerModels(Service& service, const Request&) {
  const ModelInfo& model = service.model();
  std::string body;
  JsonText json(body);
  json.Raw(R"({"object":"list","has_more":false,"data":)");
  json.Array(model.names, [&](const std::string& name) { WriteModel(name, model, json); }).Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

// Clients differ on whether the slash in a model's name is escaped.
std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escaped = text[i] == '%' && i + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

std::unique_ptr<Responder> AnswerModel(Service& service, const Request& request) {
  const std::string name = PercentDecode(request.path.substr(kModelPath.size()));
  std::string body;
  JsonText json(body);
  WriteModel(service.ResolveModel(name), service.model(), json);
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerProbe(const std::optional<std::string>& trouble) {
  if (trouble) throw Error(ErrorKind::kUnavailable, *trouble);
  return Immediately(JsonResponse(R"({"status":"ok"})"));
}

std::unique_ptr<Responder> AnswerHealth(Service& service, const Request&) {
  return AnswerProbe(service.WhyNotAlive());
}

std::unique_ptr<Responder> AnswerReady(Service& service, const Request&) {
  return AnswerProbe(service.WhyNotReady());
}

std::unique_ptr<Responder> AnswerMetrics(Service& service, const Request&) {
  return Immediately({{.headers = {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}}},
                      service.MetricsText()});
}

std::unique_ptr<Responder> AnswerPage(Service&, const Request&) {
  return Immediately(AssetResponse("index.html"));
}

std::unique_ptr<Responder> AnswerAsset(Service&, const Request& request) {
  return Immediately(AssetResponse(request.path.substr(kAssetPath.size())));
}

std::unique_ptr<Responder> AnswerOpenApi(Service&, const Request&) {
  return Immediately(AssetResponse("openapi.json"));
}

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", AnswerGenerate<Api::kChat>},
    {"POST", "/v1/completions", AnswerGenerate<Api::kCompletions>},
    {"POST", "/v1/responses", AnswerResponses},
    {"POST", "/v1/messages", AnswerMessages},
    {"POST", "/v1/messages/count_tokens", AnswerCountTokens},
    {"POST", "/tokenize", AnswerTokenize},
    {"POST", "/detokenize", AnswerDetokenize},
    {"GET", "/v1/models", AnswerModels},
    {"GET", "/v1/models/{model}", AnswerModel},
    // Orchestrators and routers send no key.
    {"GET", "/health", AnswerHealth, /*needs_key=*/false},
    {"GET", "/ready", AnswerReady, /*needs_key=*/false},
    {"GET", "/metrics", AnswerMetrics, /*needs_key=*/false},
    // These are the same on every server, and the page is where a person enters the key.
    {"GET", "/", AnswerPage, /*needs_key=*/false},
    {"GET", "/assets/{file}", AnswerAsset, /*needs_key=*/false},
    {"GET", "/openapi.json", AnswerOpenApi, /*needs_key=*/false},
};

}  // namespace

const Route* FindRoute(std::string_view path) {
  for (const Route& route : kRoutes) {
    const std::string_view stem = route.path.substr(0, route.path.find('{'));
    const bool is_below = path.size() > stem.size() && path.starts_with(stem);
    if (route.path.ends_with('}') ? is_below : path == route.path) return &route;
  }
  return nullptr;
}

}  // namespace nibble::http
