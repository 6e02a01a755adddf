#include "server/http/routes.h"

#include <iterator>
#include <string>
#include <utility>

#include "server/http/adapter_routes.h"
#include "server/http/assets.h"
#include "server/http/blocks/messages_reply.h"
#include "server/http/blocks/messages_request.h"
#include "server/http/blocks/responses_reply.h"
#include "server/http/blocks/responses_request.h"
#include "server/http/json_text.h"
#include "server/http/openai_reply.h"
#include "server/http/openai_request.h"
#include "server/http/tuning/tuning_routes.h"
#include "server/http/url.h"
#include "server/tuning/tuner.h"

namespace nibble::http {
namespace {

// `respond` takes the Generation and gives its Responder. Only now that the body has been parsed is
// it known whether the request must move to the workers that may wait for a disk.
template <typename Respond>
std::unique_ptr<Responder> StartGeneration(const Call& call, GenerateRequest request,
                                           Respond respond) {
  Service& service = call.service;
  request.request_id = call.request.id;
  if (!service.adapters().MustRead(request.model)) return respond(service.Generate(request));
  return OnWorker(
      [&service](std::function<void()> task) { service.PostReading(std::move(task)); },
      // Until it has started, the request counts against the limit on bodies that are held.
      [&service, request = std::move(request), respond = std::move(respond),
       charge = call.request.charge] { return respond(service.Generate(request)); },
      call.refuse);
}

template <Api kApi>
std::unique_ptr<Responder> AnswerGenerate(const Call& call) {
  GenerateCall asked = ParseGenerateCall(kApi, call.request.body);
  auto respond = [style = asked.style, &service = call.service](std::unique_ptr<Generation> begun) {
    return RespondWith(std::move(begun), style, service);
  };
  return StartGeneration(call, std::move(asked.request), respond);
}

std::unique_ptr<Responder> AnswerResponses(const Call& call) {
  ResponsesCall asked = ParseResponsesCall(call.request.body);
  auto respond = [style = std::move(asked.style),
                  stream = asked.stream](std::unique_ptr<Generation> begun) {
    return RespondInBlocks(std::move(begun), MakeResponsesWriter(style), stream);
  };
  return StartGeneration(call, std::move(asked.request), std::move(respond));
}

std::unique_ptr<Responder> AnswerMessages(const Call& call) {
  MessagesCall asked = ParseMessagesCall(call.request.body);
  auto respond = [max_tokens = asked.request.max_tokens.value_or(0),
                  stream = asked.stream](std::unique_ptr<Generation> begun) {
    return RespondInBlocks(std::move(begun), MakeMessagesWriter(max_tokens), stream);
  };
  return StartGeneration(call, std::move(asked.request), respond);
}

std::unique_ptr<Responder> AnswerCountTokens(const Call& call) {
  const CountTokensCall asked = ParseCountTokensCall(call.request.body);
  call.service.ResolveModel(asked.model);
  std::string body;
  JsonText(body)
      .Raw(R"({"input_tokens":)")
      .Integer(std::ssize(call.service.Tokenize(asked.prompt)))
      .Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerTokenize(const Call& call) {
  const TokenizeCall asked = ParseTokenizeCall(call.request.body);
  call.service.ResolveModel(asked.model);
  const std::vector<int32_t> tokens = call.service.Tokenize(asked.prompt);
  std::string body;
  JsonText json(body);
  json.Raw(R"({"count":)").Integer(std::ssize(tokens));
  json.Raw(R"(,"max_model_len":)").Integer(call.service.model().max_model_len);
  json.Raw(R"(,"tokens":)").Array(tokens, [&json](int32_t token) { json.Integer(token); }).Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerDetokenize(const Call& call) {
  const DetokenizeCall asked = ParseDetokenizeCall(call.request.body);
  call.service.ResolveModel(asked.model);
  std::string body;
  JsonText(body).Raw(R"({"prompt":)").String(call.service.Detokenize(asked.tokens)).Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

void WriteModel(const ListedModel& listed, const ModelInfo& model, JsonText& json) {
  json.Raw(R"({"id":)").String(listed.name);
  json.Raw(R"(,"object":"model","created":)").Integer(listed.created);
  if (!listed.parent.empty()) json.Raw(R"(,"parent":)").String(listed.parent);
  json.Raw(R"(,"owned_by":"nibble","max_model_len":)").Integer(model.max_model_len).Raw("}");
}

std::unique_ptr<Responder> AnswerModels(const Call& call) {
  const ModelInfo& model = call.service.model();
  std::string body;
  JsonText json(body);
  json.Raw(R"({"object":"list","has_more":false,"data":)");
  json.Array(call.service.ListModels(),
             [&](const ListedModel& each) { WriteModel(each, model, json); });
  json.Raw("}");
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerModel(const Call& call) {
  std::string body;
  JsonText json(body);
  WriteModel(call.service.DescribeModel(call.argument), call.service.model(), json);
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerProbe(const std::optional<std::string>& trouble) {
  if (trouble) throw Error(ErrorKind::kUnavailable, *trouble);
  return Immediately(JsonResponse(R"({"status":"ok"})"));
}

std::unique_ptr<Responder> AnswerHealth(const Call& call) {
  return AnswerProbe(call.service.WhyNotAlive());
}

std::unique_ptr<Responder> AnswerReady(const Call& call) {
  return AnswerProbe(call.service.WhyNotReady());
}

std::unique_ptr<Responder> AnswerMetrics(const Call& call) {
  std::string text = call.service.MetricsText();
  if (call.tuner != nullptr) text += call.tuner->MetricsText();
  return Immediately({{.headers = {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}}},
                      std::move(text)});
}

std::unique_ptr<Responder> AnswerPage(const Call&) {
  return Immediately(AssetResponse("index.html"));
}

std::unique_ptr<Responder> AnswerAsset(const Call& call) {
  return Immediately(AssetResponse(call.argument));
}

std::unique_ptr<Responder> AnswerOpenApi(const Call&) {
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
    {"GET", "/v1/models", AnswerModels, Access::kKey, Thread::kConnection},
    {"GET", "/v1/models/{model}", AnswerModel, Access::kKey, Thread::kConnection},
    {"POST", "/v1/load_lora_adapter", AnswerLoadAdapter, Access::kAdmin, Thread::kDisk},
    {"POST", "/v1/unload_lora_adapter", AnswerUnloadAdapter, Access::kAdmin, Thread::kDisk},
    // A path that ends in a parameter comes after the longer ones, which it would also fit.
    {"POST", "/v1/files", AnswerUpload, Access::kAdmin, Thread::kDisk, Body::kUpload},
    {"GET", "/v1/files", AnswerFiles, Access::kAdmin, Thread::kDisk},
    {"GET", "/v1/files/{file_id}/content", AnswerFileContent, Access::kAdmin, Thread::kDisk},
    {"GET", "/v1/files/{file_id}", AnswerFile, Access::kAdmin, Thread::kDisk},
    {"DELETE", "/v1/files/{file_id}", AnswerDeleteFile, Access::kAdmin, Thread::kDisk},
    {"POST", "/v1/fine_tuning/jobs", AnswerCreateJob, Access::kAdmin, Thread::kDisk},
    {"GET", "/v1/fine_tuning/jobs", AnswerJobs, Access::kAdmin, Thread::kDisk},
    {"POST", "/v1/fine_tuning/jobs/{job_id}/cancel", AnswerCancel, Access::kAdmin, Thread::kDisk},
    {"POST", "/v1/fine_tuning/jobs/{job_id}/pause", AnswerPause, Access::kAdmin, Thread::kDisk},
    {"POST", "/v1/fine_tuning/jobs/{job_id}/resume", AnswerResume, Access::kAdmin, Thread::kDisk},
    {"GET", "/v1/fine_tuning/jobs/{job_id}/events", AnswerEvents, Access::kAdmin, Thread::kDisk},
    {"GET", "/v1/fine_tuning/jobs/{job_id}/checkpoints", AnswerCheckpoints, Access::kAdmin,
     Thread::kDisk},
    {"GET", "/v1/fine_tuning/jobs/{job_id}", AnswerJob, Access::kAdmin, Thread::kDisk},
    {"DELETE", "/v1/models/{model}", AnswerDeleteModel, Access::kAdmin, Thread::kDisk},
    // Orchestrators and routers send no key.
    {"GET", "/health", AnswerHealth, Access::kOpen, Thread::kConnection},
    {"GET", "/ready", AnswerReady, Access::kOpen, Thread::kConnection},
    {"GET", "/metrics", AnswerMetrics, Access::kOpen, Thread::kConnection},
    // These are the same on every server, and the page is where a person enters the key.
    {"GET", "/", AnswerPage, Access::kOpen, Thread::kConnection},
    {"GET", "/assets/{file}", AnswerAsset, Access::kOpen, Thread::kConnection},
    {"GET", "/openapi.json", AnswerOpenApi, Access::kOpen, Thread::kConnection},
};

}  // namespace

std::span<const Route> Routes() { return kRoutes; }

RouteMatch FindRoute(std::string_view method, std::string_view path) {
  if (method == "HEAD") method = "GET";
  RouteMatch match;
  std::string_view pattern;
  for (const Route& route : kRoutes) {
    if (pattern.empty()) {
      const std::optional<std::string_view> argument = MatchPath(route.path, path);
      if (!argument) continue;
      pattern = route.path;
      // Clients differ on whether the slash in a model's name is escaped.
      match.argument = PercentDecode(*argument);
    }
    if (route.path != pattern) continue;
    match.allowed.append(match.allowed.empty() ? "" : ", ").append(route.method);
    if (route.method == method) match.route = &route;
  }
  return match;
}

}  // namespace nibble::http
