#include "server/http/openai_logprobs.h"

#include <algorithm>
#include <string>
#include <vector>

namespace nibble::http {
namespace {

// A token that is only part of a character is spelt out, as "bytes:\xe2\x80".
std::string TokenLabel(std::string_view bytes) {
  if (IsUtf8(bytes)) return std::string(bytes);
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string label = "bytes:";
  for (const unsigned char byte : bytes) {
    label += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
  }
  return label;
}

// Leaves the object open.
void BeginChatEntry(std::string_view bytes, float logprob, JsonText& json) {
  json.Raw(R"({"token":)").String(TokenLabel(bytes)).Raw(R"(,"logprob":)").Float(logprob);
  json.Raw(R"(,"bytes":)").Array(bytes, [&json](unsigned char byte) { json.Integer(byte); });
}

// The largest and the token's own, by label. Of two tokens with one label, the likelier stays.
void WriteAlternatives(const ScoredToken& score, const Service& service, JsonText& json) {
  std::vector<std::string> labels;
  const auto write = [&](int32_t token, float logprob) {
    std::string label = TokenLabel(service.TokenBytes(token));
    if (std::find(labels.begin(), labels.end(), label) != labels.end()) return;
    json.Raw(labels.empty() ? "{" : ",").String(label).Raw(":").Float(logprob);
    labels.push_back(std::move(label));
  };
  for (const TokenLogprob& entry : score.top) write(entry.token, entry.logprob);
  if (score.logprob) write(score.token, *score.logprob);
  json.Raw(labels.empty() ? "null" : "}");
}

}  // namespace

void WriteChatLogprobs(std::span<const ScoredToken> scores, const Service& service,
                       JsonText& json) {
  json.Raw(R"({"content":)").Array(scores, [&](const ScoredToken& score) {
    BeginChatEntry(service.TokenBytes(score.token), score.logprob.value(), json);
    json.Raw(R"(,"top_logprobs":)").Array(score.top, [&](const TokenLogprob& entry) {
      BeginChatEntry(service.TokenBytes(entry.token), entry.logprob, json);
      json.Raw("}");
    });
    json.Raw("}");
  });
  json.Raw(R"(,"refusal":null})");
}

void WriteCompletionLogprobs(std::span<const ScoredToken> scores, const Service& service,
                             JsonText& json) {
  json.Raw(R"({"tokens":)").Array(scores, [&](const ScoredToken& score) {
    json.String(TokenLabel(service.TokenBytes(score.token)));
  });
  json.Raw(R"(,"token_logprobs":)").Array(scores, [&](const ScoredToken& score) {
    score.logprob ? json.Float(*score.logprob) : json.Raw("null");
  });
  json.Raw(R"(,"top_logprobs":)").Array(scores, [&](const ScoredToken& score) {
    WriteAlternatives(score, service, json);
  });
  json.Raw(R"(,"text_offset":)").Array(scores, [&](const ScoredToken& score) {
    json.Integer(static_cast<int64_t>(score.text_offset));
  });
  json.Raw("}");
}

}  // namespace nibble::http
