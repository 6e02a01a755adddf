#include "server/service/call_parser.h"

#include <algorithm>
#include <optional>

#include "server/service/random_id.h"
#include "server/service/validate.h"
#include "server/service/white_space.h"

namespace nibble {

// Reads words, with any white space between them, and notes when the text ends too soon to tell.
class CallParser::Scanner {
 public:
  explicit Scanner(std::string_view text)
      : text_(text.substr(0, kMaxBytes)), may_grow_(text.size() < kMaxBytes) {}

  bool Sees(std::string_view word) {
    const std::string_view next = TrimStart(text_.substr(position_));
    if (next.starts_with(word)) return true;
    ran_out_ |= word.starts_with(next);
    return false;
  }

  bool Take(std::string_view word) {
    if (word.empty() || !Sees(word)) return false;
    SkipSpace();
    position_ += word.size();
    return true;
  }

  // A string without escapes.
  std::optional<std::string_view> TakeString() {
    if (!Take("\"")) return std::nullopt;
    const size_t begin = position_;
    const size_t end = text_.find('"', begin);
    ran_out_ |= end == std::string_view::npos;
    if (end == std::string_view::npos) return std::nullopt;
    position_ = end + 1;
    return text_.substr(begin, end - begin);
  }

  void SkipSpace() { position_ = text_.size() - TrimStart(text_.substr(position_)).size(); }
  void Rewind() { position_ = 0; }
  size_t position() const { return position_; }
  bool needs_more() const { return ran_out_ && may_grow_; }

 private:
  // Bounds what is held back, and read again with each piece.
  static constexpr size_t kMaxBytes = kMaxToolNameBytes + 768;

  std::string_view text_;
  bool may_grow_;
  size_t position_ = 0;
  bool ran_out_ = false;
};

std::string CallParser::Push(std::string_view text, bool is_last, std::vector<CallPiece>& calls) {
  if (shape_->tool_names.empty()) return std::string(text);
  std::string content;
  std::string_view rest = unread_.append(text);
  for (bool goes_on = true; goes_on && !rest.empty();) {
    if (state_ == State::kStart || state_ == State::kText) {
      goes_on = ReadText(rest, is_last, calls, content);
    } else if (state_ == State::kAfterCall) {
      goes_on = ReadAfterCall(rest, calls);
    } else {
      ReadJson(rest, calls);
    }
  }
  unread_.erase(0, unread_.size() - rest.size());
  if (is_last && num_calls_ == 0) content += held_space_;
  return content;
}

bool CallParser::ReadText(std::string_view& rest, bool is_last, std::vector<CallPiece>& calls,
                          std::string& content) {
  const char first_of_marker = shape_->format.open.front();
  const bool may_open =
      state_ == State::kStart || (!shape_->text_is_bound && rest.front() == first_of_marker);
  if (may_open) {
    Scanner scanner(rest);
    if (TakeOpening(scanner, calls)) {
      rest.remove_prefix(scanner.position());
      return true;
    }
    // Held until the end, the opening of a further call is dropped, and that of a first is text.
    if (scanner.needs_more() && (!is_last || num_calls_ > 0)) return false;
  }
  state_ = State::kText;
  const size_t size = std::min(rest.find(first_of_marker, 1), rest.size());
  AppendHoldingSpace(rest.substr(0, size), held_space_, content);
  rest.remove_prefix(size);
  return true;
}

// Follows only strings and brackets: the grammar has seen to the rest.
void CallParser::ReadJson(std::string_view& rest, std::vector<CallPiece>& calls) {
  size_t size = 0;
  for (bool closed = false; !closed && size < rest.size(); closed = depth_ == 0) {
    const char byte = rest[size++];
    if (in_string_) {
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
    } else {
      in_string_ = byte == '"';
      if (byte == '{' || byte == '[') ++depth_;
      if (byte == '}' || byte == ']') --depth_;
    }
  }
  if (state_ == State::kArguments) {
    const int index = num_calls_ - 1;
    if (calls.empty() || calls.back().index != index) calls.push_back({.index = index});
    calls.back().arguments += rest.substr(0, size);
  }
  rest.remove_prefix(size);
  if (depth_ > 0) return;
  depth_ = state_ == State::kArguments ? 1 : 0;
  state_ = state_ == State::kArguments ? State::kRestOfCall : State::kAfterCall;
}

// The next call of this block, or the block's end. What a reply's end cuts short here is dropped.
bool CallParser::ReadAfterCall(std::string_view& rest, std::vector<CallPiece>& calls) {
  Scanner scanner(rest);
  const bool has_separator = scanner.Take(",") || scanner.Take(";");
  if (!has_separator || !TakeCallHead(scanner, calls)) {
    scanner.Rewind();
    scanner.Take("]");
    scanner.Take(shape_->format.close);
    if (scanner.needs_more()) return false;
    state_ = State::kText;
  }
  rest.remove_prefix(scanner.position());
  return true;
}

bool CallParser::TakeOpening(Scanner& scanner, std::vector<CallPiece>& calls) {
  const CallFormat& format = shape_->format;
  if (!scanner.Take(format.open)) {
    const bool needs_no_marker =
        state_ == State::kStart && format.grouping == CallFormat::Grouping::kSemicolons;
    return needs_no_marker && TakeCallHead(scanner, calls);
  }
  if (!scanner.Take("[") || !scanner.Sees("]")) return TakeCallHead(scanner, calls);
  state_ = State::kAfterCall;  // Of an empty list, by which SmolLM2 says that it needs no tool.
  return true;
}

bool CallParser::TakeCallHead(Scanner& scanner, std::vector<CallPiece>& calls) {
  if (num_calls_ > 0 && !shape_->parallel_calls) return false;
  if (!scanner.Take("{") || !scanner.Take(R"("name")") || !scanner.Take(":")) return false;
  const std::optional<std::string_view> name = scanner.TakeString();
  if (!name || !shape_->tool_names.contains(*name) || !scanner.Take(",")) return false;
  if (scanner.TakeString() != shape_->format.arguments_key) return false;
  if (!scanner.Take(":") || !scanner.Sees("{")) return false;
  scanner.SkipSpace();
  calls.push_back({.index = num_calls_++, .id = RandomCallId(), .name = std::string(*name)});
  held_space_.clear();
  state_ = State::kArguments;
  return true;
}

}  // namespace nibble
