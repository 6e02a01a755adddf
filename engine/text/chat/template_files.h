// Finds a model's chat templates and special tokens in its folder, where transformers looks.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace nibble {

struct TemplateFiles {
  // Jinja sources by name. "default" is for any conversation, "tool_use" for those with tools.
  std::map<std::string, std::string> sources;
  // Such as "bos_token" -> "<s>".
  std::map<std::string, std::string> special_tokens;
};

// Files that are absent are passed over; a malformed one throws Error(kBadModel).
TemplateFiles ReadTemplateFiles(const std::filesystem::path& folder);

}  // namespace nibble
