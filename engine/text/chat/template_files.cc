#include "engine/text/chat/template_files.h"

#include <nlohmann/json.hpp>

#include "engine/base/error.h"
#include "engine/base/files.h"

namespace nibble {
namespace {

using TextsByName = std::map<std::string, std::string>;

nlohmann::json ReadOptionalObject(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) return nlohmann::json::object();
  nlohmann::json object = ReadJsonFile(path);
  if (!object.is_object()) throw Error(ErrorKind::kBadModel, path.string() + " is no JSON object");
  return object;
}

bool HasString(const nlohmann::json& object, const char* key) {
  return object.contains(key) && object[key].is_string();
}

// A token is written as a string, or as an object with a "content".
void CollectToken(const std::string& name, const nlohmann::json& value, TextsByName& tokens) {
  if (!name.ends_with("_token")) return;
  if (value.is_string()) tokens[name] = value.get<std::string>();
  if (HasString(value, "content")) tokens[name] = value["content"].get<std::string>();
}

void CollectSpecialTokens(const nlohmann::json& settings, TextsByName& tokens) {
  for (const auto& [name, value] : settings.items()) {
    CollectToken(name, value, tokens);
    if (name != "extra_special_tokens" || !value.is_object()) continue;
    for (const auto& extra : value.items()) CollectToken(extra.key(), extra.value(), tokens);
  }
}

TextsByName TemplatesInFiles(const std::filesystem::path& folder) {
  TextsByName sources;
  for (const auto& [name, file] : {std::pair{"default", "chat_template.jinja"},
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (std::filesystem::exists(folder / file)) sources[name] = ReadTextFile(folder / file);
  }
  return sources;
}

TextsByName TemplatesInConfig(const nlohmann::json& config, const std::filesystem::path& path) {
  if (!config.contains("chat_template")) return {};
  const nlohmann::json& entry = config["chat_template"];  // A copy would recurse to any depth.
  if (entry.is_string()) return {{"default", entry.get<std::string>()}};
  TextsByName sources;
  for (const auto& [key, item] : entry.items()) {
    if (entry.is_object() && item.is_string()) {
      sources[key] = item.get<std::string>();
    } else if (HasString(item, "name") && HasString(item, "template")) {
      sources[item["name"].get<std::string>()] = item["template"].get<std::string>();
    } else {
      throw Error(ErrorKind::kBadModel,
                  path.string() + ": chat_template must be a string or a list of named templates");
    }
  }
  return sources;
}

}  // namespace

TemplateFiles ReadTemplateFiles(const std::filesystem::path& folder) {
  const std::filesystem::path config_path = folder / "tokenizer_config.json";
  const nlohmann::json config = ReadOptionalObject(config_path);
  TemplateFiles files;
  files.sources = TemplatesInFiles(folder);
  if (files.sources.empty()) files.sources = TemplatesInConfig(config, config_path);
  CollectSpecialTokens(config, files.special_tokens);
  // A configuration from before "added_tokens_decoder" leaves the last word to a file of its own.
  if (!config.contains("added_tokens_decoder")) {
    CollectSpecialTokens(ReadOptionalObject(folder / "special_tokens_map.json"),
                         files.special_tokens);
  }
  return files;
}

}  // namespace nibble
