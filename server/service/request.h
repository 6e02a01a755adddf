// What a client asks for, whichever transport carried it. Fields are named as in OpenAI's and
// vLLM's APIs, and errors name them so. A transport fills them in; the service checks them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace nibble {

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON text.
};

struct ChatMessage {
  std::string role;                    // system, developer, user, assistant or tool.
  std::optional<std::string> content;  // Some templates tell none from empty text.
  std::string name;
  std::string reasoning_content;
  std::string tool_call_id;
  std::vector<ToolCall> tool_calls;
};

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // A JSON schema, or empty for a tool that takes none.
  bool strict = false;     // A schema that cannot be enforced is refused instead of relaxed.
};

// The JSON array that Conversation::tools wants.
std::string ToolsJson(const std::vector<Tool>& tools);

struct ToolChoice {
  enum class Mode { kAuto, kNone, kRequired };

  Mode mode = Mode::kAuto;
  std::vector<std::string> names;  // The tools that may be called; empty for all.
  bool parallel = true;            // Whether a reply may hold several calls.

  static ToolChoice Named(const std::string& name) { return {Mode::kRequired, {name}, false}; }
};

struct Conversation {
  std::vector<ChatMessage> messages;
  std::string tools;  // A JSON array in OpenAI's form, which templates print as it is; or empty.
  ToolChoice tool_choice;
  std::string chat_template_kwargs;  // A JSON object, or empty.
  // Whether the model should think first. Templates read it as `enable_thinking`.
  std::optional<bool> thinking;
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // The reply goes on from the last message's content.
};

// What a reply's text must look like. Reasoning and tool calls are not bound by it.
struct OutputFormat {
  enum class Kind { kText, kJsonObject, kJsonSchema, kRegex, kChoice };

  Kind kind = Kind::kText;
  std::string source;  // The schema, as JSON text, or the regular expression.
  std::vector<std::string> choices;
  std::string field = "response_format";  // What an error calls it.
};

struct TextPrompt {
  std::string text;  // The spelling of a control token is that token.
  bool add_special_tokens = true;
};

using TokenPrompt = std::vector<int32_t>;
using Prompt = std::variant<TextPrompt, TokenPrompt, Conversation>;

struct GenerateRequest {
  std::string model;            // A served name; empty for the first.
  std::vector<Prompt> prompts;  // Choice `c` of prompt `p` has the index `p * n + c`.
  int n = 1;

  std::optional<int> max_tokens;  // Unset: up to the context. 0 needs `echo`.
  int min_tokens = 0;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;

  OutputFormat format;

  // Those left unset take the model's defaults.
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;  // 0 and -1 keep all.
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  std::map<int32_t, double> logit_bias;
  std::optional<uint64_t> seed;

  std::optional<int> logprobs;  // When set, each token's own and this many of the largest.
  bool echo = false;            // Text and log-probabilities begin with the prompt's.
  bool skip_special_tokens = true;
  bool include_stop_str_in_output = false;

  int priority = 0;  // Lower runs first.
  std::string cache_salt;
  std::string request_id;  // The transport's `x-request-id`, for the log.
};

}  // namespace nibble
