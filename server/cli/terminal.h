// Reading from a person's terminal, and writing text to it that came from elsewhere.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nibble {

// `text`, which is UTF-8, with nothing left that a terminal would obey: control characters but the
// line end and the tab become their pictures (␛) or U+FFFD, and carriage returns are dropped.
std::string Harmless(std::string_view text);

// `text` as one word of a POSIX shell.
std::string ShellQuote(const std::string& text);

// Standard input, a message at a time: a line, or on a terminal all the lines of one paste.
class MessageReader {
 public:
  std::optional<std::string> Next();  // Nothing at the end of the input.

 private:
  bool ReadMore();

  std::string unread_;
  bool at_start_ = true;
};

}  // namespace nibble
