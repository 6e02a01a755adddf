// What a chat template can be given, and how its model writes tool calls and reasoning. It is found
// by rendering made-up conversations, so it needs no list of models and follows --chat-template.
#pragma once

#include <string_view>

#include "engine/text/chat/chat_template.h"

namespace nibble {

constexpr std::string_view kThinkOpen = "<think>";
constexpr std::string_view kThinkClose = "</think>";

// A call is the object {"name": NAME, KEY: ARGUMENTS}. The formats differ in what surrounds it.
struct CallFormat {
  enum class Grouping {
    kOneABlock,   // open call close open call close
    kList,        // open [call, call] close
    kSemicolons,  // call; call, with `open` optional at the start of a reply.
  };

  std::string_view name;
  std::string_view open;
  std::string_view close;  // May be empty.
  std::string_view arguments_key;
  Grouping grouping = Grouping::kOneABlock;
  bool has_ids = false;  // A call may end with an "id", and every id has nine characters.
};

inline constexpr CallFormat kHermesCalls{"Hermes", "<tool_call>", "</tool_call>", "arguments"};
inline constexpr CallFormat kLlamaCalls{"Llama 3 JSON", "<|python_tag|>", "", "parameters",
                                        CallFormat::Grouping::kSemicolons};
inline constexpr CallFormat kMistralCalls{
    "Mistral", "[TOOL_CALLS]", "", "arguments", CallFormat::Grouping::kList, /*has_ids=*/true};
inline constexpr CallFormat kPhiCalls{"Phi-4", "<|tool_call|>", "<|/tool_call|>", "arguments",
                                      CallFormat::Grouping::kList};
// Of the models whose templates ignore tools, SmolLM2 was trained on this form.
inline constexpr CallFormat kFallbackCalls{"fallback", "<tool_call>", "</tool_call>", "arguments",
                                           CallFormat::Grouping::kList};

struct Dialect {
  // Where the template looks for tools.
  enum class Tools { kVariable, kInSystemMessage, kNowhere };

  Tools tools = Tools::kNowhere;
  CallFormat calls = kFallbackCalls;
  bool calls_are_guessed = false;  // It prints tools, but in none of the formats above.
  bool needs_whole_tools = false;  // It fails on a tool without a description or parameters.
  bool prints_calls = false;       // Earlier calls and their results.
  bool prints_parallel_calls = false;
  bool prints_system = false;
  bool prints_later_systems = false;  // System messages after the first message.
  bool thinks = false;                // It knows of <think>.
};

// A model may have one template for conversations with tools and one for the rest. A template that
// is missing or broken gives the defaults.
Dialect ProbeDialect(const ChatTemplate& chat_template, bool has_tools);

}  // namespace nibble
