// The reasoning and call parsers, with a reply cut at every place.
#include <gtest/gtest.h>

#include <random>

#include "engine/text/chat/chat_template.h"
#include "server/service/call_parser.h"
#include "server/service/conversation.h"
#include "server/service/reasoning_parser.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

ReplyShape ShapeOf(const CallFormat& format, Thinking thinking = Thinking::kOptional) {
  return {.thinking = thinking, .format = format, .tool_names = {"get", "get_time"}};
}

// "reasoning|text|name(arguments)...", of the reply cut before each of `cuts`.
std::string ParseInPieces(const ReplyShape& shape, std::string_view text,
                          std::vector<size_t> cuts) {
  ReasoningParser reasoning(shape.thinking);
  CallParser calls(shape);
  Reply reply;
  cuts.push_back(text.size());
  for (size_t i = 0, begin = 0; i < cuts.size(); begin = cuts[i++]) {
    const bool is_last = i + 1 == cuts.size();
    Choice piece;
    const std::string answer =
        reasoning.Push(text.substr(begin, cuts[i] - begin), is_last, piece.reasoning);
    piece.text = calls.Push(answer, is_last, piece.calls);
    reply.Append({piece});
  }
  const Choice& choice = reply.choices.front();
  std::string result = choice.reasoning + "|" + choice.text + "|";
  for (const CallPiece& call : choice.calls) {
    EXPECT_EQ(call.id.size(), 9);
    result += call.name + "(" + call.arguments + ")";
  }
  return result + (calls.in_arguments() ? "..." : "");
}

// The same whole, cut once at each place, and byte by byte.
std::string ParseEveryWay(const ReplyShape& shape, const std::string& text) {
  std::string whole = ParseInPieces(shape, text, {});
  std::vector<size_t> all_cuts;
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    EXPECT_EQ(ParseInPieces(shape, text, {cut}), whole) << "cut at " << cut << " of " << text;
    all_cuts.push_back(cut);
  }
  EXPECT_EQ(ParseInPieces(shape, text, all_cuts), whole) << text;
  return whole;
}

TEST(ReasoningParser, PartsOnlyABlockThatStartsTheReply) {
  const ReplyShape optional{.thinking = Thinking::kOptional};
  EXPECT_EQ(ParseEveryWay(optional, "\n<think>\na < b\n\n</thin\n</think>\n\n yes\n"),
            "a < b\n\n</thin| yes\n|");
  EXPECT_EQ(ParseEveryWay(optional, "<think>\n\n</think>\n\n<think>"), "|<think>|");
  EXPECT_EQ(ParseEveryWay(optional, "<think>cut </thi"), "cut </thi||");
  EXPECT_EQ(ParseEveryWay(optional, " <thin"), "| <thin|");
  EXPECT_EQ(ParseEveryWay(optional, "a <think>b</think>"), "|a <think>b</think>|");
  EXPECT_EQ(ParseEveryWay({.thinking = Thinking::kBegun}, "so</think>no"), "so|no|");
  EXPECT_EQ(ParseEveryWay({}, "<think>a</think>b"), "|<think>a</think>b|");
}

