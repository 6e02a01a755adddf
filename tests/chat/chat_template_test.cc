#include "engine/text/chat/chat_template.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "engine/base/error.h"
#include "tests/support/paths.h"

namespace nibble {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class ChatTemplateTest : public ::testing::Test {
 protected:
  RenderedChat Render(const std::filesystem::path& override_file = {}) {
    return ChatTemplate::Load(folder_.path(), override_file)
        .Render({&messages_, &tools_, &variables_});
  }

  RenderedChat RenderSource(const std::string& source) {
    folder_.Write("chat_template.jinja", source);
    return Render();
  }

  template <typename Action>
  static std::string MessageOf(ErrorKind kind, const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), kind);
      return error.what();
    }
    return "no error";
  }

  std::string RenderFault() {
    return MessageOf(ErrorKind::kInvalidArgument, [this] { Render(); });
  }

  std::string LoadFault(const std::filesystem::path& override_file = {}) {
    return MessageOf(ErrorKind::kBadModel,
                     [&] { ChatTemplate::Load(folder_.path(), override_file); });
  }

  TemporaryFolder folder_;
  nlohmann::ordered_json messages_ =
      nlohmann::ordered_json::parse(R"([{"role": "user", "content": "hi"}])");
  nlohmann::ordered_json tools_;
  nlohmann::ordered_json variables_;
};

TEST_F(ChatTemplateTest, OverrideBeatsTemplateFileBeatsConfiguration) {
  folder_.Write("tokenizer_config.json", R"({"chat_template": "config"})");
  EXPECT_EQ(Render().text, "config");
  EXPECT_EQ(RenderSource("file").text, "file");
  const auto saved = folder_.Write("mine.jinja", "\xEF\xBB\xBF{% if 1 %}\r\na\r\n{% endif %}b\r\n");
  EXPECT_EQ(Render(saved).text, "a\nb");
}

TEST_F(ChatTemplateTest, ToolsChooseTheToolUseTemplate) {
  folder_.Write("tokenizer_config.json", R"({"chat_template": [
      {"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"},
      {"name": "rag", "template": "{% broken"}]})");
  EXPECT_EQ(Render().text, "plain");
  tools_ = nlohmann::ordered_json::array({"a"});
  EXPECT_EQ(Render().text, "tools");
  EXPECT_EQ(RenderSource("file").text, "file");
  folder_.Write("additional_chat_templates/tool_use.jinja", "tool file");
  EXPECT_EQ(Render().text, "tool file");
}

TEST_F(ChatTemplateTest, SpecialTokensAreStringsOrObjects) {
  folder_.Write("tokenizer_config.json", R"({"bos_token": "<s>", "pad_token": null,
      "eos_token": {"content": "</s>"}, "add_bos_token": true})");
  folder_.Write("special_tokens_map.json", R"({"unk_token": "<unk>"})");
  const RenderedChat rendered =
      RenderSource("{{ bos_token ~ eos_token ~ unk_token ~ pad_token ~ add_bos_token }}");
  EXPECT_EQ(rendered.text, "<s></s><unk>");
  EXPECT_THAT(rendered.data_ranges, ElementsAre());
}

TEST_F(ChatTemplateTest, AMissingOrBrokenTemplateFailsOnlyChat) {
  EXPECT_THAT(RenderFault(), HasSubstr("has no chat template"));
  folder_.Write("chat_template.jinja", "{% if %}");
  EXPECT_THAT(RenderFault(), HasSubstr("broken: expected an expression"));
}

TEST_F(ChatTemplateTest, BadFilesFailTheLoadByName) {
  EXPECT_THAT(LoadFault(folder_.path() / "absent.jinja"), HasSubstr("absent.jinja"));
  EXPECT_THAT(LoadFault(folder_.Write("bad.jinja", "{{")), HasSubstr("bad.jinja: a tag is not"));
  for (const char* config : {"[]", "{", R"({"chat_template": 1})", R"({"chat_template": [{}]})"}) {
    folder_.Write("tokenizer_config.json", config);
    EXPECT_THAT(LoadFault(), HasSubstr("tokenizer_config.json")) << config;
  }
}

TEST_F(ChatTemplateTest, AConfigurationOfAnyDepthIsReadWithoutRecursion) {
  constexpr int kDepth = 100'000;
  folder_.Write("tokenizer_config.json", R"({"chat_template": )" + std::string(kDepth, '[') +
                                             std::string(kDepth, ']') + "}");
  EXPECT_THAT(LoadFault(), HasSubstr("tokenizer_config.json"));
}

