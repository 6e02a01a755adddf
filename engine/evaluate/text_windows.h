// Turns a text file that a user wrote into windows of tokens, to score or to calibrate on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

class Tokenizer;

// A sequence that a model reads from position 0, knowing nothing of the others.
using TokenWindow = std::vector<int32_t>;

constexpr size_t kMaxUserTextBytes = size_t{256} << 20;

// The file as UTF-8 with "\n" for line ends. It may be UTF-16 or UTF-32 if it starts with a byte
// order mark. Throws Error(kInvalidArgument) if it is unreadable, blank, too large or not text.
std::string ReadUserText(const std::filesystem::path& path);

// Consecutive windows of `size` tokens, at least 2, the last of which may be shorter. Each starts
// with BOS if the tokenizer starts a text so. A last window of one token is left out.
std::vector<TokenWindow> CutIntoWindows(const Tokenizer& tokenizer, std::string_view text,
                                        int size);

// Windows from all over the text that have `max_tokens` tokens together, or all if they have fewer.
std::vector<TokenWindow> SpreadWindows(std::vector<TokenWindow> windows, int64_t max_tokens);

int64_t CountTokens(std::span<const TokenWindow> windows);

// Throws Error(kInvalidArgument) if a model of this vocabulary lacks one of the tokens.
void CheckTokens(std::span<const int32_t> tokens, int vocab_size);

}  // namespace nibble
