#include "server/service/validate.h"

#include <charconv>
#include <iterator>
#include <limits>

#include "engine/base/error.h"
#include "kernels/sampling.h"

namespace nibble {
namespace {

// Each choice has its own copy, of about 50 bytes an entry.
constexpr size_t kMaxBiasesPerRequest = size_t{1} << 22;
constexpr double kUnbounded = std::numeric_limits<double>::max();

std::string NumberText(double value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

void RequireRange(const char* field, double value, double low, double high) {
  if (value >= low && value <= high) return;  // NaN fails both.
  const std::string range = high == kUnbounded
                                ? "at least " + NumberText(low)
                                : "from " + NumberText(low) + " to " + NumberText(high);
  RefuseField(field, "must be " + range + ", not " + NumberText(value));
}

void RequireAtMost(const char* field, size_t count, size_t limit, const char* things) {
  if (count <= limit) return;
  RefuseField(field, "has " + std::to_string(count) + " " + things + "; the limit is " +
                         std::to_string(limit));
}

void ValidateLengths(const GenerateRequest& request) {
  if (request.prompts.empty()) RefuseField("prompt", "must not be empty");
  RequireRange("n", request.n, 1, kMaxChoicesPerPrompt);
  RequireAtMost("prompt", request.prompts.size() * request.n, kMaxChoicesPerRequest,
                "choices to generate (prompts times `n`)");
  if (request.max_tokens) {
    RequireRange("max_tokens", *request.max_tokens, request.echo ? 0 : 1, kUnbounded);
  }
  RequireRange("min_tokens", request.min_tokens, 0,
               request.max_tokens ? *request.max_tokens : kUnbounded);
}

void ValidateSampling(const GenerateRequest& request, int vocab_size) {
  RequireRange("temperature", request.temperature.value_or(1), 0, kUnbounded);
  RequireRange("top_p", request.top_p.value_or(1), 0, 1);
  RequireRange("top_k", request.top_k.value_or(0), -1, kUnbounded);
  RequireRange("min_p", request.min_p.value_or(0), 0, 1);
  RequireRange("presence_penalty", request.presence_penalty, -2, 2);
  RequireRange("frequency_penalty", request.frequency_penalty, -2, 2);
  RequireRange("repetition_penalty", request.repetition_penalty.value_or(1), 0.01, 100);
  RequireAtMost("logit_bias", request.logit_bias.size() * request.prompts.size() * request.n,
                kMaxBiasesPerRequest, "entries, counted once for each choice");
  for (const auto& [token, bias] : request.logit_bias) {
    ValidateTokens({&token, 1}, vocab_size, "logit_bias");
    RequireRange("logit_bias", bias, -100, 100);
  }
  if (request.logprobs) RequireRange("logprobs", *request.logprobs, 0, kMaxTopLogprobs);
}

void ValidateStops(const GenerateRequest& request, int vocab_size) {
  RequireAtMost("stop", request.stop.size(), kMaxStopStrings, "strings");
  for (const std::string& stop : request.stop) {
    if (stop.empty()) RefuseField("stop", "must not hold an empty string");
    RequireAtMost("stop", stop.size(), kMaxStopStringBytes, "bytes in one string");
  }
  RequireAtMost("stop_token_ids", request.stop_token_ids.size(), kMaxStopTokens, "tokens");
  ValidateTokens(request.stop_token_ids, vocab_size, "stop_token_ids");
}

}  // namespace

void RefuseField(const std::string& field, const std::string& complaint) {
  throw Error(ErrorKind::kInvalidArgument, "`" + field + "` " + complaint, field);
}

void ValidateNumPrompts(size_t num_prompts) {
  RequireAtMost("prompt", num_prompts, kMaxChoicesPerRequest, "prompts");
}

void ValidateOptions(const GenerateRequest& request, int vocab_size) {
  ValidateLengths(request);
  ValidateSampling(request, vocab_size);
  ValidateStops(request, vocab_size);
  if (request.format.kind == OutputFormat::Kind::kChoice && request.format.choices.empty()) {
    RefuseField(request.format.field, "must hold at least one text");
  }
  RequireAtMost("cache_salt", request.cache_salt.size(), kMaxCacheSaltBytes, "bytes");
}

void ValidateTokens(std::span<const int32_t> tokens, int vocab_size, const std::string& field) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    RefuseField(field, "holds the token id " + std::to_string(token) +
                           ", but this model's run from 0 to " + std::to_string(vocab_size - 1));
  }
}

}  // namespace nibble
