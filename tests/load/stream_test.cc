#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "engine/base/error.h"
#include "server/bench/event_stream.h"
#include "server/bench/openai.h"

namespace nibble::bench {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(EventStreamTest, GivesTheSameEventsWhereverTheBodyIsCut) {
  const std::string_view body =
      "\xEF\xBB\xBF"
      "data: one\n\n: keep-alive\n\ndata:two\r\n\r\nevent: x\rdata:  three\r\r"
      "data: a\r\ndata: b\r\nid: 7\n\n\ndata:\n\ndatabase: no\n\ndata: [DONE]\n\ndata: cut\n";
  for (size_t first = 0; first <= body.size(); ++first) {
    for (size_t second = first; second <= body.size(); ++second) {
      EventStream stream;
      std::vector<std::string> events;
      for (const std::string_view piece :
           {body.substr(0, first), body.substr(first, second - first), body.substr(second)}) {
        for (const std::string& data : stream.Feed(piece)) events.push_back(data);
      }
      ASSERT_THAT(events, ElementsAre("one", "two", " three", "a\nb", "[DONE]"))
          << "cut at " << first << " and " << second;
    }
  }
}

TEST(EventStreamTest, RefusesAnEndlessEvent) {
  const std::string line(EventStream::kMaxEventBytes + 1, 'x');
  EXPECT_THAT([&] { EventStream().Feed(line); }, ThrowsMessage<Error>(HasSubstr("16 MiB")));
}

// Event i arrives at time i.
Trace TraceOfEvents(const std::vector<std::string>& events) {
  Trace trace;
  for (size_t i = 0; i < events.size(); ++i) RecordOpenAiEvent(events[i], i, trace);
  return trace;
}

TEST(OpenAiEventTest, ContinuousUsageCountsChunksOfSeveralTokensOrOfNoText) {
  const Trace trace = TraceOfEvents({
      R"({"choices":[{"delta":{"role":"assistant","content":""}}],"usage":{"completion_tokens":0}})",
      R"({"choices":[{"delta":{"content":""}}],"usage":{"completion_tokens":1}})",
      R"({"choices":[{"delta":{"content":"a b"}}],"usage":{"completion_tokens":4}})",
      R"({"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":4,
          "prompt_tokens_details":{"cached_tokens":8}}})",
  });
  EXPECT_THAT(trace.chunks, ElementsAre(FieldsAre(1, 1), FieldsAre(2, 4)));
  EXPECT_THAT(trace.usage, testing::Optional(FieldsAre(9, 8, 4)));
}

TEST(OpenAiEventTest, UsageAtTheEndIsNotTakenForTheLastChunks) {
  const Trace trace = TraceOfEvents({
      R"({"choices":[{"delta":{"role":"assistant"}}],"usage":null})",
      R"({"choices":[{"delta":{"reasoning_content":"a"}}],"usage":null})",
      R"({"choices":[{"text":"b"}],"usage":{"completion_tokens":0}})",
      R"({"choices":[{"text":"c"}],"usage":{"completion_tokens":7}})",
  });
  EXPECT_THAT(trace.chunks, ElementsAre(FieldsAre(1, 1), FieldsAre(2, 2), FieldsAre(3, 3)));
  EXPECT_EQ(trace.OutputTokens(), 7);
}

TEST(OpenAiEventTest, FieldsOfTheWrongTypeCountAsAbsent) {
  const Trace trace = TraceOfEvents({
      R"({"choices":7,"usage":"none"})",
      R"({"choices":[{"text":3,"delta":[]}],"usage":{"completion_tokens":-1}})",
  });
  EXPECT_EQ(trace.OutputTokens(), 0);
}

TEST(OpenAiEventTest, FailuresCarryTheServersMessage) {
  EXPECT_THAT([] { TraceOfEvents({R"({"error":{"message":"on fire"}})"}); },
              ThrowsMessage<Error>(HasSubstr("on fire")));
  EXPECT_THAT([] { TraceOfEvents({"{"}); }, ThrowsMessage<Error>(HasSubstr("JSON")));
  EXPECT_EQ(OpenAiErrorMessage(R"({"error":"plain"})"), "plain");
  EXPECT_EQ(OpenAiErrorMessage("Bad Gateway"), "Bad Gateway");
}

}  // namespace
}  // namespace nibble::bench
