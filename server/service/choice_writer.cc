#include "server/service/choice_writer.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

namespace nibble {
namespace {

// JSON has no infinity. This is OpenAI's value for a token that is as good as impossible.
float FiniteLogprob(float logprob) { return std::isfinite(logprob) ? logprob : -9999.0F; }

ScoredToken ScoreOf(const SampleResult& result, int num_top) {
  ScoredToken score{.token = result.chosen.token, .logprob = FiniteLogprob(result.chosen.logprob)};
  for (const TokenLogprob& entry : std::span(result.top, num_top)) {
    if (entry.token != kNoToken) score.top.push_back({entry.token, FiniteLogprob(entry.logprob)});
  }
  return score;
}

size_t CountCodePoints(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

ChoiceWriter::ChoiceWriter(int index, const Tokenizer& tokenizer, const OutputRules& rules,
                           const EncodedPrompt& prompt)
    : index_(index),
      tokenizer_(&tokenizer),
      rules_(&rules),
      prompt_(&prompt),
      detokenizer_(tokenizer, rules.skip_special_tokens,
                   prompt.starts_new_text ? std::span<const int32_t>() : std::span(prompt.tokens)),
      reasoning_(prompt.shape.thinking),
      calls_(prompt.shape),
      filter_(rules.stops, rules.include_stop) {
  if (rules.echo && rules.logprobs) prompt_scores_.push_back({.token = prompt.tokens.front()});
}

void ChoiceWriter::Write(const RequestEvent& event, std::vector<Choice>& pieces) {
  const int num_top = rules_->logprobs.value_or(0);
  for (const SampleResult& result : event.prompt_logprobs) {
    prompt_scores_.push_back(ScoreOf(result, num_top));
  }
  for (size_t i = 0; i < event.tokens.size() && !end_; ++i) {
    Choice& piece = pieces.emplace_back(StartPiece());
    if (rules_->logprobs) {
      piece.scores.push_back(ScoreOf(event.logprobs.at(i), num_top));
      piece.scores.back().text_offset = num_code_points_;
    }
    const bool is_last = i + 1 == event.tokens.size();
    WriteToken(event.tokens[i], is_last && event.finish == FinishReason::kStop, piece);
  }
  if (event.finish && !end_) {
    if (event.tokens.empty()) pieces.push_back(StartPiece());
    Finish(*event.finish, pieces.back());
  }
}

Choice ChoiceWriter::StartPiece() {
  Choice piece{.index = index_};
  if (rules_->echo && num_generated_ == 0) EchoPrompt(piece);
  return piece;
}

// A character that the prompt leaves unfinished is not flushed: the reply's text completes it.
void ChoiceWriter::EchoPrompt(Choice& piece) {
  const std::vector<int32_t>& tokens = prompt_->tokens;
  // A BOS that encoding added has a score, but no place in the client's text.
  const bool added_bos = prompt_->text && tokens.front() == tokenizer_->bos_id() &&
                         !prompt_->text->starts_with(tokenizer_->TokenBytes(tokens.front()));
  Detokenizer detokenizer(*tokenizer_, /*skip_special_tokens=*/false);
  for (size_t i = added_bos ? 1 : 0; i < tokens.size(); ++i) {
    if (i < prompt_scores_.size()) prompt_scores_[i].text_offset = num_code_points_;
    const std::string text = detokenizer.Push(tokens[i]);
    num_code_points_ += CountCodePoints(text);
    piece.text += text;
  }
  if (prompt_->text) piece.text = *prompt_->text;
  num_code_points_ = CountCodePoints(piece.text);
  piece.scores = std::move(prompt_scores_);
}

void ChoiceWriter::WriteToken(int32_t token, bool is_stop_token, Choice& piece) {
  piece.tokens.push_back(token);
  ++num_generated_;
  const bool was_thinking = reasoning_.is_thinking();
  if (!is_stop_token || rules_->include_stop) WriteText(Decode(token), /*is_last=*/false, piece);
  if (was_thinking || reasoning_.is_thinking()) num_reasoning_tokens_ = num_generated_;
}

// The parsers need their markers even where those are control tokens.
std::string ChoiceWriter::Decode(int32_t token) {
  const std::string_view spelling = tokenizer_->TokenBytes(token);
  if (!tokenizer_->IsSpecial(token) || !prompt_->shape.IsMarker(spelling)) {
    return detokenizer_.Push(token);
  }
  return detokenizer_.Flush().append(spelling);
}

void ChoiceWriter::WriteText(const std::string& text, bool is_last, Choice& piece) {
  num_code_points_ += CountCodePoints(text);
  const std::string answer = reasoning_.Push(text, is_last, piece.reasoning);
  const std::string content = calls_.Push(answer, is_last, piece.calls);
  piece.text += filter_.Push(content, /*armed=*/num_generated_ > rules_->min_tokens);
  if (filter_.stopped()) {
    piece.stop_string = filter_.match();
    piece.end = end_ = ChoiceEnd::kStop;
  } else if (is_last || !piece.calls.empty()) {
    piece.text += filter_.Flush();
  }
  // One token can hold both the end of the text and the start of a call.
  if (end_ && calls_.in_arguments() && !piece.calls.empty()) piece.calls.pop_back();
}

void ChoiceWriter::Finish(FinishReason reason, Choice& piece) {
  WriteText(detokenizer_.Flush(), /*is_last=*/true, piece);
  if (end_) return;
  if (reason != FinishReason::kStop || calls_.in_arguments()) {
    end_ = ChoiceEnd::kLength;
  } else {
    end_ = calls_.num_calls() > 0 ? ChoiceEnd::kToolCalls : ChoiceEnd::kStop;
  }
  piece.end = end_;
}

}  // namespace nibble
