// What a client gets back. A reply is a series of deltas; a plain reply is that series, joined.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "kernels/sampling.h"

namespace nibble {

// Log-probabilities are the raw model's, and always finite.
struct ScoredToken {
  int32_t token = 0;
  std::optional<float> logprob;   // Unset for a prompt's first token.
  std::vector<TokenLogprob> top;  // Largest first.
  size_t text_offset = 0;         // Where its text starts in the choice's, in code points.
};

// A tool call, or a piece of one. A call's pieces all come before the next call's.
struct CallPiece {
  int index = 0;          // Among the choice's calls.
  std::string id;         // In the first piece only. Nine letters and digits, as Mistral wants.
  std::string name;       // In the first piece only, and whole.
  std::string arguments;  // Joined, they are a JSON object, unless the choice ends in kLength.
};

enum class ChoiceEnd { kStop, kLength, kToolCalls };

// One choice, or a piece of it. Its reasoning comes first, then its text, then its calls; only a
// model that writes text after a call breaks that order.
struct Choice {
  int index = 0;
  std::string reasoning;
  std::string text;                 // Valid UTF-8, as all text here. Empty while it is held back.
  std::vector<CallPiece> calls;     // In a joined choice, one whole piece a call.
  std::vector<int32_t> tokens;      // Generated, the one that stopped it included.
  std::vector<ScoredToken> scores;  // With `logprobs`: the echoed tokens, then the generated.
  std::optional<ChoiceEnd> end;     // Set in a choice's last piece.
  std::string stop_string;          // With kStop: the one that matched, if any.
};

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, whatever `n` is.
  int64_t cached_tokens = 0;  // Of those.
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  // Of those.
};

// One generated token, or the end of a choice that has none.
struct Delta {
  Choice choice;
  Usage usage;  // Of the whole request, this delta included.
};

// What has happened since the last look.
struct Progress {
  std::vector<Delta> deltas;
  bool done = false;           // Nothing follows.
  std::optional<Error> error;  // With `done`: the request failed after these deltas.
};

struct Reply {
  std::vector<Choice> choices;  // By index.
  Usage usage;

  void Append(Delta delta);
};

}  // namespace nibble
