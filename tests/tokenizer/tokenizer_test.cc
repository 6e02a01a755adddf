#include "engine/text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "engine/text/tokenizer/byte_alphabet.h"
#include "engine/text/tokenizer/detokenizer.h"
#include "engine/text/tokenizer/gguf_spec.h"
#include "engine/text/tokenizer/spec.h"
#include "engine/text/tokenizer/unicode.h"
#include "tests/support/paths.h"

namespace nibble {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Ids = std::vector<int32_t>;

// Ids below 256 are the bytes.
enum : int32_t { kSpace = 256, kA, kB, kAb, kSpaceAb, kAa, kBos, kEnd, kThink };

// A small tokenizer in the style of Llama 2's.
Tokenizer SmallTokenizer(bool normalized_control_tokens = false) {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte) spec.bpe.tokens.push_back(FallbackSpelling(byte));
  spec.bpe.tokens.insert(spec.bpe.tokens.end(), {"▁", "a", "b", "ab", "▁ab", "aa"});
  spec.bpe.merges = {{"ab", 1}, {"▁ab", 3}, {"aa", 1}};
  spec.bpe.byte_fallback = true;
  spec.added_tokens = {{kBos, "<s>", true, normalized_control_tokens},
                       {kEnd, "</s>", true, normalized_control_tokens},
                       {kThink, "<think>"}};
  spec.normalizer = {UnicodeFormRule{}, PrefixRule{"▁"}, ReplaceRule{{" "}, "▁"}};
  spec.leading_ids = {kBos};
  spec.decoder = {.byte_fallback = true, .space_mark = "▁", .strip_leading_space = true};
  return Tokenizer(std::move(spec));
}

