#include "server/http/openai_constraints.h"

#include <string>

namespace nibble::http {
namespace {

ToolChoice::Mode ParseCallMode(const Field& field) {
  if (!field || field.Equals(R"("auto")")) return ToolChoice::Mode::kAuto;
  if (field.Equals(R"("none")")) return ToolChoice::Mode::kNone;
  if (field.Equals(R"("required")")) return ToolChoice::Mode::kRequired;
  field.Refuse(R"(must be "auto", "none", "required" or an object that names a function)");
}

ToolChoice ParseAllowedTools(const Field& allowed) {
  ToolChoice choice{.mode = ParseCallMode(allowed["mode"])};
  for (const Field& tool : allowed["tools"].Elements()) {
    choice.names.push_back(tool["function"]["name"].String());
  }
  if (choice.names.empty()) allowed["tools"].Refuse("must name at least one tool");
  return choice;
}

// A request may have one format, under any of its names.
void SetFormat(OutputFormat::Kind kind, const Field& field, OutputFormat& format) {
  if (!field) return;
  if (format.kind != OutputFormat::Kind::kText) {
    field.Refuse("cannot go with `" + format.field + "`");
  }
  format = {.kind = kind, .field = field.name()};
  if (kind == OutputFormat::Kind::kRegex) format.source = field.String();
  if (kind == OutputFormat::Kind::kJsonSchema) {
    format.source = field.IsString() ? field.String() : field.Dump();
  }
  if (kind == OutputFormat::Kind::kChoice) {
    for (const Field& text : field.Elements()) format.choices.push_back(text.String());
  }
}

void ParseResponseFormat(const Field& field, OutputFormat& format) {
  if (!field) return;
  const std::string type = field["type"].String();
  if (type == "json_object") {
    SetFormat(OutputFormat::Kind::kJsonObject, field, format);
  } else if (type == "json_schema") {
    const Field schema = field["json_schema"]["schema"];
    if (!schema) schema.Refuse("is missing: it must be a JSON schema");
    SetFormat(OutputFormat::Kind::kJsonSchema, schema, format);
  } else if (type != "text") {
    field["type"].Refuse(R"(must be "text", "json_object" or "json_schema")");
  }
}

void ParseStructuredOutputs(const Field& field, OutputFormat& format) {
  for (const char* key : {"grammar", "structural_tag", "whitespace_pattern"}) {
    if (field[key]) field[key].Refuse("is not supported: use `json`, `regex` or `choice`");
  }
  for (const char* key : {"disable_any_whitespace", "disable_additional_properties"}) {
    if (field[key] && field[key].Bool()) field[key].Refuse("is not supported: leave it out");
  }
  // Else a misspelt key would leave the reply free.
  if (field && !field["json"] && !field["regex"] && !field["choice"] && !field["json_object"]) {
    field.Refuse("needs `json`, `regex`, `choice` or `json_object`");
  }
  SetFormat(OutputFormat::Kind::kJsonSchema, field["json"], format);
  SetFormat(OutputFormat::Kind::kRegex, field["regex"], format);
  SetFormat(OutputFormat::Kind::kChoice, field["choice"], format);
  if (const Field any = field["json_object"]; any && any.Bool()) {
    SetFormat(OutputFormat::Kind::kJsonObject, any, format);
  }
}

}  // namespace

ToolChoice ParseOpenAiToolChoice(const Field& body) {
  const Field field = body["tool_choice"];
  ToolChoice choice;
  if (!field.IsObject()) {
    choice.mode = ParseCallMode(field);
  } else if (field["type"].Equals(R"("allowed_tools")")) {
    choice = ParseAllowedTools(field["allowed_tools"]);
  } else {
    choice = ToolChoice::Named(field["function"]["name"].String());
  }
  if (const Field parallel = body["parallel_tool_calls"]; parallel && !parallel.Bool()) {
    choice.parallel = false;
  }
  return choice;
}

OutputFormat ParseOpenAiFormat(const Field& body) {
  OutputFormat format;
  ParseResponseFormat(body["response_format"], format);
  ParseStructuredOutputs(body["structured_outputs"], format);
  // vLLM's older names.
  SetFormat(OutputFormat::Kind::kJsonSchema, body["guided_json"], format);
  SetFormat(OutputFormat::Kind::kRegex, body["guided_regex"], format);
  SetFormat(OutputFormat::Kind::kChoice, body["guided_choice"], format);
  return format;
}

}  // namespace nibble::http
