// Parts the <think> block at the start of a reply from the answer after it. The result does not
// depend on where the pieces of text are cut.
#pragma once

#include <string>
#include <string_view>

#include "server/service/reply_shape.h"

namespace nibble {

class ReasoningParser {
 public:
  explicit ReasoningParser(Thinking thinking);

  // Appends to `reasoning`, and returns the answer's next text. The white space around the
  // reasoning and the line ends before the answer are dropped. With `is_last` nothing is held back.
  std::string Push(std::string_view text, bool is_last, std::string& reasoning);

  bool is_thinking() const { return state_ == State::kThinking; }

 private:
  enum class State { kStart, kThinking, kBeforeAnswer, kAnswer };

  void ReadStart(bool is_last);
  void ReadThought(bool is_last, std::string& reasoning);

  State state_ = State::kAnswer;
  std::string unread_;
  std::string held_space_;
  bool has_reasoning_ = false;
};

}  // namespace nibble