// Encodes `marked` as a chat prompt whose messages are the parts in braces.
Ids EncodeMarked(const Tokenizer& tokenizer, std::string_view marked) {
  std::string text;
  std::vector<ByteRange> ranges;
  for (const char letter : marked) {
    if (letter == '{') {
      ranges.push_back({text.size(), 0});
    } else if (letter == '}') {
      ranges.back().end = text.size();
    } else {
      text += letter;
    }
  }
  return tokenizer.EncodeChat(text, ranges);
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  const Tokenizer tokenizer = SmallTokenizer();
  EXPECT_THAT(tokenizer.Encode("ab aab", false), ElementsAre(kSpaceAb, kSpace, kA, kAb));
  EXPECT_THAT(tokenizer.Encode("aaa", true), ElementsAre(kBos, kSpace, kAa, kA));
  EXPECT_THAT(tokenizer.Encode("", true), ElementsAre(kBos));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = SmallTokenizer();
  for (const char* text :
       {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80"}) {
    EXPECT_THAT([&] { tokenizer.Encode(text, false); }, ThrowsMessage<Error>(HasSubstr("byte 2")));
  }
}

TEST(Tokenizer, OrdersAVeryLongRunOfMarks) {
  std::string mixed = "b";
  std::string below;
  std::string above;
  for (int i = 0; i < 100'000; ++i) {
    mixed += "\u0305\u0316";
    below += "\u0316";
    above += "\u0305";
  }
  const Tokenizer tokenizer = SmallTokenizer();
  EXPECT_TRUE(tokenizer.Decode(tokenizer.Encode(mixed, false), false) == "b" + below + above);
}

TEST(Tokenizer, FindsAVeryLongRunOfTokensThatSwallowSpace) {
  TokenizerSpec spec;
  spec.bpe.tokens = {"a"};
  spec.added_tokens = {{.id = 1, .content = "\n", .rstrip = true}};
  Ids expected(200'000, 1);
  const std::string text = std::string(expected.size(), '\n') + " a";
  expected.push_back(0);
  EXPECT_TRUE(Tokenizer(std::move(spec)).Encode(text, false) == expected);
}

TEST(Tokenizer, RefusesAGgufVocabularyOfTooManyMerges) {
  GgufVocabulary vocabulary{.model = "llama"};
  for (const char letter : {'a', 'b', 'c', 'd', 'e', 'f'}) {
    for (size_t size = 1; size <= 512; ++size) vocabulary.tokens.emplace_back(size, letter);
  }
  vocabulary.scores.resize(vocabulary.tokens.size());
  EXPECT_THAT([&] { MakeGgufTokenizerSpec(vocabulary); },
              ThrowsMessage<Error>(HasSubstr("256 MiB of merges")));
}

TEST(ChatEncoding, MessageBoundariesSplitNoWord) {
  EXPECT_THAT(EncodeMarked(SmallTokenizer(), "<s>a{b a}b</s>"),
              ElementsAre(kBos, kSpaceAb, kSpaceAb, kEnd));
}

TEST(ChatEncoding, ControlTokenThatTouchesAMessageStaysText) {
  const Tokenizer tokenizer = SmallTokenizer();
  for (const char* marked : {"{<s>}", "<{s>}", "{<}s>", "<{s}>", "{<}{s>}"}) {
    EXPECT_THAT(EncodeMarked(tokenizer, marked), ElementsAre(kSpace, '<', 's', '>')) << marked;
  }
  EXPECT_THAT(EncodeMarked(tokenizer, "{<think>}"), ElementsAre(kThink));
}

TEST(ChatEncoding, MessagesAreFollowedThroughNormalizing) {
  const Tokenizer tokenizer = SmallTokenizer(/*normalized_control_tokens=*/true);
  EXPECT_THAT(EncodeMarked(tokenizer, "<s> ab ab {<s> ab }</s>"),
              ElementsAre(kBos, kSpaceAb, kSpaceAb, kSpace, '<', 's', '>', kSpaceAb, kEnd));
  EXPECT_THAT(EncodeMarked(tokenizer, "{e\u0301e\u0301} <s>"),
              ElementsAre(kSpace, 0xC3, 0xA9, 0xC3, 0xA9, kBos));
}

TEST(Detokenizer, HoldsBackAnUnfinishedCharacter) {
  const Tokenizer tokenizer = SmallTokenizer();
  Detokenizer stream(tokenizer, true);
  EXPECT_EQ(stream.Push(0xE2), "");
  EXPECT_EQ(stream.Push(0x82), "");
  EXPECT_EQ(stream.Push(0xAC), "€");
  EXPECT_EQ(stream.Push(0xE2), "");
  EXPECT_EQ(stream.Push(kA), "\uFFFDa");
  EXPECT_EQ(stream.Push(0xF0), "");
  EXPECT_EQ(stream.Flush(), "\uFFFD");
  EXPECT_EQ(stream.Flush(), "");
}

TEST(Detokenizer, ContinuesItsPrompt) {
  const Tokenizer tokenizer = SmallTokenizer();
  EXPECT_EQ(Detokenizer(tokenizer, true).Push(kSpaceAb), "ab");
  EXPECT_EQ(Detokenizer(tokenizer, true, Ids{kBos}).Push(kSpaceAb), "ab");
  EXPECT_EQ(Detokenizer(tokenizer, true, Ids{kBos, kA}).Push(kSpaceAb), " ab");
  EXPECT_EQ(Detokenizer(tokenizer, true, Ids{kA, 0xC3}).Push(0xA9), "é");
}

TEST(Detokenizer, SkipsControlTokensIfAskedAndUnknownIdsAlways) {
  const Tokenizer tokenizer = SmallTokenizer();
  const Ids ids = {kBos, kThink, -1, tokenizer.vocab_size(), kB, kEnd};
  EXPECT_EQ(tokenizer.Decode(ids, true), "<think>b");
  EXPECT_EQ(tokenizer.Decode(ids, false), "<s><think>b</s>");
}

TEST(Detokenizer, AnyTokensGiveValidTextWhereverThePromptEnds) {
  const Tokenizer tokenizer = SmallTokenizer();
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    Ids ids(12);
    for (int32_t& id : ids) id = static_cast<int32_t>(120 + random() % 150);
    const size_t cut = random() % ids.size();
    Detokenizer whole(tokenizer, true);
    Detokenizer resumed(tokenizer, true, std::span(ids).first(cut));
    for (size_t i = 0; i < ids.size(); ++i) {
      const std::string piece = whole.Push(ids[i]);
      ASSERT_EQ(ValidUtf8Size(piece), piece.size());
      ASSERT_EQ(piece, i < cut ? piece : resumed.Push(ids[i]));
    }
  }
}

std::string Document(const std::string& model_fields, const std::string& other_fields = "") {
  return "{" + other_fields + R"("decoder": {"type": "Fuse"}, "model": {"type": "BPE", )" +
         model_fields + "}}";
}

TEST(TokenizerFiles, ConfigurationAddsAndNamesTokens) {
  const TemporaryFolder folder;
  folder.Write(
      "tokenizer.json",
      "\xEF\xBB\xBF" + Document(R"("merges": [["a", "b"], "ab b"],)"
                                "\r\n"
                                R"("vocab": {"a": 0, "b": 1, "ab": 2, "abb": 3, "$": 4})"));
  folder.Write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "$",
      "added_tokens_decoder": {"7": {"content": "<s>"}}})");
  const Tokenizer tokenizer = Tokenizer::FromFolder(folder.path());
  EXPECT_THAT(tokenizer.Encode("<s>abbab$", true), ElementsAre(7, 3, 2, 4));
  EXPECT_EQ(tokenizer.vocab_size(), 8);
  EXPECT_EQ(tokenizer.bos_id(), 7);
  EXPECT_EQ(tokenizer.eos_id(), 4);
  EXPECT_TRUE(tokenizer.IsSpecial(4));
  // The spelling is in the vocabulary too, and must not become the token that way.
  EXPECT_THAT(EncodeMarked(tokenizer, "{a$}"), ElementsAre(0));
}

