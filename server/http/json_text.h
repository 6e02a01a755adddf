// Writes replies as JSON text directly: a stream makes a small object for every token, and a tree
// for each would cost more than all the rest of its way.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace nibble::http {

bool IsUtf8(std::string_view text);

// Appends to a string. The caller writes the punctuation, with Raw.
class JsonText {
 public:
  explicit JsonText(std::string& out) : out_(out) {}

  JsonText& Raw(std::string_view json) {
    out_.append(json);
    return *this;
  }
  JsonText& String(std::string_view text);  // Bytes that are not UTF-8 become U+FFFD.
  JsonText& Integer(int64_t value);
  JsonText& Float(float value);  // Finite; in the fewest digits that give it back.

  // An array, whose elements `write` appends.
  template <typename Range, typename Write>
  JsonText& Array(const Range& range, Write write) {
    std::string_view separator;
    Raw("[");
    for (const auto& element : range) {
      Raw(separator);
      write(element);
      separator = ",";
    }
    return Raw("]");
  }

 private:
  std::string& out_;
};

}  // namespace nibble::http
