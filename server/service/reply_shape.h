// What a reply may hold besides text. The grammar that steers the model and the parsers that read
// its reply both follow from this.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "engine/text/chat/dialect.h"

namespace nibble {

enum class Thinking {
  kNever,
  kOptional,  // The reply may start with <think>.
  kBegun,     // The prompt has opened the tag.
};

struct ReplyShape {
  Thinking thinking = Thinking::kNever;
  CallFormat format;
  std::set<std::string, std::less<>> tool_names;  // Those that may be called.
  bool must_call = false;
  bool parallel_calls = true;
  bool text_is_bound = false;  // By an OutputFormat. A reply is then calls or text, never both.

  bool IsMarker(std::string_view text) const {
    if (thinking != Thinking::kNever && (text == kThinkOpen || text == kThinkClose)) return true;
    return !tool_names.empty() && (text == format.open || text == format.close);
  }
};

}  // namespace nibble
