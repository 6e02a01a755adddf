// Terms for the pieces of JSON, with a bounded amount of white space between them.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/text/grammar/numbers.h"
#include "engine/text/grammar/speller.h"

namespace nibble::grammar {

// The terms by which the inside of a free string is recognized.
struct StringTerms {
  TermId character = kNothing;
  TermId quote = kNothing;
};

struct Member {
  TermId key = kNothing;
  TermId value = kNothing;
  bool required = false;
};

class JsonSyntax {
 public:
  explicit JsonSyntax(Terms& terms);

  // Each pattern matches somewhere in the string.
  TermId String(const std::vector<std::string>& patterns = {}, Counts length = {});
  TermId Number(bool whole, const std::vector<NumberRule>& rules = {});
  TermId Array(std::span<const TermId> first_items, TermId other_item, Counts size);
  // The listed members in their order, then up to `max_others` like `other`.
  TermId Object(std::span<const Member> listed, const Member& other = {}, int max_others = 0,
                bool may_be_empty = true);
  TermId AnyValue();

  StringTerms string_terms() const { return string_terms_; }

 private:
  TermId Plain(std::string_view pattern);
  TermId StringContent(const std::vector<std::string>& patterns, Counts length);
  TermId Enclose(std::string_view open, TermId content, bool may_be_empty, std::string_view close);

  Terms& terms_;
  Speller plain_;
  Speller escaped_;
  StringTerms string_terms_;
  TermId space_;
  TermId comma_;
  TermId colon_;
  TermId any_value_ = kNothing;
  std::map<std::pair<std::vector<std::string>, Counts>, TermId> strings_;
  std::map<std::pair<bool, std::vector<NumberRule>>, TermId> numbers_;
};

}  // namespace nibble::grammar
