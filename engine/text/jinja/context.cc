#include "engine/text/jinja/context.h"

#include <algorithm>

#include "engine/text/jinja/strings.h"

namespace nibble::jinja {
namespace {

class Function : public Object {
 public:
  explicit Function(std::function<Value(const Call&)> body) : body_(std::move(body)) {}

  std::string_view TypeName() const override { return "function"; }
  bool IsCallable() const override { return true; }
  Value Invoke(const Call& call) override { return body_(call); }

 private:
  std::function<Value(const Call&)> body_;
};

}  // namespace

const Value* Call::Find(size_t position, std::string_view keyword) const {
  if (position < positional.size()) return &positional[position];
  context.Charge(keywords.size());
  for (const auto& [name, value] : keywords) {
    if (name.view() == keyword) return &value;
  }
  return nullptr;
}

const Value& Call::Required(size_t position, std::string_view keyword) const {
  const Value* value = Find(position, keyword);
  if (value == nullptr) Fail("a call lacks its argument '", keyword, "'");
  return *value;
}

Value Call::Optional(size_t position, std::string_view keyword, Value fallback) const {
  if (const Value* value = Find(position, keyword)) return *value;
  return fallback;
}

bool Call::Flag(size_t position, std::string_view keyword) const {
  return Optional(position, keyword).IsTrue();
}

Int Call::Integer(size_t position, std::string_view keyword, Int fallback) const {
  const Value value = Optional(position, keyword);
  return value.is_none() ? fallback : value.integer();
}

size_t Call::Limit(size_t position, std::string_view keyword) const {
  const Int limit = Integer(position, keyword, -1);
  return limit < 0 ? kUnlimited : static_cast<size_t>(std::min<Int>(limit, kUnlimited));
}

std::optional<Text> Call::OptionalText(size_t position, std::string_view keyword) const {
  const Value value = Optional(position, keyword);
  if (value.is_none()) return std::nullopt;
  return value.text();
}

void Object::SetAttribute(const Text& name, const Value& /*value*/) {
  Fail("cannot set '", name.view(), "' on a ", TypeName(), "; only a namespace can be changed");
}

Value Object::Invoke(const Call& /*call*/) { Fail("a ", TypeName(), " cannot be called"); }

void Context::Charge(size_t steps) {
  steps_ += steps;
  if (steps_ > max_steps_) Fail("rendering takes more than ", std::to_string(max_steps_), " steps");
}

Value Context::MakeFunction(std::function<Value(const Call&)> body) {
  return Value(Make<Function>(std::move(body)));
}

}  // namespace nibble::jinja