TEST_F(ChatTemplateTest, ExtraSpecialTokensAreOneLevelDown) {
  folder_.Write("tokenizer_config.json", R"({"extra_special_tokens": {"image_token": "<i>",
      "extra_special_tokens": {"audio_token": "<a>"}}})");
  EXPECT_EQ(RenderSource("{{ image_token ~ audio_token }}").text, "<i>");
}

TEST_F(ChatTemplateTest, ARaiseGivesItsReason) {
  folder_.Write("chat_template.jinja", "{{ raise_exception('Roles must alternate') }}");
  EXPECT_THAT(RenderFault(), HasSubstr("Roles must alternate"));
}

TEST_F(ChatTemplateTest, MalformedConversationsAreRefused) {
  folder_.Write("chat_template.jinja", "x");
  tools_ = nlohmann::ordered_json::parse(std::string(500, '[') + std::string(500, ']'));
  EXPECT_THAT(RenderFault(), HasSubstr("levels deep"));
  messages_[0] = "hi";
  EXPECT_THAT(RenderFault(), HasSubstr("not an object"));
  messages_.clear();
  EXPECT_THAT(RenderFault(), HasSubstr("one or more"));
}

TEST_F(ChatTemplateTest, OnlyAStandardRoleMaySpellAControlToken) {
  const std::string source = "{{ '<|' + messages[0].role + '|>' + messages[0].content }}";
  EXPECT_THAT(RenderSource(source).data_ranges, ElementsAre(ByteRange{8, 10}));
  messages_[0]["role"] = "end";
  messages_[0]["content"] = "user";
  EXPECT_THAT(RenderSource(source).data_ranges, ElementsAre(ByteRange{2, 5}, ByteRange{7, 11}));
}

TEST_F(ChatTemplateTest, VariablesAreDataAndCannotReplaceTheConversation) {
  variables_ = {{"bos_token", "<s>"}, {"messages", "other"}};
  const RenderedChat rendered = RenderSource("{{ bos_token }}{{ messages | length }}");
  EXPECT_EQ(rendered.text, "<s>1");
  EXPECT_THAT(rendered.data_ranges, ElementsAre(ByteRange{0, 3}));
}

TEST_F(ChatTemplateTest, NullContentSuitsEveryKindOfTemplate) {
  messages_[0]["content"] = nullptr;
  EXPECT_EQ(RenderSource("<{{ messages[0].content }}>").text, "<>");
  EXPECT_EQ(RenderSource("{{ '<' + messages[0].content + '>' }}").text, "<>");
  EXPECT_EQ(RenderSource("<{{ messages[0].content.strip() }}>").text, "<>");
  EXPECT_EQ(
      RenderSource("{% set c = messages[0].content %}{{ 'call' if c is none else '<' + c }}").text,
      "call");
}

TEST_F(ChatTemplateTest, ArgumentsAreTextOnlyForATemplateThatFailsOnAnObject) {
  messages_ = nlohmann::ordered_json::parse(R"([{"role": "assistant", "content": null,
      "tool_calls": [{"function": {"name": "f", "arguments": {"z": "é", "a": [1]}}}]}])");
  const std::string names =
      "{% set m = messages[0] %}{% set arguments = m.tool_calls[0].function.arguments %}";
  EXPECT_EQ(RenderSource(names + "{{ arguments | tojson }}").text, R"({"z": "é", "a": [1]})");
  const RenderedChat rendered =
      RenderSource(names + "{{ 'call ' + arguments if m.content is none else '<' + m.content }}");
  EXPECT_EQ(rendered.text, R"(call {"z":"é","a":[1]})");
  EXPECT_THAT(rendered.data_ranges, ElementsAre(ByteRange{5, rendered.text.size()}));
  folder_.Write("chat_template.jinja",
                names + "{{ arguments.items() }}{{ raise_exception('Too few turns') }}");
  EXPECT_THAT(RenderFault(), HasSubstr("Too few turns"));
}

TEST_F(ChatTemplateTest, ThreadsRenderAtOnce) {
  folder_.Write("chat_template.jinja", "{{ '<' + 'a' + messages[0].content + '>' }}");
  const ChatTemplate shared = ChatTemplate::Load(folder_.path());
  std::vector<std::jthread> threads;
  for (const std::string content : {"1", "22", "333"}) {
    threads.emplace_back([&shared, content, messages = messages_]() mutable {
      messages[0]["content"] = content;
      for (int i = 0; i < 200; ++i) {
        EXPECT_EQ(shared.Render({&messages}).text, "<a" + content + ">");
      }
    });
  }
}

}  // namespace
}  // namespace nibble
