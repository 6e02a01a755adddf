#include "server/http/openai_request.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <span>

#include "kernels/sampling.h"
#include "server/http/field.h"
#include "server/http/openai_constraints.h"
#include "server/service/json.h"
#include "server/service/validate.h"

namespace nibble::http {
namespace {

struct Unsupported {
  const char* name;
  std::array<const char*, 2> neutral;  // As JSON: the values that ask for nothing.
};

constexpr Unsupported kUnsupportedInGeneration[] = {
    {"functions", {"[]"}},
    {"function_call", {R"("none")", R"("auto")"}},
    {"suffix", {R"("")"}},
    {"modalities", {R"(["text"])"}},
    {"audio"},
    {"web_search_options"},
    {"verbosity", {R"("medium")"}},
    {"store", {"false"}},
    // vLLM's.
    {"guided_grammar"},
    {"use_beam_search", {"false"}},
    {"length_penalty", {"1"}},
    {"truncate_prompt_tokens"},
    {"prompt_logprobs"},
    {"prompt_embeds"},
    {"allowed_token_ids"},
    {"bad_words", {"[]"}},
    {"logits_processors", {"[]"}},
    {"return_token_ids", {"false"}},
    {"return_tokens_as_token_ids", {"false"}},
    // llama.cpp's.
    {"grammar", {R"("")"}},
    {"json_schema"},
    {"typical_p", {"1"}},
    {"mirostat", {"0"}},
};

constexpr Unsupported kUnsupportedInCompletions[] = {
    {"tools", {"[]"}},
    {"tool_choice", {R"("none")", R"("auto")"}},
    {"reasoning_effort"},
};

constexpr Unsupported kUnsupportedInConversation[] = {
    {"chat_template"},
    {"add_special_tokens", {"false"}},
    {"documents", {"[]"}},
    {"echo", {"false"}},
};

constexpr Unsupported kUnsupportedInMessage[] = {{"audio"}, {"function_call"}};
constexpr Unsupported kUnsupportedInTokenize[] = {{"return_token_strs", {"false"}}};

void RefuseUnsupported(const Field& object, std::span<const Unsupported> options) {
  for (const Unsupported& option : options) {
    const Field field = object[option.name];
    const auto is_value = [&field](const char* json) { return json && field.Equals(json); };
    if (!field || std::any_of(option.neutral.begin(), option.neutral.end(), is_value)) continue;
    const char* neutral = option.neutral.front();
    field.Refuse(std::string("is not supported: leave it out") +
                 (neutral ? std::string(" or send ") + neutral : ""));
  }
}

// Text parts are joined by line ends, as vLLM joins them.
std::optional<std::string> ParseContent(const Field& content) {
  if (!content) return std::nullopt;
  if (content.IsString()) return content.String();
  if (!content.IsArray()) content.Refuse("must be a string or an array of text parts");
  std::string text;
  for (size_t i = 0; i < content.NumElements(); ++i) {
    const Field part = content.Element(i);
    const std::string type = part["type"].String();
    if (type != "text" && type != "refusal") {
      part["type"].Refuse("must be \"text\": images, audio and files are not supported");
    }
    text.append(i == 0 ? "" : "\n").append(part[type.c_str()].String());
  }
  return text;
}

ToolCall ParseToolCall(const Field& field) {
  const Field arguments = field["function"]["arguments"];
  ToolCall call{.name = field["function"]["name"].String(),
                .arguments = arguments.IsString() ? arguments.String() : arguments.Dump()};
  field["id"].Read(call.id);
  return call;
}

ChatMessage ParseMessage(const Field& field) {
  RefuseUnsupported(field, kUnsupportedInMessage);
  ChatMessage message{.role = field["role"].String(), .content = ParseContent(field["content"])};
  field["name"].Read(message.name);
  field["reasoning"].Read(message.reasoning_content);
  field["reasoning_content"].Read(message.reasoning_content);
  field["tool_call_id"].Read(message.tool_call_id);
  for (const Field& call : field["tool_calls"].Elements()) {
    message.tool_calls.push_back(ParseToolCall(call));
  }
  return message;
}

Conversation ParseConversation(const Field& body) {
  RefuseUnsupported(body, kUnsupportedInConversation);
  Conversation conversation{.tools = body["tools"].Dump(),
                            .tool_choice = ParseOpenAiToolChoice(body),
                            .chat_template_kwargs = body["chat_template_kwargs"].Dump()};
  body["add_generation_prompt"].Read(conversation.add_generation_prompt);
  body["continue_final_message"].Read(conversation.continue_final_message);
  // The templates that we know tell only whether to think, and not how hard.
  if (const Field effort = body["reasoning_effort"]) {
    conversation.thinking = effort.String() != "none";
  }
  const Field messages = body["messages"];
  for (size_t i = 0; i < messages.NumElements(); ++i) {
    conversation.messages.push_back(ParseMessage(messages.Element(i)));
  }
  return conversation;
}

TextPrompt ParseTextPrompt(const Field& text, const Field& body) {
  TextPrompt prompt{.text = text.String()};
  body["add_special_tokens"].Read(prompt.add_special_tokens);
  return prompt;
}

// A text, a list of token ids, or a list of either.
std::vector<Prompt> ParsePrompts(const Field& body) {
  const Field field = body["prompt"];
  if (!field || field.IsString()) return {ParseTextPrompt(field, body)};
  if (!field.IsArray()) {
    field.Refuse("must be a string, an array of token ids, or an array of those");
  }
  if (field.Element(0).IsNumber()) return {field.Ints()};
  ValidateNumPrompts(field.NumElements());
  std::vector<Prompt> prompts;
  for (size_t i = 0; i < field.NumElements(); ++i) {
    const Field one = field.Element(i);
    prompts.push_back(one.IsString() ? Prompt(ParseTextPrompt(one, body)) : Prompt(one.Ints()));
  }
  return prompts;
}

void ParseSampling(const Field& body, GenerateRequest& request) {
  body["temperature"].Read(request.temperature);
  body["top_p"].Read(request.top_p);
  body["top_k"].Read(request.top_k);
  body["min_p"].Read(request.min_p);
  body["presence_penalty"].Read(request.presence_penalty);
  body["frequency_penalty"].Read(request.frequency_penalty);
  body["repetition_penalty"].Read(request.repetition_penalty);
  if (const Field seed = body["seed"]) request.seed = seed.Bits();
  if (!body["logit_bias"]) return;
  for (const auto& [key, bias] : body["logit_bias"].Members()) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) {
      bias.Refuse("must have token ids as its keys");
    }
    request.logit_bias[token] = bias.Number();
  }
}

