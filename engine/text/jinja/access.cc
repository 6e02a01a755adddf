#include "engine/text/jinja/access.h"

#include <algorithm>
#include <optional>

#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

std::optional<Value> FindAttribute(Context& context, const Value& value, const Text& name) {
  if (value.is_object()) {
    context.Charge(name.size() / kBytesPerStep);
    return value.object().Attribute(name);
  }
  const Builtin* method = FindMethod(value, name.view());
  if (method == nullptr) return std::nullopt;
  return context.MakeFunction([method, value](const Call& call) {
    return Invoke(*method, {call.context, value, call.positional, call.keywords});
  });
}

std::optional<Value> FindItem(Context& context, const Value& value, const Value& key) {
  if (value.is_dict()) {
    context.Charge(key.Cost());
    const Value* item = value.dict().Find(key);
    return item ? std::optional(*item) : std::nullopt;
  }
  if (!IsSequence(value) || !key.is_integer()) return std::nullopt;
  const Int size = Length(context, value);
  const Int index = key.integer() + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return std::nullopt;
  if (value.is_list()) return value.list().items[index];
  const size_t begin = CharacterOffset(value.text().view(), index);
  size_t end = begin;
  NextCharacter(value.text().view(), end);
  return Value(value.text().Slice(begin, end));
}

// The positions first, first + step, ... that a slice picks.
struct Stride {
  Int first = 0;
  Int step = 1;
  Int count = 0;
};

Stride ResolveSlice(Int size, const Value& start, const Value& stop, const Value& step_value) {
  const Int step = step_value.is_none() ? 1 : std::clamp(step_value.integer(), -size - 1, size + 1);
  if (step == 0) Fail("a slice's step cannot be zero");
  const Int lowest = step > 0 ? 0 : -1;
  const Int highest = lowest + size;
  const auto resolve = [&](const Value& bound, Int fallback) -> Int {
    if (bound.is_none()) return fallback;
    return std::clamp<Int>(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
  };
  const Int first = resolve(start, step > 0 ? lowest : highest);
  const Int end = resolve(stop, step > 0 ? highest : lowest);
  return {first, step, std::max<Int>((end - first + step + (step > 0 ? -1 : 1)) / step, 0)};
}

template <typename Item>
std::vector<Item> Pick(const std::vector<Item>& items, const Stride& stride) {
  std::vector<Item> picked;
  picked.reserve(stride.count);
  for (Int i = 0; i < stride.count; ++i) picked.push_back(items[stride.first + i * stride.step]);
  return picked;
}

}  // namespace

Value GetAttribute(Context& context, const Value& value, const Text& name) {
  value.RequireDefined();
  std::optional<Value> found = FindAttribute(context, value, name);
  if (!found) found = FindItem(context, value, Value(name));
  return found ? *found : Value::Undefined(name);
}

Value GetItem(Context& context, const Value& value, const Value& key) {
  value.RequireDefined();
  std::optional<Value> found = FindItem(context, value, key);
  if (!found && key.is_text()) found = FindAttribute(context, value, key.text());
  return found ? *found : Value::Undefined(key.is_text() ? key.text() : Text());
}

Value GetSlice(Context& context, const Value& value, const Value& start, const Value& stop,
               const Value& step) {
  if (value.is_undefined() || value.is_dict() || !IsSequence(value)) {
    value.FailExpected("a string or a list to slice");
  }
  const Stride stride = ResolveSlice(Length(context, value), start, stop, step);
  if (value.is_list()) {
    context.Charge(stride.count);
    return Value(Pick(value.list().items, stride), value.list().kind);
  }
  const Text& text = value.text();
  if (stride.step == 1) {
    return Value(text.Slice(CharacterOffset(text.view(), stride.first),
                            CharacterOffset(text.view(), stride.first + stride.count)));
  }
  context.Charge(text.size());
  return Value(Join(Pick(SplitCharacters(text), stride), Text()));
}

bool IsSequence(const Value& value) {
  return value.is_text() || value.is_dict() || value.is_undefined() ||
         value.is_list(ListKind::kList) || value.is_list(ListKind::kTuple) ||
         value.is_list(ListKind::kRange);
}

size_t Length(Context& context, const Value& value) {
  if (value.is_undefined()) return 0;
  if (value.is_dict()) return value.dict().entries().size();
  if (value.is_list() && !value.is_list(ListKind::kGenerator)) return value.list().items.size();
  if (!value.is_text()) value.FailExpected("something with a length");
  context.Charge(value.Cost());
  return CountCharacters(value.text().view());
}

std::vector<Value> Iterate(Context& context, const Value& value) {
  std::vector<Value> items;
  if (value.is_list()) {
    const List& list = value.list();
    items.assign(list.items.begin() + list.num_consumed, list.items.end());
    if (list.kind == ListKind::kGenerator) list.num_consumed = list.items.size();
  } else if (value.is_dict()) {
    for (const Dict::Entry& entry : value.dict().entries()) items.push_back(entry.first);
  } else if (value.is_text()) {
    for (const Text& character : SplitCharacters(value.text())) items.emplace_back(character);
  } else if (!value.is_undefined()) {
    value.FailExpected("something to iterate over");
  }
  context.Charge(items.size());
  return items;
}

std::vector<Value> Pairs(const Dict& dict) {
  std::vector<Value> pairs;
  pairs.reserve(dict.entries().size());
  for (const auto& [key, item] : dict.entries()) {
    pairs.emplace_back(std::vector<Value>{key, item}, ListKind::kTuple);
  }
  return pairs;
}

}  // namespace nibble::jinja
