// The prompts of a load test: made up to a length, or read from a file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace nibble::bench {

struct ChatMessage {
  std::string role;
  std::string content;

  bool operator==(const ChatMessage&) const = default;
};

using TokenIds = std::vector<int32_t>;
using Messages = std::vector<ChatMessage>;

struct Prompt {
  std::variant<std::string, TokenIds, Messages> input;
  int max_tokens = 0;
};

// Gives the next prompt, without end.
using PromptSource = std::function<Prompt()>;

struct PromptShape {
  int input_len = 512;
  int shared_prefix_len = 0;  // Of `input_len`.
  int output_len = 128;
  bool chat = false;  // Whether text goes out as a user's message.
};

// Random token ids, or for a chat random words that are one token each in common vocabularies.
// Sources with different seeds share nothing, not even the prefix.
PromptSource SyntheticPrompts(const PromptShape& shape, uint64_t seed);

// Each line is an object with `prompt` (text or token ids) or `messages`, and perhaps `max_tokens`.
// Throws an Error that names the first broken line.
std::vector<Prompt> ReadPromptFile(const std::filesystem::path& path, const PromptShape& shape);

}  // namespace nibble::bench
