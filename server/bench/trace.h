// What a load generator saw of one streamed request.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace nibble::bench {

// Every time here is in seconds on this clock.
inline double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct TokenUsage {
  int64_t prompt = 0;
  int64_t cached = 0;  // Of the prompt's.
  int64_t output = 0;
};

enum class Outcome { kOpen, kCompleted, kFailed };

struct Trace {
  struct Chunk {
    double time = 0;
    int64_t tokens_so_far = 0;
  };

  // A message of the stream. It is kept if it brings tokens: by `reported`, or else by `has_text`.
  void Record(double time, bool has_text, const std::optional<TokenUsage>& reported);

  // An empty `failure` is success.
  void End(double time, std::string failure);

  // The server's count, or one for each chunk where it gave none.
  int64_t OutputTokens() const;

  double sent = 0;
  double ended = 0;
  Outcome outcome = Outcome::kOpen;
  std::string error;
  std::vector<Chunk> chunks;
  // Whether the server counted the tokens of every chunk. If not, `tokens_so_far` counts chunks.
  bool chunks_counted = true;
  std::optional<TokenUsage> usage;  // The latest.
};

}  // namespace nibble::bench
