// What belongs to one render (its budget and its mutable objects), and how functions are called.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/text/jinja/limits.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

class Context;

// The arguments of a call. A parameter is asked for by position and by name, as either may be used.
struct Call {
  const Value* Find(size_t position, std::string_view keyword) const;
  const Value& Required(size_t position, std::string_view keyword) const;
  Value Optional(size_t position, std::string_view keyword, Value fallback = {}) const;
  bool Flag(size_t position, std::string_view keyword) const;
  Int Integer(size_t position, std::string_view keyword, Int fallback) const;
  // A most-so-many argument: when absent, None or negative it is the largest size.
  size_t Limit(size_t position, std::string_view keyword) const;
  // Nothing when absent or None.
  std::optional<Text> OptionalText(size_t position, std::string_view keyword) const;

  Context& context;
  Value self;  // What is filtered or tested, or whose method is called.
  std::vector<Value> positional;
  std::vector<std::pair<Text, Value>> keywords;
};

// A value with identity: a function, a namespace, the `loop` variable.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view TypeName() const = 0;
  virtual Value Attribute(const Text& name) { return Value::Undefined(name); }
  virtual void SetAttribute(const Text& name, const Value& value);
  virtual bool IsCallable() const { return false; }
  virtual Value Invoke(const Call& call);
};

class Context {
 public:
  explicit Context(size_t max_steps) : max_steps_(max_steps) {}

  void Charge(size_t steps);
  DepthGuard Descend() { return {depth_, kMaxRecursion, "the recursion"}; }

  // Objects may refer to each other in cycles, so the context owns them all.
  template <typename Kind, typename... Arguments>
  Kind* Make(Arguments&&... arguments) {
    Charge(kStepsPerObject);
    objects_.push_back(std::make_unique<Kind>(std::forward<Arguments>(arguments)...));
    return static_cast<Kind*>(objects_.back().get());
  }
  Value MakeFunction(std::function<Value(const Call&)> body);

 private:
  // So that the budget bounds their memory as it bounds that of strings.
  static constexpr size_t kStepsPerObject = 16;

  size_t max_steps_;
  size_t steps_ = 0;
  int depth_ = 0;
  std::vector<std::unique_ptr<Object>> objects_;
};

}  // namespace nibble::jinja
