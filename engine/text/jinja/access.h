// Reaching into values: attributes, items, slices, length and iteration.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

// `value.name` prefers a method to an item and `value[key]` the reverse. What is not there is
// undefined, but reaching into an undefined value is an error.
Value GetAttribute(Context& context, const Value& value, const Text& name);
Value GetItem(Context& context, const Value& value, const Value& key);

// `value[start:stop:step]`, where any bound may be None.
Value GetSlice(Context& context, const Value& value, const Value& start, const Value& stop,
               const Value& step);

// Whether the value has a length and can be subscripted.
bool IsSequence(const Value& value);
size_t Length(Context& context, const Value& value);

// A list's items, a dict's keys or a string's characters. Uses up a generator.
std::vector<Value> Iterate(Context& context, const Value& value);
// A dict's entries, as tuples.
std::vector<Value> Pairs(const Dict& dict);

}  // namespace nibble::jinja
