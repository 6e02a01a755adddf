// Python's arithmetic and comparisons, and Jinja's `~`.
#pragma once

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value Apply(Context& context, Operator op, const Value& left, const Value& right);
Value Negate(const Value& value);

bool AreEqual(Context& context, const Value& left, const Value& right);
bool IsLess(Context& context, const Value& left, const Value& right);

// Python's int() of a float.
Int Truncate(double number);

}  // namespace nibble::jinja
