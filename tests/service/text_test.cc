// From tokens to text: characters and stop strings at every split, echo and log-probabilities.
#include <gmock/gmock.h>

#include <cmath>

#include "server/http/json_text.h"
#include "server/service/choice_writer.h"
#include "tests/service/rig.h"
#include "tests/support/random.h"

namespace nibble::test {
namespace {

std::string RandomText(Random& random, int min_size, int max_size) {
  const char* const alphabet[] = {"a", "b", "é", "è", "😀"};
  std::string text;
  for (int left = random.Int(min_size, max_size + 1); left > 0; --left) {
    text += alphabet[random.Int(0, 5)];
  }
  return text;
}

// The text before the match that ends first, the longest on a tie; nothing if there is no match.
std::optional<std::string> CutAtStop(const std::string& text, const std::vector<std::string>& stops,
                                     bool keep_match) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      if (std::count(stops.begin(), stops.end(), text.substr(begin, end - begin)) > 0) {
        return text.substr(0, keep_match ? end : begin);
      }
    }
  }
  return std::nullopt;
}

TEST(StopFilter, AgreesWithAPlainSearchHoweverTheTextIsCut) {
  Random random(1);
  int num_stopped = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<std::string> stops(random.Int(0, 4));
    for (std::string& stop : stops) stop = RandomText(random, 1, 4);
    const std::vector<StopString> prepared(stops.begin(), stops.end());
    const bool keep_match = trial % 4 == 0;
    StopFilter filter(prepared, keep_match);
    std::string text;
    std::string sent;
    for (int i = 0; i < 6; ++i) {
      const std::string piece = RandomText(random, 0, 3);
      text += piece;
      if (!filter.stopped()) sent += filter.Push(piece, true);
      ASSERT_TRUE(http::IsUtf8(sent));
    }
    const std::optional<std::string> cut = CutAtStop(text, stops, keep_match);
    ASSERT_EQ(filter.stopped(), cut.has_value()) << text;
    ASSERT_EQ(sent + filter.Flush(), cut.value_or(text));
    num_stopped += cut ? 1 : 0;
  }
  EXPECT_GT(num_stopped, 500);
}

TEST(StopFilter, HoldsBackOnlyWhatMayStillMatch) {
  const std::vector<StopString> stops = {StopString("aab")};
  StopFilter filter(stops, false);
  EXPECT_EQ(filter.Push("xa", true), "x");
  EXPECT_EQ(filter.Push("aa", true), "a");
  EXPECT_EQ(filter.Push("c", true), "aac");
}

TEST(ChoiceWriter, DropsWhatAStepGaveBeyondAStopString) {
  const Rig rig({});
  const OutputRules rules{.stops = {StopString("bc")}};
  const EncodedPrompt prompt{.tokens = {'>'}};
  std::vector<Choice> pieces;
  ChoiceWriter(0, rig.tokenizer, rules, prompt)
      .Write({.tokens = {'a', 'b', 'c', 'd'}, .finish = FinishReason::kLength}, pieces);
  ASSERT_EQ(pieces.size(), 3);
  EXPECT_EQ(pieces[0].text + pieces[1].text + pieces[2].text, "a");
  EXPECT_EQ(pieces[2].end, ChoiceEnd::kStop);
}

TEST(ReplyText, IsValidUtf8WhereverTheLimitFalls) {
  Rig rig({.script = ">é日😀"});
  const char* const expected[] = {"�", "é", "é�", "é�", "é日", "é日�", "é日�", "é日�", "é日😀"};
  for (int limit = 1; limit <= 9; ++limit) {
    GenerateRequest request = Greedy(">");
    request.max_tokens = limit;
    const Progress progress = ReadToEnd(*rig.service.Generate(request));
    ASSERT_EQ(progress.deltas.size(), limit);
    std::string text;
    for (const Delta& delta : progress.deltas) {
      EXPECT_TRUE(http::IsUtf8(delta.choice.text));
      text += delta.choice.text;
    }
    EXPECT_EQ(text, expected[limit - 1]);
    EXPECT_EQ(progress.deltas.back().choice.end, ChoiceEnd::kLength);
  }
}

