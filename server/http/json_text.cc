#include "server/http/json_text.h"

#include <utf8proc.h>

#include <charconv>
#include <iterator>

namespace nibble::http {
namespace {

// Of the character that `text` begins with; 0 if it begins with none.
size_t CharacterSize(std::string_view text) {
  if (static_cast<unsigned char>(text.front()) < 0x80) return 1;
  utf8proc_int32_t code_point = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code_point);
  return size > 0 ? size : 0;
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t size = CharacterSize(text);
    if (size == 0) return false;
    text.remove_prefix(size);
  }
  return true;
}

JsonText& JsonText::String(std::string_view text) {
  out_ += '"';
  while (!text.empty()) {
    const auto byte = static_cast<unsigned char>(text.front());
    const size_t size = CharacterSize(text);
    if (size == 0) {
      out_ += "\\ufffd";
    } else if (byte == '\n') {
      out_ += "\\n";
    } else if (byte < 0x20) {
      out_.append(byte < 0x10 ? "\\u000" : "\\u001").push_back("0123456789abcdef"[byte % 16]);
    } else {
      if (byte == '"' || byte == '\\') out_ += '\\';
      out_ += text.substr(0, size);
    }
    text.remove_prefix(size == 0 ? 1 : size);
  }
  out_ += '"';
  return *this;
}

JsonText& JsonText::Integer(int64_t value) {
  char digits[24];
  out_.append(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return *this;
}

JsonText& JsonText::Float(float value) {
  char digits[24];
  const std::string_view text(digits, std::to_chars(digits, std::end(digits), value).ptr);
  // Clients with strict types would take "-0" for an integer.
  return Raw(text).Raw(text.find_first_of(".e") == std::string_view::npos ? ".0" : "");
}

}  // namespace nibble::http
