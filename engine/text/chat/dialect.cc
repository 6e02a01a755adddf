#include "engine/text/chat/dialect.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "engine/base/error.h"

namespace nibble {
namespace {

using nlohmann::ordered_json;

// Every value that a probe looks for starts with "zq", so no template's own text holds one.
constexpr const char* kProbeTools = R"([{"type": "function", "function": {
    "name": "zqtool", "description": "zqpurpose", "parameters": {"type": "object",
    "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}}}])";
constexpr const char* kProbeBareTools = R"([{"type": "function", "function": {"name": "zqtool"}}])";

ordered_json ProbeTurn(const char* role, const char* content) {
  return {{"role", role}, {"content", content}};
}

// A question, a turn of calls, and their results.
ordered_json ProbeExchange(int num_calls) {
  ordered_json messages = {ProbeTurn("user", "Hi"), {{"role", "assistant"}}};
  for (int i = 0; i < num_calls; ++i) {
    const std::string id = "zqzqzqzq" + std::to_string(i);
    const ordered_json arguments = {{"a", "zqargument" + std::to_string(i)}};
    messages[1]["tool_calls"].push_back(
        {{"id", id},
         {"type", "function"},
         {"function", {{"name", "zqtool"}, {"arguments", arguments}}}});
    messages.push_back({{"role", "tool"}, {"tool_call_id", id}, {"content", "zqresult"}});
  }
  return messages;
}

class TemplateProbe {
 public:
  TemplateProbe(const ChatTemplate& chat_template, const char* tools)
      : template_(chat_template),
        tools_(tools != nullptr ? ordered_json::parse(tools) : ordered_json()) {}

  // Empty if the template fails.
  std::string Render(const ordered_json& messages) const {
    try {
      return template_.Render({.messages = &messages, .tools = &tools_}).text;
    } catch (const Error&) {
      return {};
    }
  }

 private:
  const ChatTemplate& template_;
  ordered_json tools_;
};

bool Holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

void ProbeTools(const ChatTemplate& chat_template, Dialect& dialect) {
  const TemplateProbe probe(chat_template, kProbeTools);
  const ordered_json question = ordered_json::array({ProbeTurn("user", "Hi")});
  const std::string asked = probe.Render(question);
  if (!Holds(asked, "zqtool")) {
    ordered_json messages = {ProbeTurn("system", ""), question[0]};
    messages[0]["tools"] = "zqtool";
    if (!Holds(probe.Render(messages), "<|tool|>zqtool")) return;
    dialect.tools = Dialect::Tools::kInSystemMessage;
    dialect.calls = kPhiCalls;
    return;
  }
  dialect.tools = Dialect::Tools::kVariable;
  dialect.needs_whole_tools =
      TemplateProbe(chat_template, kProbeBareTools).Render(question).empty();
  const std::string text = asked + probe.Render(ProbeExchange(1));
  if (Holds(text, kMistralCalls.open)) {
    dialect.calls = kMistralCalls;
  } else if (Holds(text, R"({"name": "zqtool", "parameters": {"a")")) {
    dialect.calls = kLlamaCalls;
  } else {
    dialect.calls = kHermesCalls;
    dialect.calls_are_guessed = !Holds(text, kHermesCalls.open);
  }
}

// Such a template opens the tag itself, prints a turn's reasoning, or cuts it out of the content.
bool ProbeThinking(const TemplateProbe& probe) {
  ordered_json messages = {ProbeTurn("user", "Hi"), ProbeTurn("assistant", "Hello")};
  messages[1]["reasoning_content"] = "Hm";
  if (Holds(probe.Render(messages), kThinkOpen)) return true;
  messages[1] = ProbeTurn("assistant", "<think>zqthought</think>zqanswer");
  messages.push_back(ProbeTurn("user", "So?"));
  const std::string text = probe.Render(messages);
  return Holds(text, "zqanswer") && !Holds(text, "zqthought");
}

}  // namespace

Dialect ProbeDialect(const ChatTemplate& chat_template, bool has_tools) {
  Dialect dialect;
  ProbeTools(chat_template, dialect);
  const TemplateProbe probe(chat_template, has_tools ? kProbeTools : nullptr);

  // Under the fallback prompt, earlier calls must look like those that it asks for.
  if (!has_tools || dialect.tools != Dialect::Tools::kNowhere) {
    const std::string exchange = probe.Render(ProbeExchange(1));
    dialect.prints_calls = Holds(exchange, "zqargument0") && Holds(exchange, "zqresult");
    dialect.prints_parallel_calls = Holds(probe.Render(ProbeExchange(2)), "zqargument1");
  }

  ordered_json messages = {ProbeTurn("system", "zqfirst"), ProbeTurn("user", "Hi")};
  dialect.prints_system = Holds(probe.Render(messages), "zqfirst");
  messages.push_back(ProbeTurn("assistant", "Hello"));
  messages.push_back(ProbeTurn("system", "zqlater"));
  messages.push_back(ProbeTurn("user", "So?"));
  const std::string text = probe.Render(messages);
  dialect.prints_later_systems = Holds(text, "zqfirst") && Holds(text, "zqlater");
  dialect.thinks = ProbeThinking(probe);
  return dialect;
}

}  // namespace nibble
