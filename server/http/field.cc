#include "server/http/field.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "engine/base/error.h"
#include "server/service/json.h"
#include "server/service/validate.h"

namespace nibble::http {
namespace {

// Some languages write every number with a point, so 5.0 is an integer too.
bool FitsInt(const nlohmann::ordered_json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) <= std::numeric_limits<int>::max();
}

}  // namespace

Field::Field(const nlohmann::ordered_json& body) : value_(&body) {
  if (!body.is_object()) throw Error(ErrorKind::kInvalidArgument, "the body must be a JSON object");
}

Field::Field(const nlohmann::ordered_json* value, std::string name)
    : value_(value != nullptr && !value->is_null() ? value : nullptr), name_(std::move(name)) {}

bool Field::IsString() const { return value_ != nullptr && value_->is_string(); }
bool Field::IsNumber() const { return value_ != nullptr && value_->is_number(); }
bool Field::IsArray() const { return value_ != nullptr && value_->is_array(); }
bool Field::IsObject() const { return value_ != nullptr && value_->is_object(); }

bool Field::Equals(const char* json) const {
  return value_ != nullptr && *value_ == ParseClientJson(json, name_);
}

Field Field::operator[](const char* key) const {
  std::string name = name_.empty() ? key : name_ + "." + key;
  if (value_ == nullptr) return {nullptr, std::move(name)};
  Require(value_->is_object(), "an object");
  const auto found = value_->find(key);
  return {found == value_->end() ? nullptr : &*found, std::move(name)};
}

size_t Field::NumElements() const {
  Require(IsArray(), "an array");
  return value_->size();
}

Field Field::Element(size_t index) const {
  return {index < NumElements() ? &(*value_)[index] : nullptr,
          name_ + "[" + std::to_string(index) + "]"};
}

std::vector<Field> Field::Elements() const {
  std::vector<Field> elements;
  for (size_t i = 0; *this && i < NumElements(); ++i) elements.push_back(Element(i));
  return elements;
}

std::vector<std::pair<std::string, Field>> Field::Members() const {
  Require(value_ != nullptr && value_->is_object(), "an object");
  std::vector<std::pair<std::string, Field>> members;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    members.emplace_back(member.key(), Field(&member.value(), name_));
  }
  return members;
}

const std::string& Field::String() const {
  Require(IsString(), "a string");
  return value_->get_ref<const std::string&>();
}

bool Field::Bool() const {
  Require(value_ != nullptr && value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

double Field::Number() const {
  Require(IsNumber(), "a number");
  return value_->get<double>();
}

int Field::Int() const {
  Require(value_ != nullptr && FitsInt(*value_), "a 32-bit integer");
  return static_cast<int>(Number());
}

uint64_t Field::Bits() const {
  if (value_ != nullptr && FitsInt(*value_)) return Int();
  Require(value_ != nullptr && value_->is_number_integer(), "a 64-bit integer");
  return value_->get<uint64_t>();
}

std::vector<int32_t> Field::Ints() const {
  std::vector<int32_t> values(NumElements());
  for (size_t i = 0; i < values.size(); ++i) {
    // An element gets its name only when it is at fault, since prompts are long.
    const nlohmann::ordered_json& value = (*value_)[i];
    values[i] = FitsInt(value) ? value.get<int32_t>() : Element(i).Int();
  }
  return values;
}

std::string Field::Dump() const { return value_ == nullptr ? "" : value_->dump(); }

void Field::Read(std::string& target) const {
  if (*this) target = String();
}
void Field::Read(bool& target) const {
  if (*this) target = Bool();
}
void Field::Read(double& target) const {
  if (*this) target = Number();
}
void Field::Read(int& target) const {
  if (*this) target = Int();
}
void Field::Read(std::optional<int>& target) const {
  if (*this) target = Int();
}
void Field::Read(std::optional<double>& target) const {
  if (*this) target = Number();
}

void Field::Refuse(const std::string& complaint) const { RefuseField(name_, complaint); }

void Field::Require(bool holds, const char* type) const {
  if (!holds) {
    Refuse(std::string(value_ == nullptr ? "is missing: it must be " : "must be ") + type);
  }
}

}  // namespace nibble::http
