#include "engine/training/transcript.h"

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/ordered_json.h"

namespace nibble::training {
namespace {

using nlohmann::ordered_json;

// A value in a row, with the way to it for errors. Null and absent are the same.
class RowValue {
 public:
  RowValue(const ordered_json* value, std::string path) : value_(value), path_(std::move(path)) {}

  explicit operator bool() const { return value_ != nullptr && !value_->is_null(); }
  const ordered_json& json() const { return *value_; }
  bool IsText() const { return *this && value_->is_string(); }
  bool IsList() const { return *this && value_->is_array(); }

  [[noreturn]] void Refuse(const std::string& problem) const {
    throw Error(ErrorKind::kInvalidArgument, "`" + path_ + "` " + problem);
  }

  RowValue operator[](const char* key) const {
    if (!*this || !value_->is_object()) Refuse("must be an object");
    const auto found = value_->find(key);
    return {found == value_->end() ? nullptr : &*found, path_.empty() ? key : path_ + "." + key};
  }

  // The first of these keys that has a value, or else the first.
  RowValue AnyOf(std::initializer_list<const char*> keys) const {
    for (const char* key : keys) {
      if (RowValue value = (*this)[key]) return value;
    }
    return (*this)[*keys.begin()];
  }

  std::string Text() const {
    if (!IsText()) Refuse(*this ? "must be a string" : "is missing");
    return value_->get<std::string>();
  }
  std::string TextOrEmpty() const { return *this ? Text() : ""; }

  std::vector<RowValue> Elements() const {
    if (*this && !IsList()) Refuse("must be an array");
    std::vector<RowValue> elements;
    for (size_t i = 0; *this && i < value_->size(); ++i) {
      elements.emplace_back(&(*value_)[i], path_ + "[" + std::to_string(i) + "]");
    }
    return elements;
  }

  // Data sets often keep JSON in a string. `storage` then holds what it spells.
  RowValue Unquoted(ordered_json& storage) const {
    if (!IsText()) return *this;
    if (const std::string text = Text(); !text.empty()) {
      if (const auto fault = ParseOrderedJson(text, storage)) Refuse(fault->problem);
    }
    return {&storage, path_};
  }

