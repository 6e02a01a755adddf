#include "engine/evaluate/text_windows.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <utility>

#include "engine/base/error.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

[[noreturn]] void RefuseText(const std::filesystem::path& path, const std::string& problem) {
  throw Error(ErrorKind::kInvalidArgument, path.string() + " " + problem);
}

// The file may be a pipe, which has no size.
std::string ReadLimited(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::vector<char> piece(1 << 16);
  while (file) {
    file.read(piece.data(), std::ssize(piece));
    bytes.append(piece.data(), file.gcount());
    if (bytes.size() > kMaxUserTextBytes) {
      RefuseText(path,
                 "is over " + std::to_string(kMaxUserTextBytes >> 20) + " MiB; use a part of it");
    }
  }
  if (!file.eof()) RefuseText(path, std::string("cannot be read: ") + std::strerror(errno));
  return bytes;
}

std::string ConvertToUtf8(const std::filesystem::path& path, std::string bytes,
                          const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    RefuseText(path, "is " + encoding + ", which this system cannot convert; save it as UTF-8");
  }
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) {
    RefuseText(path, "is not valid " + encoding + " at byte " + std::to_string(in - bytes.data()));
  }
  text.resize(text.size() - out_left);
  return text;
}

std::string DecodeByMark(const std::filesystem::path& path, std::string bytes) {
  const std::string_view start = std::string_view(bytes).substr(0, 4);
  if (start == std::string_view("\xFF\xFE\0\0", 4) ||
      start == std::string_view("\0\0\xFE\xFF", 4)) {
    return ConvertToUtf8(path, std::move(bytes), "UTF-32");
  }
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    return ConvertToUtf8(path, std::move(bytes), "UTF-16");
  }
  if (start.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  return bytes;
}

void UnifyLineEnds(std::string& text) {
  size_t size = 0;
  char previous = 0;
  for (const char c : text) {
    if (previous != '\r' || c != '\n') text[size++] = c == '\r' ? '\n' : c;
    previous = c;
  }
  text.resize(size);
}

}  // namespace

std::string ReadUserText(const std::filesystem::path& path) {
  std::string text = DecodeByMark(path, ReadLimited(path));
  UnifyLineEnds(text);
  // UTF-16 without a mark is often valid UTF-8, but full of zeros.
  const size_t sound = std::min(ValidUtf8Size(text), text.find('\0'));
  if (sound < text.size()) {
    const auto line = 1 + std::count(text.data(), text.data() + sound, '\n');
    RefuseText(path, "is not UTF-8 text at line " + std::to_string(line) + "; save it as UTF-8");
  }
  if (text.find_first_not_of(" \t\n") == std::string::npos) RefuseText(path, "holds no text");
  return text;
}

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