TEST(CallParser, ReadsEachFormat) {
  const std::string get = R"({"name": "get", "arguments": {"a": "}\\\"</tool_call>\\", "b": [{}]})";
  const std::string time = R"({ "name":"get_time","arguments":{})";
  const std::string both = R"(get({"a": "}\\\"</tool_call>\\", "b": [{}]})get_time({}))";
  EXPECT_EQ(ParseEveryWay(ShapeOf(kHermesCalls), "If a <b\n<tool_call>\n" + get +
                                                     "}\n</tool_call>\n<tool_call>" + time +
                                                     "}</tool_call>\n"),
            "|If a <b|" + both);
  EXPECT_EQ(ParseEveryWay(ShapeOf(kMistralCalls),
                          "[1] [TOOL_CALLS] [" + get + R"(, "id": "a}"}, )" + time + "}]"),
            "|[1]|" + both);
  EXPECT_EQ(ParseEveryWay(ShapeOf(kFallbackCalls),
                          "<tool_call>[\n" + get + "},\n" + time + "}\n]</tool_call>"),
            "||" + both);
  const std::string call = R"({"name": "get", "parameters": {"a": 1}})";
  EXPECT_EQ(ParseEveryWay(ShapeOf(kLlamaCalls), call + "; " + call),
            R"(||get({"a": 1})get({"a": 1}))");
  EXPECT_EQ(ParseEveryWay(ShapeOf(kLlamaCalls), "So <|python_tag|>" + call),
            R"(|So|get({"a": 1}))");
  EXPECT_EQ(ParseEveryWay(ShapeOf(kFallbackCalls), "<tool_call>[]</tool_call>No."), "|No.|");
}

TEST(CallParser, LeavesAsTextWhatIsNoCall) {
  const std::string call = R"(<tool_call>{"name": "get", "arguments": {}}</tool_call>)";
  const std::pair<CallFormat, std::string> cases[] = {
      {kHermesCalls, " a <tool_cal "},
      {kHermesCalls, "<tool_call> is a tag\n"},
      {kHermesCalls, R"(<tool_call>{"name": "put", "arguments": {}}</tool_call>)"},
      {kHermesCalls, R"(<tool_call>{"name": "get", "argum)"},
      {kHermesCalls, R"({"name": "get", "arguments": {}})"},
      {kLlamaCalls, R"({"name": "Ada", "parameters": {}})"},
      {kLlamaCalls, R"(Send {"name": "get", "parameters": {}})"},
  };
  for (const auto& [format, text] : cases) {
    EXPECT_EQ(ParseEveryWay(ShapeOf(format), text), "|" + text + "|");
  }
  EXPECT_EQ(ParseEveryWay(ShapeOf(kHermesCalls), "<think>" + call + "</think>"), call + "||");
  ReplyShape bound = ShapeOf(kHermesCalls);
  bound.text_is_bound = true;
  EXPECT_EQ(ParseEveryWay(bound, "a" + call), "|a" + call + "|");
}

TEST(CallParser, HoldsBackOnlySoMuch) {
  const ReplyShape shape = ShapeOf(kHermesCalls);
  CallParser parser(shape);
  std::vector<CallPiece> calls;
  EXPECT_EQ(parser.Push("a <tool_call>{\"name\": \"", false, calls), "a");
  EXPECT_EQ(parser.Push(std::string(2000, 'x'), false, calls).size(), 2022);
  EXPECT_EQ(parser.Push(R"(<tool_call>{"name": "get", "arguments": {"a)", false, calls), "");
  ASSERT_EQ(calls.size(), 1);
  EXPECT_EQ(calls[0].arguments, R"({"a)");
}

TEST(CallParser, ARandomReplyReadsTheSameHoweverItIsCut) {
  std::mt19937 random(7);
  int num_with_calls = 0;
  for (const CallFormat& format : {kHermesCalls, kLlamaCalls, kMistralCalls, kPhiCalls}) {
    const std::string open(format.open);
    const std::string head = R"({"name": "get", ")" + std::string(format.arguments_key) + "\": {";
    const std::string words[] = {
        open,      open + head, head, head + "}}", std::string(format.close),
        "<think>", "</think>",  "}}", "}",         "[",
        "]",       ",",         ";",  "\"",        "\\",
        " ",       "\n",        "<",  "a",         open.substr(0, 4)};
    for (int trial = 0; trial < 100; ++trial) {
      std::string text;
      for (size_t i = random() % 9; i > 0; --i) text += words[random() % std::size(words)];
      ReplyShape shape = ShapeOf(format);
      shape.parallel_calls = trial % 4 != 0;
      num_with_calls += ParseEveryWay(shape, text).find("|get(") != std::string::npos ? 1 : 0;
    }
  }
  EXPECT_GT(num_with_calls, 40);
}