 private:
  const ordered_json* value_;
  std::string path_;
};

std::string ReadRole(const RowValue& value) {
  // OpenAI's names, and ShareGPT's.
  constexpr std::pair<std::string_view, const char*> kRoles[] = {
      {"system", "system"}, {"developer", "system"},    {"user", "user"},
      {"human", "user"},    {"assistant", "assistant"}, {"gpt", "assistant"},
      {"tool", "tool"},     {"observation", "tool"},    {"function_call", "function_call"}};
  std::string name = value.Text();
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  for (const auto& [spelling, role] : kRoles) {
    if (name == spelling) return role;
  }
  value.Refuse("must be system, developer, user, assistant or tool, or ShareGPT's human or gpt" +
               (name.size() <= 32 ? ", not " + value.json().dump() : ""));
}

// Parts are joined by line ends, as in a request.
std::string ReadContent(const RowValue& content) {
  if (!content.IsList()) return content.Text();
  std::string text;
  const char* separator = "";
  for (const RowValue& part : content.Elements()) {
    const std::string type = part["type"].Text();
    if (type != "text" && type != "refusal") {
      part["type"].Refuse("must be \"text\": images, audio and files are not supported");
    }
    text.append(std::exchange(separator, "\n")).append(part[type.c_str()].Text());
  }
  return text;
}

ordered_json ReadCall(const RowValue& call) {
  const RowValue function = call["function"] ? call["function"] : call;
  ordered_json storage;
  const RowValue arguments = function["arguments"].Unquoted(storage);
  if (arguments && !arguments.json().is_object()) arguments.Refuse("must be a JSON object");
  ordered_json result;
  if (const std::string id = call["id"].TextOrEmpty(); !id.empty()) result["id"] = id;
  result["type"] = "function";
  result["function"]["name"] = function["name"].Text();
  result["function"]["arguments"] = arguments ? arguments.json() : ordered_json::object();
  return result;
}

ordered_json ReadCalls(const RowValue& given) {
  ordered_json storage;
  const RowValue value = given.Unquoted(storage);
  if (value && !value.IsList()) return ordered_json::array({ReadCall(value)});
  ordered_json calls = ordered_json::array();
  for (const RowValue& call : value.Elements()) calls.push_back(ReadCall(call));
  return calls;
}

bool ReadWeight(const RowValue& weight) {
  if (!weight || weight.json() == 1 || weight.json() == true) return true;
  if (weight.json() == 0 || weight.json() == false) return false;
  weight.Refuse("must be 0 or 1");
}

// A template tests whether a key is there, so what is empty is left out.
void SetIfGiven(ordered_json& message, const char* key, const RowValue& value) {
  if (std::string text = value.TextOrEmpty(); !text.empty()) message[key] = std::move(text);
}

ordered_json ReadMessage(const RowValue& given, bool may_be_learned) {
  if (const RowValue old = given["function_call"]) old.Refuse("is not supported: use `tool_calls`");
  const std::string role = ReadRole(given.AnyOf({"role", "from"}));
  const RowValue content = given.AnyOf({"content", "value"});
  const bool content_is_calls = role == "function_call";
  const bool is_assistant = content_is_calls || role == "assistant";
  ordered_json message = {{"role", is_assistant ? "assistant" : role}};
  ordered_json calls = ReadCalls(content_is_calls ? content : given["tool_calls"]);
  if (!calls.empty() && !is_assistant) given["tool_calls"].Refuse("is for the assistant alone");

  if (calls.empty() || (content && !content_is_calls)) message["content"] = ReadContent(content);
  SetIfGiven(message, "name", given["name"]);
  SetIfGiven(message, "reasoning_content", given.AnyOf({"reasoning_content", "reasoning"}));
  SetIfGiven(message, "tool_call_id", given["tool_call_id"]);
  if (!calls.empty()) message["tool_calls"] = std::move(calls);
  if (is_assistant) message["weight"] = ReadWeight(given["weight"]) && may_be_learned;
  return message;
}

void AddMessages(const RowValue& list, bool may_be_learned, ordered_json& messages) {
  if (!list) list.Refuse("is missing");
  if (list.IsList() && messages.size() + list.json().size() > kMaxRowMessages) {
    list.Refuse("has more than " + std::to_string(kMaxRowMessages) + " messages");
  }
  for (const RowValue& message : list.Elements()) {
    messages.push_back(ReadMessage(message, may_be_learned));
  }
}

void AddText(const std::string& role, const std::string& text, ordered_json& messages) {
  messages.push_back({{"role", role}, {"content", text}});
  if (role == "assistant") messages.back()["weight"] = true;
}

// A string, or a list of messages.
void AddSide(const RowValue& side, const std::string& role, ordered_json& messages) {
  if (!side.IsList()) return AddText(role, side.Text(), messages);
  AddMessages(side, /*may_be_learned=*/role == "assistant", messages);
}

ordered_json ReadRowMessages(const RowValue& row) {
  ordered_json messages = ordered_json::array();
  if (const RowValue list = row.AnyOf({"messages", "conversations"})) {
    AddMessages(list, /*may_be_learned=*/true, messages);
  } else if (row["instruction"]) {  // Alpaca's layout.
    const std::string input = row["input"].TextOrEmpty();
    AddText("user", row["instruction"].Text() + (input.empty() ? "" : "\n\n") + input, messages);
    AddText("assistant", row["output"].Text(), messages);
  } else if (row["prompt"]) {
    AddSide(row["prompt"], "user", messages);
    AddSide(row["completion"], "assistant", messages);
  } else {
    throw Error(ErrorKind::kInvalidArgument,
                "the row needs `messages`, `conversations`, `prompt` and `completion`, or "
                "`instruction` and `output`");
  }
  const std::string system = row["system"].TextOrEmpty();
  if (!system.empty() && !messages.empty() && messages.front()["role"] != "system") {
    messages.insert(messages.begin(), ordered_json{{"role", "system"}, {"content", system}});
  }
  return messages;
}

ordered_json ReadRowTools(const RowValue& row) {
  if (const RowValue old = row["functions"]) old.Refuse("is not supported: use `tools`");
  ordered_json storage;
  ordered_json tools = ordered_json::array();
  for (const RowValue& tool : row["tools"].Unquoted(storage).Elements()) {
    const bool is_bare = !tool["function"];
    const RowValue name = is_bare ? tool["name"] : tool["function"]["name"];
    if (name.Text().empty()) name.Refuse("must not be empty");
    tools.push_back(is_bare ? ordered_json{{"type", "function"}, {"function", tool.json()}}
                            : tool.json());
  }
  return tools;
}

}  // namespace

Transcript ReadTranscript(const ordered_json& row) {
  const RowValue root(&row, "");
  Transcript transcript;
  transcript.messages = ReadRowMessages(root);
  transcript.tools = ReadRowTools(root);
  if (const RowValue variables = root["chat_template_kwargs"]) {
    if (!variables.json().is_object()) variables.Refuse("must be an object");
    transcript.variables = variables.json();
  }
  return transcript;
}

}  // namespace nibble::training
