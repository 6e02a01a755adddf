#include "server/bench/summary.h"

#include <gmock/gmock.h>

#include <numeric>

namespace nibble::bench {
namespace {

// A completed request with a prompt of 100 tokens, whose chunks hold `tokens_each`.
Trace TraceAt(double sent, const std::vector<double>& times, int tokens_each = 1) {
  Trace trace;
  trace.sent = sent;
  TokenUsage usage{.prompt = 100};
  for (const double time : times) {
    usage.output += tokens_each;
    trace.Record(time, true, usage);
  }
  trace.End(times.back(), "");
  return trace;
}

Summary SummaryOf(int concurrency, std::deque<Trace> traces) {
  return Summarize({.concurrency = concurrency}, {.traces = std::move(traces), .seconds = 20});
}

TEST(DistributionTest, InterpolatesAsNumpyDoes) {
  const Distribution four = DistributionOf({40, 10, 20, 30}).value();
  EXPECT_DOUBLE_EQ(four.mean, 25);
  EXPECT_DOUBLE_EQ(four.p50, 25);
  EXPECT_DOUBLE_EQ(four.p90, 37);
  EXPECT_DOUBLE_EQ(four.p99, 39.7);
  EXPECT_DOUBLE_EQ(four.max, 40);
  EXPECT_DOUBLE_EQ(DistributionOf({7}).value().p99, 7);
  EXPECT_FALSE(DistributionOf({}));
}

TEST(SummaryTest, DecodeCountsOnlyWhileAllStreamsDecode) {
  // The first stream stalls for the second's prefill, and the second speeds up once it is alone.
  const Summary summary = SummaryOf(2, {TraceAt(0, {1, 5, 6, 7}), TraceAt(0, {5, 6, 7, 7.1, 7.2})});
  const SteadyDecode decode = summary.decode.value();
  EXPECT_DOUBLE_EQ(decode.seconds, 2);
  EXPECT_DOUBLE_EQ(decode.tokens_per_second, 2);
  EXPECT_DOUBLE_EQ(decode.mean_context.value(), 102.5);
  EXPECT_DOUBLE_EQ(decode.longest_gap_seconds, 1);
  EXPECT_DOUBLE_EQ(summary.inter_token.value().max, 4);
  EXPECT_DOUBLE_EQ(summary.output_tokens_per_second, 9.0 / 20);
}

TEST(SummaryTest, DecodeIsExactWhenAStepsChunksArriveOneByOne) {
  std::deque<Trace> traces;
  for (int stream = 0; stream < 8; ++stream) {
    std::vector<double> times(10);
    std::iota(times.begin(), times.end(), 1 + stream + 0.1 * (stream * 3 % 8));
    traces.push_back(TraceAt(0, times));
  }
  EXPECT_NEAR(SummaryOf(8, traces).decode.value().tokens_per_second, 8, 1e-9);
}

TEST(SummaryTest, DecodeAddsUpItsWindowsAndNeedsOne) {
  const std::deque<Trace> in_turn = {TraceAt(0, {1, 2}), TraceAt(2, {5, 7})};
  EXPECT_DOUBLE_EQ(SummaryOf(1, in_turn).decode.value().tokens_per_second, 2.0 / 3);
  EXPECT_FALSE(SummaryOf(2, in_turn).decode);
  EXPECT_FALSE(SummaryOf(1, {TraceAt(0, {1})}).decode);
}

TEST(SummaryTest, TokensOfOneChunkAreNoTimeApart) {
  const Summary summary = SummaryOf(1, {TraceAt(0, {1, 4, 7}, 3)});
  EXPECT_DOUBLE_EQ(summary.decode.value().tokens_per_second, 1);
  EXPECT_DOUBLE_EQ(summary.inter_token.value().p50, 0);
  EXPECT_DOUBLE_EQ(summary.inter_token.value().mean, 1);
  EXPECT_DOUBLE_EQ(summary.inter_token.value().max, 3);
  EXPECT_DOUBLE_EQ(summary.per_token.value().p50, 1);
}

TEST(SummaryTest, UsageAtTheEndIsSpreadOverTheChunks) {
  Trace trace;
  for (const double time : {1, 2, 3}) trace.Record(time, true, std::nullopt);
  EXPECT_EQ(SummaryOf(1, {trace}).num_without_usage, 1);
  EXPECT_FALSE(SummaryOf(1, {trace}).prefill_tokens_per_second);
  trace.Record(3, false, TokenUsage{.prompt = 5, .output = 6});
  EXPECT_DOUBLE_EQ(SummaryOf(1, {trace}).decode.value().tokens_per_second, 2);
  EXPECT_DOUBLE_EQ(SummaryOf(1, {trace}).per_token.value().p50, 0.5);
}

TEST(SummaryTest, PrefillCountsUncachedTokensAndOverlappingWaitsOnce) {
  std::deque<Trace> traces = {TraceAt(0, {3}), TraceAt(1, {2}), TraceAt(10, {12})};
  traces[2].usage = {.prompt = 100, .cached = 50, .output = 1};
  EXPECT_DOUBLE_EQ(SummaryOf(2, traces).prefill_tokens_per_second.value(), 250.0 / 5);
}

TEST(SummaryTest, FailedRequestsAreLeftOutAndCutOnesHaveNoRequestTime) {
  std::deque<Trace> traces = {TraceAt(0, {1, 2}), TraceAt(0, {9, 10}), TraceAt(0, {3, 4})};
  traces[1].End(10, "broken");
  traces[2].outcome = Outcome::kOpen;
  const Summary summary = SummaryOf(3, traces);
  EXPECT_EQ(summary.num_completed, 1);
  EXPECT_EQ(summary.num_cut, 1);
  EXPECT_THAT(summary.errors, testing::ElementsAre(testing::Pair("broken", 1)));
  EXPECT_EQ(summary.tokens.output, 4);
  EXPECT_DOUBLE_EQ(summary.first_token.value().max, 3);
  EXPECT_DOUBLE_EQ(summary.request.value().max, 2);
}

}  // namespace
}  // namespace nibble::bench