// What a model would write is what its template adds to the prompt for an assistant's turn.
TEST(RealTemplates, TheirOwnRepliesAreReadBack) {
  const auto real = RealFilesFolder();
  if (!real) GTEST_SKIP() << "NIBBLE_TEST_REAL_FILES is not set";
  struct Case {
    const char* file;
    const CallFormat& format;
    const char* turn_end;
    const char* reasoning_and_text;
  };
  const Case cases[] = {
      {"Qwen2.5-7B-Instruct", kHermesCalls, "<|im_end|>", "|Wait.|"},
      {"Qwen3-0.6B", kHermesCalls, "<|im_end|>", "Hm.|Wait.|"},
      {"Hermes-3-Llama-3.1-8B.tool_use", kHermesCalls, "<|im_end|>", "||"},
      {"Llama-3.1-8B-Instruct", kLlamaCalls, "<|eot_id|>", "||"},
      {"Llama-3.2-3B-Instruct", kLlamaCalls, "<|eot_id|>", "||"},
      {"Mistral-7B-Instruct-v0.3", kMistralCalls, "</s>", "||"},
      {"Phi-4-mini-instruct", kPhiCalls, "<|end|>", "|Wait.|"},
      {"Phi-3-mini-4k-instruct", kFallbackCalls, "<|end|>", "|Wait.|"},
      {"SmolLM2-1.7B-Instruct", kFallbackCalls, "<|im_end|>", "|Wait.|"},
      {"gemma-3-4b-it", kFallbackCalls, "<end_of_turn>", "|Wait.|"},
      {"Meta-Llama-3-8B-Instruct", kFallbackCalls, "<|eot_id|>", "|Wait.|"},
      {"Mistral-7B-Instruct-v0.2", kFallbackCalls, "</s>", "|Wait.|"},
      {"Llama-2-7b-chat-hf", kFallbackCalls, "</s>", "| Wait.|"},
  };
  const TemporaryFolder folder;
  folder.Write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  const std::string arguments = R"({"city": "Zürich \"}\"", "days": [1, {"a": null}]})";
  for (const Case& each : cases) {
    SCOPED_TRACE(each.file);
    const ConversationRenderer renderer(ChatTemplate::Load(
        folder.path(), *real / "templates" / (std::string(each.file) + ".jinja")));
    const Dialect& dialect = renderer.dialect(/*has_tools=*/true);
    ASSERT_EQ(dialect.calls.name, each.format.name);
    EXPECT_FALSE(dialect.calls_are_guessed);

    Conversation conversation{.messages = {{"user", "Weather?"}},
                              .tools = ToolsJson({{"get"}, {"get_time"}}),
                              .chat_template_kwargs = R"({"date_string": "today"})"};
    const ChatPrompt prompt = renderer.Render(conversation);
    conversation.messages.push_back({.role = "assistant",
                                     .content = "Wait.",
                                     .reasoning_content = "Hm.",
                                     .tool_calls = {{"1", "get", arguments}, {"2", "get_time"}}});
    conversation.add_generation_prompt = false;
    const std::string whole = renderer.Render(conversation).rendered.text;
    ASSERT_TRUE(whole.starts_with(prompt.rendered.text)) << whole;
    std::string reply = whole.substr(prompt.rendered.text.size());
    reply.resize(reply.find(each.turn_end));
    const bool has_second = &each.format != &kLlamaCalls;  // Its template takes one call a turn.
    EXPECT_EQ(
        ParseEveryWay(ShapeOf(dialect.calls, prompt.thinking), reply),
        each.reasoning_and_text + ("get(" + arguments + ")") + (has_second ? "get_time({})" : ""));
  }
}

}  // namespace
}  // namespace nibble::test
