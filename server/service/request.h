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

struct Conversation {
  std::vector<ChatMessage> messages;
  std::string tools;                 // A JSON array, or empty.
  std::string chat_template_kwargs;  // A JSON object, or empty.
  bool add_generation_prompt = true;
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

  double temperature = 1;
  double top_p = 1;
  int top_k = 0;  // 0 and -1 keep all.
  double min_p = 0;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  double repetition_penalty = 1;
  std::map<int32_t, double> logit_bias;
  std::optional<uint64_t> seed;

  std::optional<int> logprobs;  // When set, each token's own and this many of the largest.
  bool echo = false;            // Text and log-probabilities begin with the prompt's.
  bool skip_special_tokens = true;
  bool include_stop_str_in_output = false;

  int priority = 0;  // Lower runs first.
  std::string cache_salt;
};

}  // namespace nibble
