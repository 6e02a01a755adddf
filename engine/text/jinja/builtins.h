// The filters, tests, methods and global functions that a template can name.
#pragma once

#include <span>
#include <string_view>

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

// A builtin is charged one pass over its arguments and its result, unless it charges for itself:
// `messages|length` within a loop must not cost a pass over the messages.
enum class Charging { kOnePass, kByItself };

struct Builtin {
  std::string_view name;
  Value (*function)(const Call&);
  Charging charging = Charging::kOnePass;
};

// One table a file.
std::span<const Builtin> ScalarFilters();
std::span<const Builtin> SequenceFilters();
std::span<const Builtin> Tests();
std::span<const Builtin> StringMethods();
std::span<const Builtin> ListMethods();
std::span<const Builtin> DictMethods();
std::span<const Builtin> Globals();

// Each returns null for an unknown name.
const Builtin* FindFilter(std::string_view name);
const Builtin* FindTest(std::string_view name);
const Builtin* FindMethod(const Value& self, std::string_view name);

Value Invoke(const Builtin& builtin, const Call& call);
Value InvokeFilter(std::string_view name, const Call& call);
bool InvokeTest(std::string_view name, const Call& call);

}  // namespace nibble::jinja
