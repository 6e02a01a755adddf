// The values that a template computes with: Python's, and Jinja's "undefined". Lists and dicts are
// immutable, as in Jinja's immutable sandbox, so values are shared and never form a cycle.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "engine/text/jinja/text.h"

namespace nibble::jinja {

class Dict;
class Object;
struct List;

// Wide enough for every JSON integer. Arithmetic that overflows it is an error.
using Int = __int128;

// Python's sequences differ in how they print, compare and test.
enum class ListKind {
  kList,
  kTuple,
  kRange,
  kKeys,
  kValues,
  kItems,
  kGenerator,  // What `map`, `select` and their like return: true even if empty, and read once.
};

class Value {
 public:
  // None. Not inline: GCC 12 folds `constant ? value : Value()` into a variant that holds nothing.
  Value();
  explicit Value(bool flag) : data_(flag) {}
  explicit Value(double number) : data_(number) {}
  explicit Value(Text text) : data_(std::move(text)) {}
  explicit Value(std::vector<Value> items, ListKind kind = ListKind::kList);
  explicit Value(const std::vector<Text>& items, ListKind kind = ListKind::kList);
  explicit Value(Dict dict);
  explicit Value(Object* object) : data_(object) {}
  explicit Value(const char*) = delete;
  static Value Integer(Int number);
  // `name` is what was looked for, for error messages.
  static Value Undefined(Text name = {});

  bool is_none() const { return std::holds_alternative<std::monostate>(data_); }
  bool is_undefined() const { return std::holds_alternative<Missing>(data_); }
  bool is_bool() const { return std::holds_alternative<bool>(data_); }
  // As in Python, a bool is also an integer.
  bool is_integer() const { return is_bool() || std::holds_alternative<Int>(data_); }
  bool is_float() const { return std::holds_alternative<double>(data_); }
  bool is_number() const { return is_integer() || is_float(); }
  bool is_text() const { return std::holds_alternative<Text>(data_); }
  bool is_list() const { return std::holds_alternative<std::shared_ptr<const List>>(data_); }
  bool is_list(ListKind kind) const;
  bool is_dict() const { return std::holds_alternative<std::shared_ptr<const Dict>>(data_); }
  bool is_object() const { return std::holds_alternative<Object*>(data_); }

  // Each throws if the value is of another type.
  Int integer() const;
  double number() const;
  const Text& text() const;
  const List& list() const;
  const Dict& dict() const;
  Object& object() const;

  bool IsTrue() const;
  // Python's name for the type.
  std::string_view TypeName() const;
  // Equal for values that are the same key of a dict; nothing for what cannot be a key.
  std::optional<std::string> HashKey() const;
  // The steps that one pass over the value takes, not counting what its items hold.
  size_t Cost() const;
  int Nesting() const;

  // Throws, naming what is missing, if the value is undefined.
  void RequireDefined() const;
  [[noreturn]] void FailExpected(std::string_view expected) const;

 private:
  struct Missing {
    Text name;
  };

  std::variant<std::monostate, Missing, bool, Int, double, Text, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, Object*>
      data_;
};

struct List {
  std::vector<Value> items;
  ListKind kind = ListKind::kList;
  int nesting = 0;
  mutable size_t num_consumed = 0;  // Of a generator, which never outlives its render.
};

// Keeps the order of insertion.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  void Set(Value key, Value value);
  void Set(std::string_view key, Value value) { Set(Value(Text(key)), std::move(value)); }
  const Value* Find(const Value& key) const;

  const std::vector<Entry>& entries() const { return entries_; }
  int nesting() const { return nesting_; }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> index_;
  int nesting_ = 1;
};

}  // namespace nibble::jinja
