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

enum class ChoiceEnd { kStop, kLength };

// One choice, or a piece of it.
struct Choice {
  int index = 0;
  std::string text;                 // Valid UTF-8. Empty while text is held back.
  std::vector<int32_t> tokens;      // Generated, the one that stopped it included.
  std::vector<ScoredToken> scores;  // With `logprobs`: the echoed tokens, then the generated.
  std::optional<ChoiceEnd> end;     // Set in a choice's last piece.
};

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, whatever `n` is.
  int64_t cached_tokens = 0;  // Of those.
  int64_t completion_tokens = 0;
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
