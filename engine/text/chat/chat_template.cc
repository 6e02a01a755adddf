#include "engine/text/chat/chat_template.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "engine/base/error.h"
#include "engine/base/files.h"
#include "engine/text/chat/template_files.h"
#include "engine/text/chat/variables.h"
#include "engine/text/jinja/template.h"

namespace nibble {
namespace {

// Some templates test a null content for None or add it to a string, though transformers drops it,
// and some add a call's arguments to a string. Where transformers has an answer it is ours; where
// it fails, the template is shown the messages in other styles.
jinja::Text RenderConversation(const jinja::Template& parsed, const ChatInput& input,
                               const std::map<std::string, std::string>& special_tokens) {
  std::string reason;
  for (const MessageStyle& style : StylesToTry(input)) {
    try {
      return parsed.Render(MakeTemplateVariables(input, special_tokens, style));
    } catch (const Error& error) {
      // A template that wants an object would fail on the text, and hide its real complaint.
      if (!style.arguments_as_text) reason = error.what();
    }
  }
  throw Error(ErrorKind::kInvalidArgument, "the chat template failed: " + reason, "messages");
}

}  // namespace

struct ChatTemplate::Contents {
  // A template, or why it does not parse.
  struct Entry {
    std::optional<jinja::Template> parsed;
    std::string fault;
  };

  const jinja::Template& Choose(bool has_tools) const {
    auto chosen = templates.find(has_tools ? "tool_use" : "default");
    if (chosen == templates.end()) chosen = templates.find("default");
    const std::string advice = "; use raw completions, or serve it with --chat-template FILE";
    if (chosen == templates.end()) jinja::Fail("this model has no chat template", advice);
    const Entry& entry = chosen->second;
    if (!entry.parsed) jinja::Fail("this model's chat template is broken: ", entry.fault, advice);
    return *entry.parsed;
  }

  std::map<std::string, Entry> templates;
  std::map<std::string, std::string> special_tokens;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Contents> contents)
    : contents_(std::move(contents)) {}

ChatTemplate ChatTemplate::Load(const std::filesystem::path& folder,
                                const std::filesystem::path& override_file) {
  return Compile(ReadTemplateFiles(folder), override_file);
}

ChatTemplate ChatTemplate::Compile(TemplateFiles files,
                                   const std::filesystem::path& override_file) {
  if (!override_file.empty()) files.sources = {{"default", ReadTextFile(override_file)}};
  auto contents = std::make_shared<Contents>();
  contents->special_tokens = std::move(files.special_tokens);
  for (const auto& [name, source] : files.sources) {
    Contents::Entry& entry = contents->templates[name];
    try {
      entry.parsed.emplace(source);
    } catch (const Error& error) {
      entry.fault = error.what();
      if (override_file.empty()) continue;
      throw Error(ErrorKind::kBadModel, override_file.string() + ": " + entry.fault);
    }
  }
  return ChatTemplate(std::move(contents));
}

RenderedChat ChatTemplate::Render(const ChatInput& input) const {
  if (input.messages == nullptr || !input.messages->is_array() || input.messages->empty()) {
    throw Error(ErrorKind::kInvalidArgument, "messages must be a list of one or more", "messages");
  }
  const bool has_tools = input.tools != nullptr && !input.tools->is_null();
  const jinja::Text text =
      RenderConversation(contents_->Choose(has_tools), input, contents_->special_tokens);
  RenderedChat rendered{std::string(text.view())};
  for (const jinja::Run& run : text.Runs()) {
    if (run.origin == jinja::Origin::kData) rendered.data_ranges.push_back({run.begin, run.end});
  }
  return rendered;
}

}  // namespace nibble
