// What sampling computes, on every device. For one row of logits:
//
//   1. Log-probabilities are taken from the raw logits: logit - log(sum(exp(logits))).
//   2. Adjustments change single logits, and a mask turns those it leaves out to -infinity.
//   3. With temperature 0 the token is the largest logit's, the lowest id on a tie. Otherwise
//      weight = exp((logit - largest) / temperature), and three filters apply in turn, each keeping
//      ties: min_p keeps weights >= min_p; top_k the k largest; top_p the fewest largest whose sum
//      reaches top_p of what is left.
//   4. The token is the first, in id order, at which the running sum of kept weights exceeds
//      `uniform` times their total.
//
// A raw logit of NaN or +infinity, or a row left with no finite logit, gives kNoToken.
#pragma once

#include <cstdint>

namespace nibble {

constexpr int32_t kNoToken = -1;
constexpr int kMaxTopLogprobs = 20;

// A mask allows a token if bit token % 32 of its word token / 32 is set.
constexpr int32_t kNoMask = -1;
constexpr int MaskWords(int vocab_size) { return (vocab_size + 31) / 32; }
constexpr uint32_t MaskBit(int32_t token) { return uint32_t{1} << (token % 32); }

// logit = (logit > 0 ? logit / penalty : logit * penalty) + bias, held below +infinity.
struct LogitAdjustment {
  int32_t token = 0;
  float penalty = 1;
  float bias = 0;  // -infinity forbids the token.
};

struct SampleRow {
  float temperature = 0;
  float min_p = 0;
  float top_p = 1;
  int32_t top_k = 0;  // 0 keeps all.
  float uniform = 0;  // In [0, 1).
  // When set, steps 2 to 4 are skipped and this token is scored instead.
  int32_t forced_token = kNoToken;
  // -1: no log-probabilities; else the token's own, and this many of the largest.
  int32_t num_top_logprobs = -1;
  // A range of the step's adjustments, in which no token appears twice.
  int32_t adjustments_begin = 0;
  int32_t adjustments_end = 0;
  int32_t mask_begin = kNoMask;  // Where its mask starts among the step's mask words.
};

struct TokenLogprob {
  int32_t token = kNoToken;
  float logprob = 0;
};

struct SampleResult {
  TokenLogprob chosen;
  TokenLogprob top[kMaxTopLogprobs];  // Largest first, the lowest id first on a tie.
};

}  // namespace nibble
