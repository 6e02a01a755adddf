// Finds stop strings in text that arrives in pieces, with a result that does not depend on where
// the pieces are cut: the match that ends first wins, and of those the longest.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

// A string prepared for Knuth-Morris-Pratt search. A request's choices share it.
class StopString {
 public:
  explicit StopString(std::string text);  // Not empty.

  // How much of the string is matched after `byte`, if `matched` bytes were before it.
  size_t Advance(size_t matched, char byte) const;
  size_t size() const { return text_.size(); }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::vector<size_t> borders_;  // By length: the longest proper prefix that is also a suffix.
};

class StopFilter {
 public:
  // `stops` must outlive this. With `keep_match`, the stop string is the end of the output.
  StopFilter(const std::vector<StopString>& stops, bool keep_match);

  // Returns the text that can no longer be part of a match. A match counts only if it ends in a
  // piece that is `armed`. Not to be called once stopped.
  std::string Push(std::string_view piece, bool armed);
  // Returns what is held back, at the end of a stretch of text. No match spans that end.
  std::string Flush();

  bool stopped() const { return match_ != nullptr; }
  const std::string& match() const { return match_->text(); }  // Once stopped.

 private:
  const std::vector<StopString>* stops_;
  bool keep_match_;
  std::vector<size_t> matched_;  // By stop string.
  std::string held_;
  const StopString* match_ = nullptr;
};

}  // namespace nibble
