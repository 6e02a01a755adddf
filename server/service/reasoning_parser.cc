#include "server/service/reasoning_parser.h"

#include <utility>

#include "server/service/white_space.h"

namespace nibble {
namespace {

// More white space than this starts an answer, so that it is not held back for ever.
constexpr size_t kMaxSpaceBeforeThought = 16;

// Where `marker` starts, or else where it may be starting at the end of `text`, or else the end.
size_t FindWholeOrBegun(std::string_view text, std::string_view marker) {
  for (size_t at = text.find(marker[0]); at < text.size(); at = text.find(marker[0], at + 1)) {
    if (marker.starts_with(text.substr(at, marker.size()))) return at;
  }
  return text.size();
}

}  // namespace

ReasoningParser::ReasoningParser(Thinking thinking) {
  if (thinking == Thinking::kOptional) state_ = State::kStart;
  if (thinking == Thinking::kBegun) state_ = State::kThinking;
}

std::string ReasoningParser::Push(std::string_view text, bool is_last, std::string& reasoning) {
  unread_ += text;
  if (state_ == State::kStart) ReadStart(is_last);
  if (state_ == State::kThinking) ReadThought(is_last, reasoning);
  if (state_ == State::kBeforeAnswer) {
    unread_.erase(0, unread_.find_first_not_of('\n'));
    if (!unread_.empty()) state_ = State::kAnswer;
  }
  return state_ == State::kAnswer ? std::exchange(unread_, {}) : std::string();
}

void ReasoningParser::ReadStart(bool is_last) {
  const std::string_view start = TrimStart(unread_);
  const size_t num_spaces = unread_.size() - start.size();
  const bool is_near = num_spaces <= kMaxSpaceBeforeThought;
  if (is_near && start.starts_with(kThinkOpen)) {
    unread_.erase(0, num_spaces + kThinkOpen.size());
    state_ = State::kThinking;
  } else if (!is_near || is_last || !kThinkOpen.starts_with(start)) {
    state_ = State::kAnswer;
  }
}

void ReasoningParser::ReadThought(bool is_last, std::string& reasoning) {
  const std::string_view unread = unread_;
  size_t end = FindWholeOrBegun(unread, kThinkClose);
  const bool is_closed = unread.substr(end).starts_with(kThinkClose);
  if (is_last && !is_closed) end = unread.size();
  std::string_view thought = unread.substr(0, end);
  if (!has_reasoning_) thought = TrimStart(thought);
  has_reasoning_ |= !thought.empty();
  AppendHoldingSpace(thought, held_space_, reasoning);
  unread_.erase(0, is_closed ? end + kThinkClose.size() : end);
  if (is_closed) state_ = State::kBeforeAnswer;
}

}  // namespace nibble
