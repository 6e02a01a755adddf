#include "server/bench/summary.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

namespace nibble::bench {
namespace {

// The requests that brought tokens and did not fail, in the order sent.
using Streams = std::vector<const Trace*>;

// No honest chunk holds more, and a wrong count must not fill the memory with samples.
constexpr int64_t kMaxTokensInChunk = 4096;

auto ChunkAfter(const Trace& trace, double time) {
  return std::partition_point(trace.chunks.begin(), trace.chunks.end(),
                              [time](const Trace::Chunk& chunk) { return chunk.time <= time; });
}

// The tokens received by `time`, which is no earlier than the first chunk. They are taken to come
// evenly between chunks: a step's chunks arrive one by one, and a window's edge among them would
// otherwise give some streams a whole token more than others.
double TokensAt(const Trace& trace, double time) {
  const auto total = static_cast<double>(trace.OutputTokens());
  const auto after = ChunkAfter(trace, time);
  if (after == trace.chunks.end()) return total;
  const auto before = after - 1;
  const double share = (time - before->time) / (after->time - before->time);
  const double count =
      before->tokens_so_far + share * (after->tokens_so_far - before->tokens_so_far);
  return count * total / trace.chunks.back().tokens_so_far;  // Spreads what chunks did not count.
}

double LongestGap(const Trace& trace, double begin, double end) {
  double longest = 0;
  const auto last = ChunkAfter(trace, end);
  for (auto chunk = ChunkAfter(trace, begin); chunk < last; ++chunk) {
    const double previous = (chunk - 1)->time;
    if (previous >= begin) longest = std::max(longest, chunk->time - previous);
  }
  return longest;
}

std::optional<SteadyDecode> FindSteadyDecode(const Streams& streams, int num_streams) {
  std::vector<std::tuple<double, bool, const Trace*>> edges;  // At a tie, ends come first.
  bool prompts_counted = true;
  for (const Trace* trace : streams) {
    if (trace->chunks.front().time == trace->chunks.back().time) continue;
    edges.emplace_back(trace->chunks.front().time, true, trace);
    edges.emplace_back(trace->chunks.back().time, false, trace);
    prompts_counted = prompts_counted && trace->usage;
  }
  std::sort(edges.begin(), edges.end());

  SteadyDecode decode;
  double tokens = 0;
  double context_sum = 0;
  double begin = 0;
  std::set<const Trace*> decoding;
  for (const auto& [time, starts, changed] : edges) {
    if (std::ssize(decoding) == num_streams) {
      decode.seconds += time - begin;
      for (const Trace* trace : decoding) {
        const double from = TokensAt(*trace, begin);
        const double to = TokensAt(*trace, time);
        tokens += to - from;
        context_sum += (to - from) * (trace->usage.value_or(TokenUsage{}).prompt + (from + to) / 2);
        decode.longest_gap_seconds =
            std::max(decode.longest_gap_seconds, LongestGap(*trace, begin, time));
      }
    }
    if (starts) {
      decoding.insert(changed);
    } else {
      decoding.erase(changed);
    }
    begin = time;
  }
  if (tokens == 0) return std::nullopt;
  decode.tokens_per_second = tokens / decode.seconds;
  if (prompts_counted) decode.mean_context = context_sum / tokens;
  return decode;
}

std::optional<double> PrefillRate(const Streams& streams) {
  int64_t tokens = 0;
  double seconds = 0;
  double covered_until = 0;
  for (const Trace* trace : streams) {
    if (!trace->usage) return std::nullopt;
    tokens += trace->usage->prompt - trace->usage->cached;
    const double first_token = trace->chunks.front().time;
    seconds += std::max(0.0, first_token - std::max(trace->sent, covered_until));
    covered_until = std::max(covered_until, first_token);
  }
  if (tokens <= 0 || seconds == 0) return std::nullopt;
  return tokens / seconds;
}

void AddTokenTimes(const Streams& streams, Summary& summary) {
  std::vector<double> first_token;
  std::vector<double> inter_token;
  std::vector<double> per_token;
  for (const Trace* trace : streams) {
    const std::vector<Trace::Chunk>& chunks = trace->chunks;
    first_token.push_back(chunks.front().time - trace->sent);
    if (chunks.size() < 2) continue;
    for (size_t i = 1; i < chunks.size(); ++i) {
      const int64_t together = chunks[i].tokens_so_far - chunks[i - 1].tokens_so_far;
      inter_token.push_back(chunks[i].time - chunks[i - 1].time);
      inter_token.resize(inter_token.size() + std::min(together, kMaxTokensInChunk) - 1, 0.0);
    }
    const double later_tokens = trace->OutputTokens() - TokensAt(*trace, chunks.front().time);
    if (later_tokens > 0) {
      per_token.push_back((chunks.back().time - chunks.front().time) / later_tokens);
    }
  }
  summary.first_token = DistributionOf(std::move(first_token));
  summary.inter_token = DistributionOf(std::move(inter_token));
  summary.per_token = DistributionOf(std::move(per_token));
}

}  // namespace

std::optional<Distribution> DistributionOf(std::vector<double> samples) {
  if (samples.empty()) return std::nullopt;
  std::sort(samples.begin(), samples.end());
  const size_t last = samples.size() - 1;
  const auto quantile = [&](double share) {
    const double rank = share * last;
    const auto below = static_cast<size_t>(rank);
    return samples[below] + (rank - below) * (samples[std::min(below + 1, last)] - samples[below]);
  };
  return Distribution{.mean = std::accumulate(samples.begin(), samples.end(), 0.0) / samples.size(),
                      .p50 = quantile(0.5),
                      .p90 = quantile(0.9),
                      .p99 = quantile(0.99),
                      .max = samples.back()};
}

Summary Summarize(const Load& load, const Run& run) {
  Summary summary;
  summary.load = load;
  summary.seconds = run.seconds;
  summary.client_cpu_share = run.client_cpu_seconds / run.seconds;

  Streams streams;
  std::vector<double> request_seconds;
  for (const Trace& trace : run.traces) {
    if (trace.outcome == Outcome::kFailed) {
      ++summary.num_failed;
      ++summary.errors[trace.error];
      continue;
    }
    ++(trace.outcome == Outcome::kCompleted ? summary.num_completed : summary.num_cut);
    if (trace.outcome == Outcome::kCompleted) request_seconds.push_back(trace.ended - trace.sent);
    if (trace.chunks.empty()) continue;
    streams.push_back(&trace);
    summary.tokens.output += trace.OutputTokens();
    if (trace.usage) {
      summary.tokens.prompt += trace.usage->prompt;
      summary.tokens.cached += trace.usage->cached;
    } else {
      ++summary.num_without_usage;
    }
  }
  summary.output_tokens_per_second = summary.tokens.output / run.seconds;
  summary.prefill_tokens_per_second = PrefillRate(streams);
  if (load.concurrency > 0) summary.decode = FindSteadyDecode(streams, load.concurrency);
  summary.request = DistributionOf(std::move(request_seconds));
  AddTokenTimes(streams, summary);
  return summary;
}

}  // namespace nibble::bench
