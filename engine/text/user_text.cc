#include "engine/text/user_text.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "engine/text/tokenizer/unicode.h"

namespace nibble {
namespace {

[[noreturn]] void RefuseText(const std::string& name, const std::string& problem) {
  throw Error(ErrorKind::kInvalidArgument, name + " " + problem);
}

// The file may be a pipe, which has no size.
std::string ReadLimited(const std::filesystem::path& path, const std::string& name,
                        size_t max_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::vector<char> piece(1 << 16);
  while (file) {
    file.read(piece.data(), std::ssize(piece));
    bytes.append(piece.data(), file.gcount());
    if (bytes.size() > max_bytes) {
      RefuseText(name, "is over " + std::to_string(max_bytes >> 20) + " MiB; use a part of it");
    }
  }
  if (!file.eof()) RefuseText(name, std::string("cannot be read: ") + std::strerror(errno));
  return bytes;
}

std::string ConvertToUtf8(const std::string& name, std::string bytes, const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    RefuseText(name, "is " + encoding + ", which this system cannot convert; save it as UTF-8");
  }
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) {
    RefuseText(name, "is not valid " + encoding + " at byte " + std::to_string(in - bytes.data()));
  }
  text.resize(text.size() - out_left);
  return text;
}

std::string DecodeByMark(const std::string& name, std::string bytes) {
  const std::string_view start = std::string_view(bytes).substr(0, 4);
  if (start == std::string_view("\xFF\xFE\0\0", 4) ||
      start == std::string_view("\0\0\xFE\xFF", 4)) {
    return ConvertToUtf8(name, std::move(bytes), "UTF-32");
  }
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    return ConvertToUtf8(name, std::move(bytes), "UTF-16");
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

std::string ReadUserText(const std::filesystem::path& path, const std::string& name,
                         size_t max_bytes) {
  std::string text = DecodeByMark(name, ReadLimited(path, name, max_bytes));
  UnifyLineEnds(text);
  // UTF-16 without a mark is often valid UTF-8, but full of zeros.
  const size_t sound = std::min(ValidUtf8Size(text), text.find('\0'));
  if (sound < text.size()) {
    const auto line = 1 + std::count(text.data(), text.data() + sound, '\n');
    RefuseText(name, "is not UTF-8 text at line " + std::to_string(line) + "; save it as UTF-8");
  }
  if (text.find_first_not_of(" \t\n") == std::string::npos) RefuseText(name, "holds no text");
  return text;
}

}  // namespace nibble