TEST(TokenizerFiles, FaultsAreNamed) {
  const std::string vocabulary = R"("vocab": {"a": 0})";
  std::string many_steps = R"({"type": "Digits"})";
  for (int i = 0; i < 64; ++i) many_steps += R"(, {"type": "Digits"})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{\"model\": ", "not valid JSON"},
      {"[]", "malformed"},
      {std::string(1000, '['), "nested too deeply"},
      {Document(R"("vocab": {})"), "vocabulary is empty"},
      {Document(R"("vocab": {"a": -1})"), "id of 'a'"},
      {Document(R"("vocab": {"a": 99999999999})"), "out of range"},
      {Document(R"("vocab": {"a": 0}, "merges": ["a z"])"), "'a' and 'z'"},
      {Document(R"("vocab": {"a": 0}, "merges": ["aa"])"), "not a pair"},
      {Document(R"("vocab": {"a": 0}, "merges": [["a"]])"), "not a pair"},
      {Document(vocabulary,
                R"("pre_tokenizer": {"type": "Sequence", "pretokenizers": [)" + many_steps + "]},"),
       "more than 64 pretokenizers"},
      {Document(vocabulary, R"("pre_tokenizer": {"type": "Split", "behavior": "Isolated",
          "pattern": {"Regex": "\\C"}},)"),
       "the pattern \\C is not supported"},
      {Document(vocabulary, R"("post_processor": {"type": "TemplateProcessing",
          "single": [{"SpecialToken": {"id": "s"}}], "special_tokens": {"s": {"ids": [1]}}},)"),
       "adds the token 1, which is not in the vocabulary"},
  };
  const TemporaryFolder folder;
  for (const auto& [text, words] : cases) {
    folder.Write("tokenizer.json", text);
    EXPECT_THAT([&] { Tokenizer::FromFolder(folder.path()); },
                ThrowsMessage<Error>(::testing::AllOf(HasSubstr(words), HasSubstr(".json"))));
  }
}

TEST(TokenizerFiles, AnIdMustBeAnInteger) {
  const TemporaryFolder folder;
  for (const std::string id : {"3.3e64", "1.5"}) {
    folder.Write("tokenizer.json", R"({"decoder": {"type": "Fuse"}, "added_tokens": [{"id": )" +
                                       id +
                                       R"(, "content": "x"}],
        "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}})");
    EXPECT_THAT([&] { Tokenizer::FromFolder(folder.path()); },
                ThrowsMessage<Error>(HasSubstr("a token id is not an integer")));
  }
}

TEST(TokenizerFiles, DamagedFileLoadsOrIsRefused) {
  const std::string clean = R"({"added_tokens": [{"id": 3, "content": "x", "lstrip": true}],
      "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a]+|\\s"}, "behavior": "Isolated"},
      "decoder": {"type": "Fuse"},
      "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b", ["a", "b"]]}})";
  constexpr std::string_view kDamage = "\"[]{},: 019ab-\\";
  const TemporaryFolder folder;
  std::mt19937 random(2);
  int loaded = 0;
  for (int round = 0; round < 500; ++round) {
    std::string text = clean;
    text.replace(random() % text.size(), random() % 3, 1, kDamage[random() % kDamage.size()]);
    folder.Write("tokenizer.json", text);
    try {
      const Tokenizer tokenizer = Tokenizer::FromFolder(folder.path());
      for (const int32_t id : tokenizer.Encode("ab x ba", true)) {
        ASSERT_LT(id, tokenizer.vocab_size());
      }
      ++loaded;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), ErrorKind::kBadModel) << text;
    }
  }
  EXPECT_GT(loaded, 0);
}

class RealTokenizer : public ::testing::TestWithParam<const char*> {};

TEST_P(RealTokenizer, ReproducesItsCasesAndSurvivesLongRuns) {
  if (!RealFilesFolder()) GTEST_SKIP() << "NIBBLE_TEST_REAL_FILES is not set";
  const std::filesystem::path files = *RealFilesFolder() / "tokenizers";
  const std::string stem = files / GetParam();
  const std::string plain = stem + ".tokenizer.json";
  const TemporaryFolder folder;
  folder.Write("tokenizer.json",
               ReadMaybeGzipped(std::filesystem::exists(plain) ? plain : plain + ".gz"));
  const Tokenizer tokenizer = Tokenizer::FromFolder(folder.path());

  constexpr std::string_view kSeparator = "\n__ggml_vocab_test__\n";
  const std::string inputs = ReadMaybeGzipped(files / "cases.inp");
  std::istringstream outputs(ReadMaybeGzipped(stem + ".cases.out"));
  size_t begin = 0;
  for (std::string line; std::getline(outputs, line);) {
    const std::string text = inputs.substr(begin, inputs.find(kSeparator, begin) - begin);
    begin += text.size() + kSeparator.size();
    std::string ids;
    for (const int32_t id : tokenizer.Encode(text, false)) ids += " " + std::to_string(id);
    EXPECT_EQ(ids, line) << text;
  }
  EXPECT_EQ(begin, inputs.size());

  for (const char letter : {' ', 'a'}) {
    const std::string run = std::string(200'000, letter) + ".";
    EXPECT_TRUE(tokenizer.Decode(tokenizer.Encode(run, false), false) == run) << letter;
  }
}

INSTANTIATE_TEST_SUITE_P(Files, RealTokenizer,
                         ::testing::Values("Llama-2", "Llama-3", "Phi-3-mini", "Qwen2"));

}  // namespace
}  // namespace nibble
