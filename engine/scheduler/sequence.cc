#include "engine/scheduler/sequence.h"

#include <utility>

#include "engine/served_adapter.h"

namespace nibble {

Sequence::Sequence(Request from, const SchedulerConfig& config)
    : request(std::move(from)),
      max_length(prompt_length() +
                 std::min(request.max_tokens, config.backend.max_context - prompt_length())),
      tokens(request.prompt),
      next_logits(request.num_prompt_top_logprobs >= 0 ? 0 : prompt_length() - 1),
      sampler(request) {
  if (config.prefix_caching) {
    const AdapterDigest adapter = request.adapter ? request.adapter->digest : AdapterDigest{};
    prefix.emplace(request.cache_salt, adapter, config.backend.page_size).Extend(tokens);
  }
  if (request.grammar) guide = std::make_shared<Guide>(request.grammar);
  if (config.speculation) drafter.emplace(tokens, max_length);
}

void Sequence::Append(int32_t token) {
  tokens.push_back(token);
  sampler.Record(token);
  if (guide) guide->Record(token);
  if (prefix) prefix->Extend(tokens);
  if (drafter) drafter->Advance(tokens);
}

std::span<const PageKey> Sequence::KeysWithin(int num_tokens, int page_size) const {
  if (!prefix) return {};
  return prefix->keys().first(std::min(num_tokens, num_known()) / page_size);
}

}  // namespace nibble
