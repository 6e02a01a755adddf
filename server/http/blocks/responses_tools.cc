#include "server/http/blocks/responses_tools.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "server/http/blocks/block_request.h"
#include "server/http/json_text.h"

namespace nibble::http {
namespace {

constexpr char kCustomToolParameters[] =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})";

// OpenAI's servers run these. Agents offer them unasked, and work without them. A type may go on
// with a version.
bool IsHostedTool(const std::string& type) {
  constexpr const char* kHosted[] = {"web_search",       "file_search",      "tool_search",
                                     "code_interpreter", "image_generation", "mcp"};
  return std::any_of(std::begin(kHosted), std::end(kHosted),
                     [&type](const char* stem) { return type.starts_with(stem); });
}

std::string Qualify(const std::string& name_space, const std::string& name) {
  return name_space.empty() || name_space.ends_with("__") ? name_space + name
                                                          : name_space + "__" + name;
}

struct FlatTools {
  std::vector<Tool> functions;
  ClientTools names;

  void Add(const Field& entry, const std::string& name_space) {
    const std::string type = entry["type"].String();
    if (type != "function" && type != "custom") {
      entry["type"].Refuse("must be function, custom or namespace");
    }
    const ClientTool known{entry["name"].String(), name_space, type == "custom"};
    Tool tool{.name = Qualify(name_space, known.name),
              .parameters = known.custom ? kCustomToolParameters : entry["parameters"].Dump()};
    entry["description"].Read(tool.description);
    entry["strict"].Read(tool.strict);
    if (const Field grammar = entry["format"]["definition"]) {
      AppendParagraph(tool.description, "`input` must follow this grammar:\n" + grammar.String());
    }
    if (!names.emplace(tool.name, known).second) entry["name"].Refuse("is another tool's too");
    functions.push_back(std::move(tool));
  }
};

ToolChoice::Mode ParseResponsesMode(const Field& field) {
  if (field.String() == "auto") return ToolChoice::Mode::kAuto;
  if (field.String() == "none") return ToolChoice::Mode::kNone;
  if (field.String() != "required") field.Refuse("must be auto, none or required");
  return ToolChoice::Mode::kRequired;
}

ToolChoice ParseResponsesToolChoice(const Field& field) {
  if (!field) return {};
  if (field.IsString()) return {.mode = ParseResponsesMode(field)};
  const std::string type = field["type"].String();
  if (type == "function" || type == "custom") return ToolChoice::Named(FunctionNameOf(field));
  if (type != "allowed_tools") field["type"].Refuse("must be function, custom or allowed_tools");
  ToolChoice choice{.mode = ParseResponsesMode(field["mode"])};
  for (const Field& tool : field["tools"].Elements()) {
    if (!IsHostedTool(tool["type"].String())) choice.names.push_back(FunctionNameOf(tool));
  }
  if (!choice.names.empty()) return choice;
  if (choice.mode == ToolChoice::Mode::kRequired) field["tools"].Refuse("must name a function");
  return {.mode = ToolChoice::Mode::kNone};
}

}  // namespace

ClientTools ParseResponsesTools(const Field& body, Conversation& conversation) {
  FlatTools tools;
  for (const Field& entry : body["tools"].Elements()) {
    const std::string type = entry["type"].String();
    if (type == "namespace") {
      for (const Field& member : entry["tools"].Elements()) {
        tools.Add(member, entry["name"].String());
      }
    } else if (!IsHostedTool(type)) {
      tools.Add(entry, "");
    }
  }
  if (!tools.functions.empty()) conversation.tools = ToolsJson(tools.functions);
  conversation.tool_choice = ParseResponsesToolChoice(body["tool_choice"]);
  bool parallel = true;
  body["parallel_tool_calls"].Read(parallel);
  if (!parallel) conversation.tool_choice.parallel = false;
  return std::move(tools.names);
}

std::string FunctionNameOf(const Field& object) {
  std::string name_space;
  object["namespace"].Read(name_space);
  return Qualify(name_space, object["name"].String());
}

std::string ArgumentsOfCustomInput(const std::string& input) {
  std::string arguments;
  JsonText(arguments).Raw(R"({"input":)").String(input).Raw("}");
  return arguments;
}

std::string CustomInputOf(const std::string& arguments) {
  const auto json = nlohmann::ordered_json::parse(arguments, nullptr, /*allow_exceptions=*/false);
  const auto input = json.find("input");
  return input != json.end() && input->is_string() ? input->get<std::string>() : "";
}

}  // namespace nibble::http