TEST(ReplyText, EndsBeforeEveryPossibleStopString) {
  const std::vector<std::string> characters = {"a", "a", "é", "😀", "a", "b", "é"};
  const std::string text = "aaé😀abé";
  Rig rig({.script = ">" + text});
  for (size_t begin = 0; begin < characters.size(); ++begin) {
    std::string stop;
    for (size_t end = begin; end < characters.size(); ++end) {
      stop += characters[end];
      GenerateRequest request = Greedy(">");
      request.stop = {stop};
      const Reply reply = rig.Run(request);
      EXPECT_EQ(reply.choices.at(0).text, text.substr(0, text.find(stop)));
      EXPECT_EQ(reply.choices.at(0).end, ChoiceEnd::kStop);
      EXPECT_EQ(reply.usage.completion_tokens, text.find(stop) + stop.size());
      request.stop = {stop + "?"};  // The text only begins like this one.
      EXPECT_EQ(rig.Run(request).choices.at(0).text, text);
    }
  }
  rig.WaitUntilIdle();
}

TEST(ReplyText, FollowsTheRulesForStopTokens) {
  Rig rig({.script = ">abcab"});
  const auto text_with = [&rig](const std::function<void(GenerateRequest&)>& change) {
    GenerateRequest request = Greedy(">");
    request.max_tokens = 7;
    change(request);
    return rig.Run(request).choices.at(0).text;
  };
  EXPECT_EQ(text_with([](auto& r) { r.skip_special_tokens = false; }), "abcab");
  EXPECT_EQ(text_with([](auto& r) { r.ignore_eos = true, r.skip_special_tokens = false; }),
            "abcab</s></s>");
  EXPECT_EQ(text_with([](auto& r) { r.stop_token_ids = {'c'}; }), "ab");
  EXPECT_EQ(text_with([](auto& r) { r.stop = {"b"}, r.include_stop_str_in_output = true; }), "ab");
  EXPECT_EQ(text_with([](auto& r) { r.stop = {"b"}, r.min_tokens = 2; }), "abca");
  EXPECT_EQ(text_with([](auto& r) { r.logit_bias = {{kPaddingRow, 100}}; }), "");
}

TEST(Echo, ScoresThePromptAcrossChunksAndPlacesEveryToken) {
  const std::string prompt = "é" + std::string(37, 'a') + kImpossibleByte;
  Rig rig({.script = "_é" + std::string(38, 'a') + "xy"});
  GenerateRequest request{.prompts = {TextPrompt{prompt}},
                          .max_tokens = 2,
                          .temperature = 0,
                          .logprobs = 1,
                          .echo = true};
  const Choice choice = rig.Run(request).choices.at(0);
  EXPECT_EQ(choice.text, prompt + "xy");
  ASSERT_EQ(choice.scores.size(), 43);
  EXPECT_EQ(choice.scores[0].token, kBosToken);
  EXPECT_FALSE(choice.scores[0].logprob);
  for (size_t i = 1; i < choice.scores.size(); ++i) {
    const ScoredToken& score = choice.scores[i];
    EXPECT_EQ(score.text_offset, i < 3 ? 0 : i - 2);
    ASSERT_EQ(score.top.size(), 1);
    EXPECT_NEAR(score.top[0].logprob, -std::log1p(257 * std::exp(-10.0)), 1e-6);
    EXPECT_EQ(score.logprob, score.token == kImpossibleByte ? -9999 : score.top[0].logprob);
  }

  request.max_tokens = 0;
  const Reply scored = rig.Run(request);
  EXPECT_EQ(scored.choices.at(0).text, prompt);
  EXPECT_EQ(scored.choices.at(0).scores.size(), 41);
  EXPECT_EQ(scored.choices.at(0).end, ChoiceEnd::kLength);
  EXPECT_EQ(scored.usage.prompt_tokens, 41);
  EXPECT_EQ(scored.usage.completion_tokens, 0);
}

TEST(Echo, LetsTheReplyFinishThePromptsLastCharacter) {
  Rig rig({.script = "aéb"});
  const GenerateRequest request{
      .prompts = {TokenPrompt{'a', 0xC3}}, .temperature = 0, .echo = true};
  EXPECT_EQ(rig.Run(request).choices.at(0).text, "aéb");
}

}  // namespace
}  // namespace nibble::test
