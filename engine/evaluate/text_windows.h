// Turns a text that a user wrote into windows of tokens, to score or to calibrate on.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace nibble {

class Tokenizer;

// A sequence that a model reads from position 0, knowing nothing of the others.
using TokenWindow = std::vector<int32_t>;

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
