#include "engine/text/jinja/value.h"

#include <algorithm>
#include <cmath>

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/limits.h"

namespace nibble::jinja {
namespace {

// Bounding this bounds every recursion over a value, its destructor's included.
int NestingAround(const Value& item) {
  if (item.Nesting() >= kMaxNesting) {
    Fail("a value is more than ", std::to_string(kMaxNesting), " levels deep");
  }
  return item.Nesting() + 1;
}

template <typename Number>
std::string NumberKey(char tag, Number number) {
  return tag + std::string(reinterpret_cast<const char*>(&number), sizeof(number));
}

}  // namespace

Value::Value() = default;

Value::Value(std::vector<Value> items, ListKind kind) {
  if (items.size() > kMaxListItems) {
    Fail("a list has more than ", std::to_string(kMaxListItems), " items");
  }
  int nesting = 1;
  for (const Value& item : items) nesting = std::max(nesting, NestingAround(item));
  data_ = std::make_shared<const List>(List{std::move(items), kind, nesting});
}

Value::Value(const std::vector<Text>& items, ListKind kind)
    : Value(std::vector<Value>(items.begin(), items.end()), kind) {}

Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) {}

Value Value::Integer(Int number) {
  Value value;
  value.data_.emplace<Int>(number);
  return value;
}

Value Value::Undefined(Text name) {
  Value value;
  value.data_ = Missing{std::move(name)};
  return value;
}

bool Value::is_list(ListKind kind) const { return is_list() && list().kind == kind; }

Int Value::integer() const {
  if (!is_integer()) FailExpected("an integer");
  return is_bool() ? std::get<bool>(data_) : std::get<Int>(data_);
}

double Value::number() const {
  if (!is_number()) FailExpected("a number");
  return is_float() ? std::get<double>(data_) : static_cast<double>(integer());
}

const Text& Value::text() const {
  if (!is_text()) FailExpected("a string");
  return std::get<Text>(data_);
}

const List& Value::list() const {
  if (!is_list()) FailExpected("a list");
  return *std::get<std::shared_ptr<const List>>(data_);
}

const Dict& Value::dict() const {
  if (!is_dict()) FailExpected("a dict");
  return *std::get<std::shared_ptr<const Dict>>(data_);
}

Object& Value::object() const {
  if (!is_object()) FailExpected("a function or a namespace");
  return *std::get<Object*>(data_);
}

bool Value::IsTrue() const {
  if (is_number()) return number() != 0;
  if (is_text()) return !text().empty();
  if (is_list()) return is_list(ListKind::kGenerator) || !list().items.empty();
  if (is_dict()) return !dict().entries().empty();
  return is_object();
}

std::string_view Value::TypeName() const {
  constexpr std::string_view kListNames[] = {"list",        "tuple",      "range",    "dict_keys",
                                             "dict_values", "dict_items", "generator"};
  if (is_none()) return "NoneType";
  if (is_undefined()) return "Undefined";
  if (is_bool()) return "bool";
  if (is_integer()) return "int";
  if (is_float()) return "float";
  if (is_text()) return "str";
  if (is_list()) return kListNames[static_cast<int>(list().kind)];
  if (is_dict()) return "dict";
  return object().TypeName();
}

std::optional<std::string> Value::HashKey() const {
  if (is_text()) return std::string("s").append(text().view());
  if (is_integer()) return NumberKey('i', integer());
  if (is_float()) {
    const bool is_whole = std::abs(number()) < 1e38 && number() == std::trunc(number());
    return is_whole ? NumberKey('i', static_cast<Int>(number())) : NumberKey('f', number());
  }
  if (is_none() || is_undefined()) return std::string(TypeName());
  return std::nullopt;
}

size_t Value::Cost() const {
  if (is_text()) return text().size() / kBytesPerStep;
  if (is_list()) return list().items.size();
  return is_dict() ? dict().entries().size() : 0;
}

int Value::Nesting() const {
  if (is_list()) return list().nesting;
  return is_dict() ? dict().nesting() : 0;
}

void Value::RequireDefined() const {
  if (!is_undefined()) return;
  const Text& name = std::get<Missing>(data_).name;
  if (name.empty()) Fail("a value is undefined");
  Fail("'", name.view(), "' is undefined");
}

void Value::FailExpected(std::string_view expected) const {
  RequireDefined();
  Fail("expected ", expected, ", not ", TypeName());
}

void Dict::Set(Value key, Value value) {
  std::optional<std::string> hash_key = key.HashKey();
  if (!hash_key) key.FailExpected("a string or a number as a key");
  nesting_ = std::max(nesting_, NestingAround(value));
  const auto [slot, is_new] = index_.emplace(std::move(*hash_key), entries_.size());
  if (is_new) entries_.emplace_back(std::move(key), Value());
  entries_[slot->second].second = std::move(value);
}

const Value* Dict::Find(const Value& key) const {
  const std::optional<std::string> hash_key = key.HashKey();
  const auto slot = hash_key ? index_.find(*hash_key) : index_.end();
  return slot == index_.end() ? nullptr : &entries_[slot->second].second;
}

}  // namespace nibble::jinja
