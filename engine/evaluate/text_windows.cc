#include "engine/evaluate/text_windows.h"

#include <algorithm>
#include <string>
#include <utility>

#include "engine/base/error.h"
#include "engine/text/tokenizer/tokenizer.h"

namespace nibble {

std::vector<TokenWindow> CutIntoWindows(const Tokenizer& tokenizer, std::string_view text,
                                        int size) {
  TokenWindow start = tokenizer.Encode("", /*add_special_tokens=*/true);
  start.resize(!start.empty() && start.front() == tokenizer.bos_id() ? 1 : 0);
  std::vector<TokenWindow> windows;
  for (const int32_t token : tokenizer.Encode(text, /*add_special_tokens=*/false)) {
    if (windows.empty() || std::ssize(windows.back()) == size) {
      windows.push_back(start);
      if (!start.empty() && token == start.front()) continue;  // The text spells its own.
    }
    windows.back().push_back(token);
  }
  if (!windows.empty() && windows.back().size() < 2) windows.pop_back();
  return windows;
}

std::vector<TokenWindow> SpreadWindows(std::vector<TokenWindow> windows, int64_t max_tokens) {
  if (windows.empty()) return windows;
  const int64_t size = std::ssize(windows.front());
  const int64_t count = std::min<int64_t>((max_tokens + size - 1) / size, std::ssize(windows));
  std::vector<TokenWindow> chosen;
  for (int64_t i = 0; i < count; ++i) {
    chosen.push_back(std::move(windows[i * std::ssize(windows) / count]));
    chosen.back().resize(std::min<int64_t>(std::ssize(chosen.back()), max_tokens - i * size));
  }
  return chosen;
}

int64_t CountTokens(std::span<const TokenWindow> windows) {
  int64_t count = 0;
  for (const TokenWindow& window : windows) count += std::ssize(window);
  return count;
}

void CheckTokens(std::span<const int32_t> tokens, int vocab_size) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    throw Error(ErrorKind::kInvalidArgument, "the text has token " + std::to_string(token) +
                                                 ", but the model has only " +
                                                 std::to_string(vocab_size) + " tokens");
  }
}

}  // namespace nibble
