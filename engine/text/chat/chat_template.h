// A model's chat template: turns a conversation into the prompt that transformers'
// `apply_chat_template` makes of it, and tells which bytes of that prompt the caller supplied.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "engine/base/byte_range.h"

namespace nibble {

struct TemplateFiles;

// What a template is given. The pointers are borrowed for the length of the call.
struct ChatInput {
  const nlohmann::ordered_json* messages = nullptr;   // An array of objects.
  const nlohmann::ordered_json* tools = nullptr;      // An array, or absent.
  const nlohmann::ordered_json* variables = nullptr;  // An object of more variables, or absent.
  bool add_generation_prompt = true;
};

struct RenderedChat {
  // It holds the BOS token if the model wants one, so the tokenizer must add none.
  std::string text;
  // The bytes that came from the strings of messages, tools or variables, in ascending order. No
  // control token may overlap one. A standard role ("user") counts as the template's own text,
  // since some templates spell a control token with it.
  std::vector<ByteRange> data_ranges;
};

// Immutable once loaded: copies are cheap, and any number of threads may render at once.
class ChatTemplate {
 public:
  // Reads the template and the special tokens of the model in `folder`. If `override_file` is not
  // empty, it is the template instead. A model whose own template is absent or does not parse still
  // loads, for it can serve raw completions: `Render` then says what is wrong. Any other fault
  // throws Error(kBadModel).
  static ChatTemplate Load(const std::filesystem::path& folder,
                           const std::filesystem::path& override_file = {});
  // The same, of templates and tokens that have been read already.
  static ChatTemplate Compile(TemplateFiles files, const std::filesystem::path& override_file);

  // Throws Error(kInvalidArgument) if there is no template, or if it raises, fails on this input or
  // exceeds a limit on its work.
  RenderedChat Render(const ChatInput& input) const;

 private:
  struct Contents;

  explicit ChatTemplate(std::shared_ptr<const Contents> contents);

  std::shared_ptr<const Contents> contents_;
};

}  // namespace nibble
