#include "server/bench/prompts.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "engine/base/error.h"
#include "engine/base/files.h"

namespace nibble::bench {
namespace {

// Vocabularies keep their control tokens in the first thousand ids or after the last ordinary
// token, and the smallest in use has 32,000.
constexpr int32_t kFirstOrdinaryToken = 1000;
constexpr int32_t kNumOrdinaryTokens = 30000;

constexpr std::array kWords = {
    "air",  "bank", "bird",  "black", "blue",  "boat",  "book", "box",   "call",  "car",   "city",
    "cold", "dark", "day",   "deep",  "dog",   "door",  "east", "eye",   "face",  "field", "fire",
    "fish", "food", "game",  "gold",  "green", "hand",  "high", "hill",  "home",  "hot",   "house",
    "king", "land", "light", "line",  "long",  "map",   "moon", "name",  "night", "north", "old",
    "open", "page", "park",  "rain",  "red",   "river", "road", "rock",  "room",  "sea",   "ship",
    "snow", "song", "star",  "stone", "sun",   "town",  "tree", "water", "wind"};

void ExtendRandomly(TokenIds& ids, int length, std::mt19937_64& random) {
  while (std::ssize(ids) < length) {
    ids.push_back(kFirstOrdinaryToken + static_cast<int32_t>(random() % kNumOrdinaryTokens));
  }
}

std::string WordsFor(const TokenIds& ids) {
  std::string text;
  for (const int32_t id : ids) {
    if (!text.empty()) text += ' ';
    text += kWords[id % kWords.size()];
  }
  return text;
}

void RequireOfLine(bool holds, const std::string& complaint) {
  if (!holds) throw Error(ErrorKind::kInvalidArgument, complaint);
}

// Also as 8.0, which is how pandas writes a column with gaps.
bool IsCount(const nlohmann::json& value) {
  const double number = value.is_number() ? value.get<double>() : -1;
  return number >= 0 && number <= std::numeric_limits<int32_t>::max() &&
         number == std::floor(number);
}

Messages ParseMessages(const nlohmann::json& list) {
  RequireOfLine(list.is_array() && !list.empty(), "`messages` must be a list of messages");
  Messages messages;
  for (const nlohmann::json& message : list) {
    const auto text = [&](const char* key) {
      RequireOfLine(message.contains(key) && message[key].is_string(),
                    fmt::format("message {} needs a string `{}`", messages.size() + 1, key));
      return message[key].get<std::string>();
    };
    messages.push_back({text("role"), text("content")});
  }
  return messages;
}

Prompt ParsePromptLine(const std::string& text, const PromptShape& shape) {
  nlohmann::json line = nlohmann::json::parse(text);
  RequireOfLine(line.is_object(), R"(expected an object, like {"prompt": "Hello"})");
  const nlohmann::json& input = line["prompt"];
  const nlohmann::json& messages = line["messages"];
  const nlohmann::json& limit = line["max_tokens"];
  RequireOfLine(input.is_null() != messages.is_null(), "give either `prompt` or `messages`");
  RequireOfLine(limit.is_null() || (IsCount(limit) && limit.get<int>() > 0),
                "`max_tokens` must be a whole number above 0");
  const int max_tokens = limit.is_null() ? shape.output_len : limit.get<int>();

  if (input.is_null()) return {ParseMessages(messages), max_tokens};
  if (input.is_string()) {
    std::string content = input.get<std::string>();
    RequireOfLine(!content.empty(), "`prompt` is empty");
    if (shape.chat) return {Messages{{"user", std::move(content)}}, max_tokens};
    return {std::move(content), max_tokens};
  }
  RequireOfLine(
      input.is_array() && !input.empty() && std::all_of(input.begin(), input.end(), IsCount),
      "`prompt` must be a string or a list of token ids");
  RequireOfLine(!shape.chat, "token ids cannot be sent as a chat");
  return {input.get<TokenIds>(), max_tokens};
}

}  // namespace

PromptSource SyntheticPrompts(const PromptShape& shape, uint64_t seed) {
  std::mt19937_64 random(seed);
  TokenIds prefix;
  ExtendRandomly(prefix, shape.shared_prefix_len, random);
  return [shape, prefix, random]() mutable -> Prompt {
    TokenIds ids = prefix;
    ExtendRandomly(ids, shape.input_len, random);
    if (shape.chat) return {Messages{{"user", WordsFor(ids)}}, shape.output_len};
    return {std::move(ids), shape.output_len};
  };
}

std::vector<Prompt> ReadPromptFile(const std::filesystem::path& path, const PromptShape& shape) {
  const std::string text = ReadTextFile(path);
  RequireOfLine(text.find('\0') == std::string::npos,
                path.string() + " is not UTF-8 text; save it as UTF-8");
  std::istringstream lines(text);
  std::vector<Prompt> prompts;
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const auto broken = [&](const std::string& why) {
      return Error(ErrorKind::kInvalidArgument,
                   fmt::format("{}, line {}: {}", path.string(), number, why));
    };
    try {
      prompts.push_back(ParsePromptLine(line, shape));
    } catch (const nlohmann::json::parse_error& error) {
      throw broken(fmt::format("not JSON at byte {}; a line must be one whole object, in UTF-8",
                               error.byte));
    } catch (const std::exception& error) {
      throw broken(error.what());
    }
  }
  RequireOfLine(!prompts.empty(), path.string() + " has no prompts");
  return prompts;
}

}  // namespace nibble::bench
