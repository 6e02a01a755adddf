// Guesses how a text goes on by finding its last few tokens earlier in the same text.
//
// It guesses every token, whether or not a step verifies the guess, and so learns at no cost how
// far a match of each length can be trusted in this text. Each token takes constant time.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace nibble {

struct Guess {
  int32_t token = 0;
  float chance = 0;  // That this guess and all before it are right.
};

class Drafter {
 public:
  Drafter(std::span<const int32_t> prompt, int max_length);

  // `text` is the prompt and all that followed, one token more than in the last call.
  void Advance(std::span<const int32_t> text);

  // The tokens after `text`, for as long as their chance is at least `min_chance`.
  std::vector<Guess> Propose(std::span<const int32_t> text, int max_tokens, float min_chance) const;

 private:
  static constexpr int kMinMatch = 3;
  static constexpr int kMaxMatch = 10;  // Longer matches are trusted alike.

  struct HitRate {
    float rate = 0;
    int weight = 0;  // How many guesses it stands for.
  };

  int32_t& Slot(std::span<const int32_t> text);
  void FindMatch(std::span<const int32_t> text);

  // By the hash of kMinMatch tokens: the position after their latest occurrence, or 0. A collision
  // only loses a match, since matches are checked against the text.
  std::vector<int32_t> followers_;
  int source_ = 0;        // The position whose token should come next.
  int match_length_ = 0;  // Tokens before source_ that equal the text's last; 0 without a match.
  std::array<HitRate, kMaxMatch + 1> hit_rates_{};  // By match length.
};

}  // namespace nibble
