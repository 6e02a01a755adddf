#include "engine/checkpoint/json_node.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/files.h"

namespace nibble {
namespace {

// Each item of a list holds a copy of its place, so a key of any length would make that quadratic.
std::string KeyForMessages(const std::string& key) {
  constexpr size_t kMaxBytes = 200;
  if (key.size() <= kMaxBytes) return key;
  size_t size = kMaxBytes;
  while (size > 0 && (key[size] & 0xC0) == 0x80) --size;  // To the start of a character.
  return key.substr(0, size) + "...";
}

}  // namespace

JsonNode::JsonNode(std::shared_ptr<const nlohmann::json> value, std::string origin,
                   std::string place)
    : value_(std::move(value)), origin_(std::move(origin)), place_(std::move(place)) {}

JsonNode JsonNode::ReadFile(const std::filesystem::path& path) {
  return Parse(ReadTextFile(path), path);
}

JsonNode JsonNode::ReadOptionalFile(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored) ? ReadFile(path) : JsonNode(nullptr, path, "");
}

JsonNode JsonNode::Parse(const std::string& text, std::string origin) {
  std::shared_ptr<const nlohmann::json> document;
  try {
    document = std::make_shared<const nlohmann::json>(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception& error) {
    throw Error(ErrorKind::kBadModel, origin + " is not valid JSON: " + error.what());
  }
  return Of(std::move(document), std::move(origin));
}

JsonNode JsonNode::Of(std::shared_ptr<const nlohmann::json> document, std::string origin) {
  return {std::move(document), std::move(origin), ""};
}

JsonNode JsonNode::operator[](const std::string& key) const {
  JsonNode member(nullptr, origin_, (place_.empty() ? "" : place_ + ".") + KeyForMessages(key));
  if (!present()) return member;
  if (!value_->is_object()) RefuseType("an object");
  if (const auto found = value_->find(key); found != value_->end()) {
    member.value_ = {value_, &*found};
  }
  return member;
}

bool JsonNode::present() const { return !missing() && !value_->is_null(); }
bool JsonNode::is_list() const { return present() && value_->is_array(); }
bool JsonNode::is_number() const { return present() && value_->is_number(); }
bool JsonNode::is_string() const { return present() && value_->is_string(); }

int64_t JsonNode::Integer(int64_t min, int64_t max) const {
  if (present() && value_->is_number_integer()) {
    const auto number = value_->get<int64_t>();
    const bool wrapped = number < 0 && value_->is_number_unsigned();
    if (!wrapped && number >= min && number <= max) return number;
  }
  RefuseType("an integer from " + std::to_string(min) + " to " + std::to_string(max));
}

double JsonNode::Number() const {
  if (!is_number()) RefuseType("a number");
  return value_->get<double>();
}

double JsonNode::Positive() const {
  if (present() && value_->is_number()) {
    const auto number = value_->get<double>();
    using Float = std::numeric_limits<float>;
    if (number >= Float::min() && number <= Float::max()) return number;
  }
  RefuseType("a positive number");
}

bool JsonNode::Bool() const {
  if (!present() || !value_->is_boolean()) RefuseType("true or false");
  return value_->get<bool>();
}

std::string JsonNode::String() const {
  if (!is_string()) RefuseType("a string");
  return value_->get<std::string>();
}

std::vector<JsonNode> JsonNode::Items() const {
  if (!present()) return {};
  if (!is_list()) RefuseType("a list");
  std::vector<JsonNode> items;
  for (const nlohmann::json& item : *value_) {
    items.push_back({{value_, &item}, origin_, place_ + "[" + std::to_string(items.size()) + "]"});
  }
  return items;
}

std::vector<std::string> JsonNode::Keys() const {
  if (!present()) return {};
  if (!value_->is_object()) RefuseType("an object");
  std::vector<std::string> keys;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    keys.push_back(member.key());
  }
  return keys;
}

void JsonNode::Refuse(const std::string& problem) const {
  throw Error(ErrorKind::kBadModel,
              origin_ + (place_.empty() ? "" : ": " + place_) + " " + problem);
}

void JsonNode::RefuseChoice(const std::string& served) const {
  Refuse("is \"" + String() + "\", which is not supported (supported: " + served + ")");
}

void JsonNode::RefuseType(const std::string& wanted) const {
  Refuse((missing() ? "is missing; it must be " : "must be ") + wanted);
}

}  // namespace nibble
