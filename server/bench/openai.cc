#include "server/bench/openai.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "engine/base/error.h"

namespace nibble::bench {
namespace {

using Json = nlohmann::ordered_json;  // A schema's properties are written in their order.

constexpr size_t kMaxMessageBytes = 300;

Json ParseLeniently(std::string_view text) {
  return Json::parse(text, nullptr, /*allow_exceptions=*/false);
}

// Servers differ in what they leave out, so whatever is missing reads as null.
const Json& NullJson() {
  static const Json null;
  return null;
}

const Json& Member(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? NullJson() : *found;
}

const Json& FirstOf(const Json& list) {
  return list.is_array() && !list.empty() ? list.front() : NullJson();
}

bool IsText(const Json& value) {
  return value.is_string() && !value.get_ref<const std::string&>().empty();
}

bool HasText(const Json& choice) {
  const Json& delta = Member(choice, "delta");
  return IsText(Member(choice, "text")) || IsText(Member(delta, "content")) ||
         IsText(Member(delta, "reasoning_content")) || IsText(Member(delta, "reasoning")) ||
         !Member(delta, "tool_calls").empty();
}

int64_t TokenCount(const Json& object, const char* key) {
  const Json& value = Member(object, key);
  if (!value.is_number_unsigned()) return 0;
  // Bounded, so that sums of counts cannot overflow.
  return std::min<uint64_t>(value.get<uint64_t>(), std::numeric_limits<int32_t>::max());
}

std::optional<TokenUsage> ReadUsage(const Json& usage) {
  if (!usage.is_object()) return std::nullopt;
  return TokenUsage{.prompt = TokenCount(usage, "prompt_tokens"),
                    .cached = TokenCount(Member(usage, "prompt_tokens_details"), "cached_tokens"),
                    .output = TokenCount(usage, "completion_tokens")};
}

}  // namespace

std::string ApiRoot(std::string url) {
  while (url.ends_with('/')) url.pop_back();
  return url.ends_with("/v1") ? url : url + "/v1";
}

bool IsJsonObject(std::string_view text) { return ParseLeniently(text).is_object(); }

std::string OpenAiRequestBody(const Prompt& prompt, const RequestOptions& options) {
  Json body;
  body["model"] = options.model;
  body["max_tokens"] = prompt.max_tokens;
  body["temperature"] = options.temperature;
  body["top_p"] = options.top_p;
  body["stream"] = true;
  body["stream_options"]["include_usage"] = true;
  body["stream_options"]["continuous_usage_stats"] = true;
  if (options.ignore_eos) body["ignore_eos"] = true;
  if (const auto* text = std::get_if<std::string>(&prompt.input)) {
    body["prompt"] = *text;
  } else if (const auto* ids = std::get_if<TokenIds>(&prompt.input)) {
    body["prompt"] = *ids;
  } else {
    for (const ChatMessage& message : std::get<Messages>(prompt.input)) {
      Json& added = body["messages"].emplace_back();
      added["role"] = message.role;
      added["content"] = message.content;
    }
  }
  if (!options.extra_body.empty()) body.update(ParseLeniently(options.extra_body));
  return body.dump();
}

bool RecordOpenAiEvent(std::string_view data, double time, Trace& trace) {
  if (data == "[DONE]") return true;
  const Json chunk = ParseLeniently(data);
  if (!chunk.is_object()) throw Error(ErrorKind::kUnavailable, "an event is not a JSON object");
  if (!Member(chunk, "error").is_null()) {
    throw Error(ErrorKind::kUnavailable, "the stream failed: " + OpenAiErrorMessage(data));
  }
  const Json& choice = FirstOf(Member(chunk, "choices"));
  trace.Record(time, HasText(choice), ReadUsage(Member(chunk, "usage")));
  return IsText(Member(choice, "finish_reason"));
}

std::string OpenAiErrorMessage(std::string_view body) {
  const Json reply = ParseLeniently(body);
  const Json& error = Member(reply, "error");
  for (const Json* message : {&Member(error, "message"), &error, &Member(reply, "message")}) {
    if (IsText(*message)) return message->get<std::string>().substr(0, kMaxMessageBytes);
  }
  return std::string(body.substr(0, kMaxMessageBytes));
}

std::string FirstOpenAiModel(std::string_view body) {
  const Json reply = ParseLeniently(body);
  const Json& name = Member(FirstOf(Member(reply, "data")), "id");
  return name.is_string() ? name.get<std::string>() : "";
}

}  // namespace nibble::bench
