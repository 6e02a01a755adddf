#include "server/cli/terminal.h"

#include <poll.h>
#include <unistd.h>

#include <utility>

namespace nibble {
namespace {

// The lines of a paste come closer together than this, and typed ones further apart.
constexpr int kPasteGapMilliseconds = 20;

bool InputFollowsAtOnce() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&input, 1, kPasteGapMilliseconds) > 0;
}

}  // namespace

std::string Harmless(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool is_c1 =
        byte == 0xc2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xa0;
    if (is_c1) {
      shown += "\uFFFD";
      ++i;
    } else if (byte == '\n' || byte == '\t' || (byte >= ' ' && byte != 0x7f)) {
      shown += text[i];
    } else if (byte != '\r') {
      // U+2400 to U+241F picture the C0 controls, and U+2421 pictures DEL.
      shown.append("\xe2\x90").push_back(static_cast<char>(byte == 0x7f ? 0xa1 : 0x80 + byte));
    }
  }
  return shown;
}

std::string ShellQuote(const std::string& text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

std::optional<std::string> MessageReader::Next() {
  while (unread_.find('\n') == std::string::npos && ReadMore()) {
  }
  const bool is_terminal = isatty(STDIN_FILENO) != 0;
  while (is_terminal && !unread_.empty() && InputFollowsAtOnce() && ReadMore()) {
  }
  if (unread_.empty()) return std::nullopt;

  const size_t end = is_terminal ? unread_.rfind('\n') : unread_.find('\n');
  std::string message = unread_.substr(0, end);
  unread_.erase(0, end == std::string::npos ? end : end + 1);
  // A file that was saved on Windows.
  if (std::exchange(at_start_, false) && message.starts_with("\uFEFF")) message.erase(0, 3);
  if (message.ends_with('\r')) message.pop_back();
  return message;
}

bool MessageReader::ReadMore() {
  char buffer[4096];
  const ssize_t size = read(STDIN_FILENO, buffer, sizeof(buffer));
  if (size > 0) unread_.append(buffer, size);
  return size > 0;
}

}  // namespace nibble
