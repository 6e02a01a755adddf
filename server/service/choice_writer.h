// Turns the engine's events for one choice into the pieces of its reply: reasoning, text, calls,
// stop strings, log-probabilities and the echoed prompt. It knows no thread, clock or transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "engine/text/tokenizer/detokenizer.h"
#include "server/service/call_parser.h"
#include "server/service/reasoning_parser.h"
#include "server/service/reply.h"
#include "server/service/stop_strings.h"

namespace nibble {

// What all choices of a request have in common.
struct OutputRules {
  std::vector<StopString> stops;
  int min_tokens = 0;
  std::optional<int> logprobs;
  bool echo = false;
  bool skip_special_tokens = true;
  bool include_stop = false;
};

struct EncodedPrompt {
  std::vector<int32_t> tokens;
  std::optional<std::string> text;  // As the client wrote it; kept only to be echoed.
  bool starts_new_text = false;     // The reply is a text of its own, and does not continue this.
  ReplyShape shape;
  std::shared_ptr<const Grammar> grammar;
};

class ChoiceWriter {
 public:
  // The references must outlive this.
  ChoiceWriter(int index, const Tokenizer& tokenizer, const OutputRules& rules,
               const EncodedPrompt& prompt);

  // Appends a piece for each token up to the choice's end, or one for an end without a token. The
  // event is neither an error nor a cancellation.
  void Write(const RequestEvent& event, std::vector<Choice>& pieces);

  std::optional<ChoiceEnd> end() const { return end_; }
  int num_generated() const { return num_generated_; }
  int num_reasoning_tokens() const { return num_reasoning_tokens_; }  // Its tags included.

 private:
  Choice StartPiece();
  void EchoPrompt(Choice& piece);
  void WriteToken(int32_t token, bool is_stop_token, Choice& piece);
  std::string Decode(int32_t token);
  void WriteText(const std::string& text, bool is_last, Choice& piece);
  void Finish(FinishReason reason, Choice& piece);

  int index_;
  const Tokenizer* tokenizer_;
  const OutputRules* rules_;
  const EncodedPrompt* prompt_;
  Detokenizer detokenizer_;
  // Text passes through these in turn, so stop strings see neither reasoning nor calls.
  ReasoningParser reasoning_;
  CallParser calls_;
  StopFilter filter_;
  std::vector<ScoredToken> prompt_scores_;  // Gathered until the first piece.
  size_t num_code_points_ = 0;              // Decoded so far, sent or held back.
  int num_generated_ = 0;
  int num_reasoning_tokens_ = 0;
  std::optional<ChoiceEnd> end_;
};

}  // namespace nibble
