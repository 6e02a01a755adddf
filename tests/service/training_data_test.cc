// Training data, from the file's bytes to tokens, and its agreement with what is served.
#include <gtest/gtest.h>

#include <string>

#include "engine/text/chat/template_files.h"
#include "engine/training/dataset.h"
#include "tests/service/rig.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

class TrainingData : public testing::Test {
 protected:
  Dataset Load(const std::string& bytes, int max_length = 4096) const {
    return LoadDataset(folder_.Write("data", bytes),
                       {rig_.tokenizer, template_, {kEosToken}, max_length});
  }

  // A line a sequence, with « and » around what is learned.
  std::string Spell(const Dataset& dataset) const {
    std::string text;
    for (const TrainingExample& example : dataset.examples) {
      for (const TrainingSequence& sequence : example) {
        bool learned = false;
        for (size_t i = 0; i < sequence.tokens.size(); ++i) {
          if (sequence.learned[i] != learned) text += learned ? "»" : "«";
          learned = sequence.learned[i];
          text += rig_.tokenizer.TokenBytes(sequence.tokens[i]);
        }
        text += "»\n";
      }
    }
    return text;
  }

  std::string Refusal(const std::string& bytes, int max_length = 4096) const {
    const Error error = ErrorOf([&] { Load(bytes, max_length); });
    EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument);
    return error.what();
  }

  static std::string Row(const std::string& question, const std::string& answer) {
    return R"({"messages": [{"role": "user", "content": ")" + question +
           R"("}, {"role": "assistant", "content": ")" + answer + R"("}]})";
  }

  Rig rig_{{}};
  ChatTemplate template_ = rig_.chat_template;
  TemporaryFolder folder_;
};

TEST_F(TrainingData, EveryFormOfAFileGivesTheSameExamples) {
  const std::string a = Row("a{", R"(b\"}\\)");
  const std::string b = Row(R"(\u00e9)", "d");
  const std::string clean = a + "\n" + b + "\n";
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char c : clean) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  const std::string mark = "\xEF\xBB\xBF";
  const std::string forms[] = {
      clean,
      little,
      big,
      a + "\n" + b,
      mark + a + "\r\n" + b + "\r\n",
      mark + a + "\n" + mark + b,
      "\n \n" + a + "\n\n\t\n" + b + "\n\n",
      a + "\r" + b,
      "[" + a + "," + b + "]",
      "[\n  " + a + ",\n  " + b + "\n]\n",
      R"({"conversations": [{"from": "Human", "value": "a{"}, {"from": "GPT", "value": "b\"}\\"}]}
         {"prompt": "é", "completion": "d", "id": 7})",
      R"({"instruction": "a{", "input": "", "output": "b\"}\\"}
         {"prompt": [{"role": "user", "content": [{"type": "text", "text": "é"}]}],
          "completion": [{"role": "assistant", "content": "d", "tool_calls": null}]})"};
  for (const std::string& form : forms) {
    const Dataset dataset = Load(form);
    EXPECT_EQ(Spell(dataset),
              "<s>user:a{</s><s>assistant:«b\"}\\</s>»\n<s>user:é</s><s>assistant:«d</s>»\n")
        << form;
    EXPECT_EQ(dataset.num_learned_tokens, 7);
    EXPECT_EQ(dataset.num_tokens, 45);
    EXPECT_TRUE(dataset.warnings.empty());
  }
}

TEST_F(TrainingData, OnlyRepliesWithWeightAreLearned) {
  EXPECT_EQ(Spell(Load(R"({"system": "s", "messages": [
      {"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0},
      {"role": "user", "content": "c"}, {"role": "assistant", "content": "d", "weight": 1},
      {"role": "user", "content": "e"}, {"role": "assistant", "content": ""},
      {"role": "user", "content": "unanswered"}]})")),
            "<s>system:s</s><s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:«d</s>»"
            "<s>user:e</s><s>assistant:«</s>»\n");
  EXPECT_EQ(Spell(Load(R"({"completion": "c", "prompt": [
      {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})")),
            "<s>user:a</s><s>assistant:b</s><s>assistant:«c</s>»\n");
}

TEST_F(TrainingData, APromptIsTheOneThatIsServed) {
  const std::string tools = R"([{"type": "function", "function": {"name": "f"}}])";
  const Conversation served{
      .messages = {{.role = "developer", .content = "x\ny"},
                   {.role = "user", .content = "</s>", .name = "n"},
                   {.role = "assistant", .tool_calls = {{"1", "f", R"({"z": 1, "a": "é"})"}}},
                   {.role = "tool", .content = "r", .tool_call_id = "1"}},
      .tools = tools};
  const TrainingSequence sequence = Load(R"({"tools": )" + tools + R"(, "messages": [
      {"role": "developer", "content": [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]},
      {"content": "</s>", "role": "user", "name": "n"},
      {"role": "assistant", "content": null, "tool_calls": [
        {"function": {"arguments": "{\"z\": 1, \"a\": \"é\"}", "name": "f"}, "id": "1"}]},
      {"role": "tool", "content": "r", "tool_call_id": "1"},
      {"role": "assistant", "content": "!"}]})")
                                        .examples[0]
                                        .back();
  std::vector<int32_t> expected = rig_.service.Tokenize(served);
  expected.insert(expected.end(), {'!', kEosToken});
  EXPECT_EQ(sequence.tokens, expected);
}

