#include "server/http/openai_reply.h"

#include <ctime>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "server/http/json_text.h"
#include "server/http/openai_logprobs.h"
#include "server/http/responses.h"

namespace nibble::http {
namespace {

// What the objects of one reply all begin with, up to the value of "choices".
std::string Preamble(const Generation& generation, const ReplyStyle& style) {
  const bool chat = style.api == Api::kChat;
  const char* chat_object = style.stream ? "chat.completion.chunk" : "chat.completion";
  std::string text;
  JsonText json(text);
  json.Raw(R"({"id":)").String((chat ? "chatcmpl-" : "cmpl-") + generation.id());
  json.Raw(R"(,"object":)").String(chat ? chat_object : "text_completion");
  json.Raw(R"(,"created":)").Integer(std::time(nullptr));
  json.Raw(R"(,"model":)").String(generation.model()).Raw(R"(,"choices":)");
  return text;
}

void WriteUsage(const Usage& usage, JsonText& json) {
  json.Raw(R"(,"usage":{"prompt_tokens":)").Integer(usage.prompt_tokens);
  json.Raw(R"(,"completion_tokens":)").Integer(usage.completion_tokens);
  json.Raw(R"(,"total_tokens":)").Integer(usage.prompt_tokens + usage.completion_tokens);
  json.Raw(R"(,"prompt_tokens_details":{"cached_tokens":)").Integer(usage.cached_tokens);
  json.Raw(R"(},"completion_tokens_details":{"reasoning_tokens":)");
  json.Integer(usage.reasoning_tokens).Raw("}}");
}

const char* FinishReasonJson(std::optional<ChoiceEnd> end) {
  if (!end) return "null";
  if (end == ChoiceEnd::kToolCalls) return R"("tool_calls")";
  return end == ChoiceEnd::kStop ? R"("stop")" : R"("length")";
}

// Clients join repeated strings, so only a call's first piece has its id, type and name.
void WriteCallPiece(const CallPiece& call, bool in_stream, JsonText& json) {
  json.Raw("{");
  if (in_stream) json.Raw(R"("index":)").Integer(call.index).Raw(",");
  if (!call.id.empty()) json.Raw(R"("id":)").String(call.id).Raw(R"(,"type":"function",)");
  json.Raw(R"("function":{)");
  if (!call.name.empty()) json.Raw(R"("name":)").String(call.name).Raw(",");
  json.Raw(R"("arguments":)").String(call.arguments).Raw("}}");
}

class GenerationResponder final : public Responder {
 public:
  GenerationResponder(std::unique_ptr<Generation> generation, const ReplyStyle& style,
                      const Service& service)
      : generation_(std::move(generation)),
        style_(style),
        service_(service),
        preamble_(Preamble(*generation_, style)) {}

  void Poll(Output& output, const Waker& wake) override {
    if (!std::exchange(started_, true)) {
      generation_->Watch(wake);
      if (style_.stream) output.head = StreamHead();
    }
    Progress progress = generation_->Take();
    output.done = progress.done;
    if (style_.stream) {
      WriteEvents(progress, output.body);
      return;
    }
    for (Delta& delta : progress.deltas) reply_.Append(std::move(delta));
    if (!progress.done) return;
    Response response = progress.error ? ErrorResponse(*progress.error) : WholeReply();
    output.head = std::move(response.head);
    output.body = std::move(response.body);
  }

 private:
  static ResponseHead StreamHead() {
    ResponseHead head = EventStreamHead();
    head.keep_alive = ": keep-alive\n\n";
    return head;
  }

  void WriteEvents(const Progress& progress, std::string& body) {
    JsonText json(body);
    for (const Delta& delta : progress.deltas) {
      json.Raw("data: ").Raw(preamble_).Raw("[");
      WriteChoice(delta.choice, json);
      json.Raw("]");
      if (style_.continuous_usage) WriteUsage(delta.usage, json);
      json.Raw("}\n\n");
      reply_.usage = delta.usage;
    }
    if (!progress.done) return;
    if (progress.error) {
      json.Raw("data: ").Raw(ErrorResponse(*progress.error).body).Raw("\n\n");
    } else if (style_.final_usage) {
      json.Raw("data: ").Raw(preamble_).Raw("[]");
      WriteUsage(reply_.usage, json);
      json.Raw("}\n\n");
    }
    json.Raw("data: [DONE]\n\n");
  }

  Response WholeReply() {
    std::string body = preamble_;
    JsonText json(body);
    json.Array(reply_.choices, [&](const Choice& choice) { WriteChoice(choice, json); });
    WriteUsage(reply_.usage, json);
    json.Raw("}");
    return JsonResponse(std::move(body));
  }

  void WriteChoice(const Choice& choice, JsonText& json) {
    const bool chat = style_.api == Api::kChat;
    json.Raw(R"({"index":)").Integer(choice.index);
    if (chat) {
      WriteMessage(choice, json);
    } else {
      json.Raw(R"(,"text":)").String(choice.text);
    }
    json.Raw(R"(,"logprobs":)");
    if (style_.logprobs) {
      (chat ? WriteChatLogprobs : WriteCompletionLogprobs)(choice.scores, service_, json);
    } else {
      json.Raw("null");
    }
    if (!choice.stop_string.empty()) json.Raw(R"(,"stop_reason":)").String(choice.stop_string);
    json.Raw(R"(,"finish_reason":)").Raw(FinishReasonJson(choice.end)).Raw("}");
  }

  void WriteMessage(const Choice& choice, JsonText& json) {
    json.Raw(style_.stream ? R"(,"delta":{)" : R"(,"message":{)");
    const char* separator = "";
    const auto member = [&](const char* key) -> JsonText& {
      return json.Raw(std::exchange(separator, ",")).String(key).Raw(":");
    };
    if (introduced_.insert(choice.index).second) member("role").String("assistant");
    if (!choice.reasoning.empty()) member("reasoning_content").String(choice.reasoning);
    // A reply of calls alone has a null content, also once its chunks have been joined.
    const bool may_call = style_.stream ? style_.has_tools : !choice.calls.empty();
    if (!choice.text.empty() || !may_call) {
      member("content").String(choice.text);
    } else if (!style_.stream) {
      member("content").Raw("null");
    }
    if (!choice.calls.empty()) {
      member("tool_calls").Array(choice.calls, [&](const CallPiece& call) {
        WriteCallPiece(call, style_.stream, json);
      });
    }
    json.Raw("}");
  }

  const std::unique_ptr<Generation> generation_;
  const ReplyStyle style_;
  const Service& service_;
  const std::string preamble_;
  bool started_ = false;
  std::set<int> introduced_;  // The choices whose role has been sent: clients join repeated ones.
  Reply reply_;               // Of a stream, only the usage.
};

}  // namespace

std::unique_ptr<Responder> RespondWith(std::unique_ptr<Generation> generation,
                                       const ReplyStyle& style, const Service& service) {
  return std::make_unique<GenerationResponder>(std::move(generation), style, service);
}

}  // namespace nibble::http
