#include "engine/text/jinja/builtins.h"

namespace nibble::jinja {
namespace {

const Builtin* FindBuiltin(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

}  // namespace

const Builtin* FindFilter(std::string_view name) {
  const Builtin* filter = FindBuiltin(ScalarFilters(), name);
  return filter ? filter : FindBuiltin(SequenceFilters(), name);
}

const Builtin* FindTest(std::string_view name) { return FindBuiltin(Tests(), name); }

const Builtin* FindMethod(const Value& self, std::string_view name) {
  if (self.is_text()) return FindBuiltin(StringMethods(), name);
  if (self.is_dict()) return FindBuiltin(DictMethods(), name);
  return self.is_list() ? FindBuiltin(ListMethods(), name) : nullptr;
}

Value Invoke(const Builtin& builtin, const Call& call) {
  const DepthGuard guard = call.context.Descend();
  call.context.Charge(1 + call.positional.size() + call.keywords.size());
  Value result = builtin.function(call);
  if (builtin.charging == Charging::kOnePass) {
    call.context.Charge(call.self.Cost() + result.Cost());
    for (const Value& argument : call.positional) call.context.Charge(argument.Cost());
    for (const auto& keyword : call.keywords) call.context.Charge(keyword.second.Cost());
  }
  return result;
}

Value InvokeFilter(std::string_view name, const Call& call) {
  const Builtin* filter = FindFilter(name);
  if (filter == nullptr) Fail("the filter '", name, "' is unknown or not supported");
  return Invoke(*filter, call);
}

bool InvokeTest(std::string_view name, const Call& call) {
  const Builtin* test = FindTest(name);
  if (test == nullptr) Fail("the test '", name, "' is unknown");
  return Invoke(*test, call).IsTrue();
}

}  // namespace nibble::jinja