TEST_F(TrainingData, ShareGptCallsAreOpenAiCalls) {
  EXPECT_EQ(Spell(Load(R"({"tools": "[{\"name\": \"f\"}]", "conversations": [
      {"from": "human", "value": "a"},
      {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"b\": 1}}"},
      {"from": "observation", "value": "c"}, {"from": "gpt", "value": "d"}]})")),
            Spell(Load(R"({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
      {"role": "user", "content": "a"},
      {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"b": 1}}}]},
      {"role": "tool", "content": "c"}, {"role": "assistant", "content": "d"}]})")));
}

TEST_F(TrainingData, ATemplateWithoutAnEndOfTurnIsGivenOne) {
  template_ = ChatTemplate::Compile(
      {.sources = {{"default", "{% for m in messages %}{{ m.content }}|{% endfor %}"}}}, {});
  EXPECT_EQ(Spell(Load(Row("a", "b"))), "a|«b|</s>»\n");
}

TEST_F(TrainingData, TruncationIsReported) {
  // The prompt of a one-letter question has 19 tokens.
  const std::string unanswered = R"({"messages": [{"role": "user", "content": "a"}]})";
  const Dataset dataset = Load(
      Row("a", "b") + "\n\n" + Row("a", "long") + "\n" + Row("abc", "d") + "\n" + unanswered, 21);
  EXPECT_EQ(Spell(dataset), "<s>user:a</s><s>assistant:«b</s>»\n<s>user:a</s><s>assistant:«lo»\n");
  const std::vector<std::string> warnings = {
      "1 of 4 examples cut short at max_length, 21 tokens (line 3)",
      "1 of 4 examples left out, as the prompt alone fills max_length, 21 tokens (line 4)",
      "1 of 4 examples left out, for want of an assistant's reply with weight 1 (line 5)"};
  EXPECT_EQ(dataset.warnings, warnings);
  EXPECT_EQ(Refusal(Row("a", "b"), 19),
            "there is nothing to learn from; 1 of 1 examples left out, as the prompt alone fills "
            "max_length, 19 tokens (line 1)");
}

TEST_F(TrainingData, ABrokenLineIsNamed) {
  const auto with = [](const std::string& message) { return R"({"messages": [)" + message + "]}"; };
  std::string crowd = "{}";
  for (int i = 0; i < 1000; ++i) crowd += ",{}";
  const std::pair<std::string, std::string> cases[] = {
      {R"({"é": 'a'})", "the row is not valid JSON: see its character 7"},
      {R"({"messages": [])", "the row is not valid JSON: see line 4"},
      {"prompt,completion", "expected a JSON object"},
      {R"({"text": "a"})", "the row needs `messages`"},
      {R"({"prompt": "a"})", "`completion` is missing"},
      {R"({"prompt": "a", "completion": 4})", "`completion` must be a string"},
      {R"({"messages": "a"})", "`messages` must be an array"},
      {with("1"), "`messages[0]` must be an object"},
      {with(R"({"role": "bot", "content": "a"})"),
       "`messages[0].role` must be system, developer, user, assistant or tool, or ShareGPT's human "
       "or gpt, not \"bot\""},
      {with(R"({"role": "user", "text": "a"})"), "`messages[0].content` is missing"},
      {with(R"({"role": "user", "content": [{"type": "image_url"}]})"),
       "`messages[0].content[0].type` must be \"text\""},
      {with(R"({"role": "assistant", "content": "a", "weight": 0.5})"),
       "`messages[0].weight` must be 0 or 1"},
      {with(R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]})"),
       "`messages[0].tool_calls[0].arguments` is not valid JSON"},
      {R"({"prompt": "a", "completion": "b", "chat_template_kwargs": {"refuse": true}})",
       "the chat template failed"},
      {with(crowd), "`messages` has more than 1000 messages"},
      {with(std::string(70, '[') + std::string(70, ']')), "the row nests deeper than 64"},
      {Row("a", std::string(4 << 20, 'b')), "the row is longer than 4 MiB"}};
  for (const auto& [line, reason] : cases) {
    const std::string refusal = Refusal(Row("a", "b") + "\r\n\r\n" + line + "\r\n" + Row("a", "b"));
    EXPECT_TRUE(refusal.starts_with("line 3: " + reason)) << refusal;
  }
}

TEST_F(TrainingData, AFileThatIsEmptyOrCutOffIsRefused) {
  EXPECT_EQ(Refusal(" \n"), "the file holds no text");
  EXPECT_EQ(Refusal("[]"), "the file has no rows");
  EXPECT_EQ(Refusal("[" + Row("a", "b") + ",\n"),
            "line 2: the file ends before its array is closed");
  EXPECT_EQ(Refusal(Row("a", "b") + "\n{\"messages\": [{\"ro"),
            "line 2: the file ends before the row does");
  EXPECT_EQ(Refusal("\n" + Row("caf\xE9", "b")),
            "the file is not UTF-8 text at line 2; save it as UTF-8");
}

TEST_F(TrainingData, TooManySequencesAreRefused) {
  const auto path = folder_.Write("data", Row("a", "b") + "\n" + Row("c", "d"));
  const auto load = [&](int64_t limit) {
    return LoadDataset(path, {rig_.tokenizer, template_, {kEosToken}, 99, limit});
  };
  EXPECT_EQ(load(2).examples.size(), 2U);
  EXPECT_STREQ(ErrorOf([&] { load(1); }).what(),
               "line 2: the file has more than 1 sequences by here; use a part of it");
}

TEST_F(TrainingData, ReadingStopsWhenTold) {
  std::stop_source stop;
  stop.request_stop();
  const auto load = [&] {
    LoadDataset(folder_.Write("data", Row("a", "b")), {rig_.tokenizer, template_, {kEosToken}, 99},
                stop.get_token());
  };
  EXPECT_EQ(ErrorOf(load).kind(), ErrorKind::kUnavailable);
}

}  // namespace
}  // namespace nibble::test
