#include "server/bench/prompts.h"

#include <gmock/gmock.h>

#include <set>

#include "engine/base/error.h"
#include "tests/support/paths.h"

namespace nibble::bench {
namespace {

std::vector<Prompt> PromptsIn(std::string_view text, bool chat = false) {
  const TemporaryFolder folder;
  return ReadPromptFile(folder.Write("prompts.jsonl", text), {.output_len = 9, .chat = chat});
}

std::string ComplaintAbout(std::string_view text, bool chat = false) {
  try {
    PromptsIn(text, chat);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(PromptFileTest, ReadsEveryFormFromAFileSavedOnWindows) {
  const std::vector<Prompt> prompts = PromptsIn(
      "\xEF\xBB\xBF{\"prompt\": \"caf\xC3\xA9\", \"id\": 1}\r\n \t\r\n\r\n"
      "{\"prompt\": [0, 5], \"max_tokens\": 3.0}\r\n"
      R"({"messages": [{"role": "system", "content": "Hi"}], "max_tokens": null})");
  ASSERT_EQ(prompts.size(), 3);
  EXPECT_EQ(std::get<std::string>(prompts[0].input), "caf\xC3\xA9");
  EXPECT_EQ(std::get<TokenIds>(prompts[1].input), (TokenIds{0, 5}));
  EXPECT_EQ(std::get<Messages>(prompts[2].input), (Messages{{"system", "Hi"}}));
  EXPECT_EQ(prompts[1].max_tokens, 3);
  EXPECT_EQ(prompts[2].max_tokens, 9);
}

TEST(PromptFileTest, TextBecomesAMessageForAChat) {
  EXPECT_EQ(std::get<Messages>(PromptsIn(R"({"prompt": "Hi"})", true)[0].input),
            (Messages{{"user", "Hi"}}));
  EXPECT_THAT(ComplaintAbout(R"({"prompt": [1]})", true), testing::HasSubstr("token ids"));
}

TEST(PromptFileTest, NamesTheBrokenLineAndItsFault) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"prompt": "a")", "not JSON"},
      {"{\"prompt\": \"caf\xE9\"}", "not JSON"},
      {R"(["a"])", "expected an object"},
      {R"({"text": "a"})", "give either"},
      {R"({"prompt": "a", "messages": []})", "give either"},
      {R"({"prompt": ""})", "`prompt` is empty"},
      {R"({"prompt": [1, -2]})", "`prompt` must"},
      {R"({"prompt": [4294967296]})", "`prompt` must"},
      {R"({"prompt": "a", "max_tokens": 0})", "`max_tokens`"},
      {R"({"prompt": "a", "max_tokens": "8"})", "`max_tokens`"},
      {R"({"prompt": "a", "max_tokens": 1.5})", "`max_tokens`"},
      {R"({"messages": []})", "`messages` must"},
      {R"({"messages": [{"role": "user"}]})", "message 1 needs a string `content`"},
      {R"({"messages": ["a"]})", "message 1 needs a string `role`"},
  };
  for (const auto& [line, fault] : cases) {
    EXPECT_THAT(ComplaintAbout("{\"prompt\": \"fine\"}\n\n" + line),
                testing::HasSubstr("prompts.jsonl, line 3: " + fault));
  }
  EXPECT_THAT(ComplaintAbout("\n \n"), testing::HasSubstr("has no prompts"));
  EXPECT_THAT(ComplaintAbout({"\xFF\xFE{\0}\0", 6}), testing::HasSubstr("save it as UTF-8"));
}

TEST(SyntheticPromptsTest, ShareExactlyThePrefixAndOnlyWithinASource) {
  std::set<TokenIds> prefixes;
  std::set<TokenIds> tails;
  for (const uint64_t seed : {1, 2, 2}) {
    const PromptSource next = SyntheticPrompts({.input_len = 12, .shared_prefix_len = 8}, seed);
    for (int i = 0; i < 100; ++i) {
      const auto ids = std::get<TokenIds>(next().input);
      ASSERT_EQ(ids.size(), 12);
      prefixes.emplace(ids.begin(), ids.begin() + 8);
      tails.emplace(ids.begin() + 8, ids.end());
    }
  }
  EXPECT_EQ(prefixes.size(), 2);
  EXPECT_EQ(tails.size(), 200);
}

}  // namespace
}  // namespace nibble::bench
