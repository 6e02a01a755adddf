#include "server/service/callable_tools.h"

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/service/json.h"
#include "server/service/validate.h"

namespace nibble {
namespace {

using nlohmann::ordered_json;

// Null if it is absent.
const ordered_json& MemberOf(const ordered_json& object, const char* key) {
  static const ordered_json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

// Templates print a name between quotes as it is, so it must need no escape.
std::string ToolNameOf(const ordered_json& function, const std::string& field) {
  const ordered_json& value = MemberOf(function, "name");
  std::string name = value.is_string() ? value.get<std::string>() : "";
  const auto needs_escape = [](uint8_t byte) { return byte < ' ' || byte == '"' || byte == '\\'; };
  if (name.empty() || name.size() > kMaxToolNameBytes ||
      std::any_of(name.begin(), name.end(), needs_escape)) {
    RefuseField(field, "must be a string of 1 to " + std::to_string(kMaxToolNameBytes) +
                           " bytes, without quotes, backslashes or control characters");
  }
  return name;
}

// Arguments are an object whatever a schema forgets to say.
std::string ArgumentsSchemaOf(ordered_json schema, bool strict, const std::string& field) {
  if (schema.is_null()) return R"({"type":"object","additionalProperties":false})";
  if (!schema.is_object()) RefuseField(field, "must be a JSON schema");
  ordered_json& type = schema["type"];
  if (strict && !type.is_null() && type != "object") RefuseField(field, "must describe an object");
  type = "object";
  return schema.dump();
}

// As in transformers, a tool may also be a bare function.
CallableTool ReadTool(const ordered_json& tool, std::string field) {
  if (!tool.is_object()) RefuseField(field, "must be an object");
  if (const ordered_json& type = MemberOf(tool, "type"); !type.is_null() && type != "function") {
    RefuseField(field + ".type", "must be \"function\": no other kind of tool is supported");
  }
  const bool is_bare = tool.contains("name") && MemberOf(tool, "function").is_null();
  const ordered_json& function = is_bare ? tool : MemberOf(tool, "function");
  if (!is_bare) field += ".function";
  const ordered_json& strict = MemberOf(function, "strict");
  if (!strict.is_null() && !strict.is_boolean()) {
    RefuseField(field + ".strict", "must be true or false");
  }
  CallableTool result{.name = ToolNameOf(function, field + ".name"),
                      .strict = strict == true,
                      .field = field + ".parameters"};
  result.schema = ArgumentsSchemaOf(MemberOf(function, "parameters"), result.strict, result.field);
  return result;
}

void KeepNamed(const std::vector<std::string>& names, std::vector<CallableTool>& tools) {
  const std::set<std::string> wanted(names.begin(), names.end());
  std::erase_if(tools, [&](const CallableTool& tool) { return !wanted.contains(tool.name); });
  std::set<std::string> missing = wanted;
  for (const CallableTool& tool : tools) missing.erase(tool.name);
  if (missing.empty()) return;
  RefuseField("tool_choice", "names `" + missing.begin()->substr(0, kMaxToolNameBytes) +
                                 "`, which is not among `tools`");
}

}  // namespace

std::vector<CallableTool> CallableTools(const Conversation& conversation) {
  const ordered_json given = ParseClientArray(conversation.tools, "tools");
  if (given.size() > kMaxTools) {
    RefuseField("tools", "has " + std::to_string(given.size()) + " tools; the limit is " +
                             std::to_string(kMaxTools));
  }
  std::vector<CallableTool> tools;
  tools.reserve(given.size());
  for (const ordered_json& tool : given) {
    tools.push_back(ReadTool(tool, "tools[" + std::to_string(tools.size()) + "]"));
  }
  const ToolChoice& choice = conversation.tool_choice;
  if (choice.mode == ToolChoice::Mode::kNone) return {};
  if (!choice.names.empty()) KeepNamed(choice.names, tools);
  if (choice.mode == ToolChoice::Mode::kRequired && tools.empty()) {
    RefuseField("tool_choice", "requires a call, but there are no `tools`");
  }
  return tools;
}

}  // namespace nibble