void ParseStopping(const Field& body, GenerateRequest& request) {
  body["max_tokens"].Read(request.max_tokens);
  if (const Field limit = body["max_completion_tokens"]) {
    request.max_tokens = limit.Int();
    if (request.max_tokens < 1) limit.Refuse("must be at least 1");
  }
  body["min_tokens"].Read(request.min_tokens);
  body["ignore_eos"].Read(request.ignore_eos);
  body["include_stop_str_in_output"].Read(request.include_stop_str_in_output);
  if (const Field tokens = body["stop_token_ids"]) request.stop_token_ids = tokens.Ints();
  const Field stop = body["stop"];
  if (stop.IsString()) {
    if (!stop.String().empty()) request.stop = {stop.String()};
  } else if (stop) {
    if (!stop.IsArray()) stop.Refuse("must be a string or an array of strings");
    for (size_t i = 0; i < stop.NumElements(); ++i) {
      request.stop.push_back(stop.Element(i).String());
    }
  }
}

std::optional<int> ParseChatLogprobs(const Field& body) {
  bool wanted = false;
  body["logprobs"].Read(wanted);
  const Field top = body["top_logprobs"];
  const int num_top = top ? top.Int() : 0;
  if (num_top < 0 || num_top > kMaxTopLogprobs) {
    top.Refuse("must be from 0 to " + std::to_string(kMaxTopLogprobs));
  }
  if (num_top > 0 && !wanted) top.Refuse("needs `logprobs` to be true");
  return wanted ? std::optional(num_top) : std::nullopt;
}

}  // namespace

GenerateCall ParseGenerateCall(Api api, std::string_view text) {
  const nlohmann::ordered_json json = ParseClientJson(text, "");
  const Field body(json);
  RefuseUnsupported(body, kUnsupportedInGeneration);

  GenerateRequest request;
  if (api == Api::kChat) {
    request.prompts.emplace_back(ParseConversation(body));
    request.logprobs = ParseChatLogprobs(body);
  } else {
    RefuseUnsupported(body, kUnsupportedInCompletions);
    request.prompts = ParsePrompts(body);
    if (!body["logprobs"].Equals("false")) body["logprobs"].Read(request.logprobs);
    body["echo"].Read(request.echo);
  }
  body["model"].Read(request.model);
  body["n"].Read(request.n);
  if (const Field best_of = body["best_of"]; best_of && best_of.Int() != request.n) {
    best_of.Refuse("is not supported: leave it out or make it equal to `n`");
  }
  request.format = ParseOpenAiFormat(body);
  ParseSampling(body, request);
  ParseStopping(body, request);
  body["skip_special_tokens"].Read(request.skip_special_tokens);
  body["priority"].Read(request.priority);
  body["cache_salt"].Read(request.cache_salt);

  ReplyStyle style{.api = api, .logprobs = request.logprobs.has_value()};
  style.has_tools = body["tools"].IsArray() && body["tools"].NumElements() > 0;
  body["stream"].Read(style.stream);
  body["stream_options"]["include_usage"].Read(style.final_usage);
  body["stream_options"]["continuous_usage_stats"].Read(style.continuous_usage);
  return {std::move(request), style};
}

TokenizeCall ParseTokenizeCall(std::string_view text) {
  const nlohmann::ordered_json json = ParseClientJson(text, "");
  const Field body(json);
  RefuseUnsupported(body, kUnsupportedInTokenize);
  if (body["messages"] && body["prompt"]) body["prompt"].Refuse("cannot go with `messages`");
  TokenizeCall call{.prompt = body["messages"] ? Prompt(ParseConversation(body))
                                               : Prompt(ParseTextPrompt(body["prompt"], body))};
  body["model"].Read(call.model);
  return call;
}

DetokenizeCall ParseDetokenizeCall(std::string_view text) {
  const nlohmann::ordered_json json = ParseClientJson(text, "");
  const Field body(json);
  DetokenizeCall call{.tokens = body["tokens"].Ints()};
  body["model"].Read(call.model);
  return call;
}

}  // namespace nibble::http
