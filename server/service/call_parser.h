// Finds the tool calls in a reply as it streams. Text is held back only while it may be the opening
// of a call, up to the brace of its arguments; an opening that goes wrong, or names no tool, is
// text after all. The result does not depend on where the pieces are cut.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/service/reply.h"
#include "server/service/reply_shape.h"

namespace nibble {

class CallParser {
 public:
  explicit CallParser(const ReplyShape& shape) : shape_(&shape) {}  // It must outlive this.

  // Appends to `calls`, at most one piece a call, and returns the text outside them, less the white
  // space before a call and after the last. `is_last` marks the end of the reply.
  std::string Push(std::string_view text, bool is_last, std::vector<CallPiece>& calls);

  int num_calls() const { return num_calls_; }
  bool in_arguments() const { return state_ == State::kArguments; }

 private:
  enum class State { kStart, kText, kArguments, kRestOfCall, kAfterCall };
  class Scanner;

  // Each takes what it can from the front of `rest`, and may return false to wait for more.
  bool ReadText(std::string_view& rest, bool is_last, std::vector<CallPiece>& calls,
                std::string& content);
  bool ReadAfterCall(std::string_view& rest, std::vector<CallPiece>& calls);
  void ReadJson(std::string_view& rest, std::vector<CallPiece>& calls);

  bool TakeOpening(Scanner& scanner, std::vector<CallPiece>& calls);
  bool TakeCallHead(Scanner& scanner, std::vector<CallPiece>& calls);

  const ReplyShape* shape_;
  State state_ = State::kStart;
  std::string unread_;
  std::string held_space_;
  int num_calls_ = 0;
  // Within a call's JSON.
  size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace nibble
