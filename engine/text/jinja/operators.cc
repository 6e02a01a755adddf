#include "engine/text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/format.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"

namespace nibble::jinja {
namespace {

[[noreturn]] void FailOperands(std::string_view verb, const Value& left, const Value& right) {
  left.RequireDefined();
  right.RequireDefined();
  Fail("cannot ", verb, " ", left.TypeName(), " and ", right.TypeName());
}

// The most negative Int is refused as well, so that negation and division cannot overflow.
Int CheckedArithmetic(Operator op, Int left, Int right) {
  Int result = 0;
  bool overflows = false;
  if (op == Operator::kAdd) overflows = __builtin_add_overflow(left, right, &result);
  if (op == Operator::kSubtract) overflows = __builtin_sub_overflow(left, right, &result);
  if (op == Operator::kMultiply) overflows = __builtin_mul_overflow(left, right, &result);
  Int negated = 0;
  if (overflows || __builtin_sub_overflow(0, result, &negated)) {
    Fail("an integer does not fit 128 bits");
  }
  return result;
}

Int IntegerPower(Int base, Int exponent) {
  if (exponent == 0) return 1;
  const Int root = IntegerPower(base, exponent / 2);
  const Int square = CheckedArithmetic(Operator::kMultiply, root, root);
  return exponent % 2 == 0 ? square : CheckedArithmetic(Operator::kMultiply, square, base);
}

Int IntegerArithmetic(Operator op, Int left, Int right) {
  if (op == Operator::kPower) return IntegerPower(left, right);
  if (op != Operator::kFloorDivide && op != Operator::kModulo) {
    return CheckedArithmetic(op, left, right);
  }
  // Python rounds quotients down, so a remainder has the divisor's sign.
  const bool was_rounded_up = left % right != 0 && (left < 0) != (right < 0);
  if (op == Operator::kFloorDivide) return left / right - was_rounded_up;
  return left % right + (was_rounded_up ? right : 0);
}

double FloatRemainder(double left, double right) {
  const double remainder = std::fmod(left, right);
  if (remainder == 0) return std::copysign(0.0, right);
  return (remainder < 0) == (right < 0) ? remainder : remainder + right;
}

double FloatArithmetic(Operator op, double left, double right) {
  if (op == Operator::kAdd) return left + right;
  if (op == Operator::kSubtract) return left - right;
  if (op == Operator::kMultiply) return left * right;
  if (op == Operator::kDivide) return left / right;
  if (op == Operator::kPower) return std::pow(left, right);
  if (op == Operator::kModulo) return FloatRemainder(left, right);
  return std::round((left - FloatRemainder(left, right)) / right);
}

Value Arithmetic(Operator op, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    FailOperands(op == Operator::kAdd ? "add" : "do arithmetic on", left, right);
  }
  const bool divides =
      op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  const bool inverts = op == Operator::kPower && right.number() < 0;
  if ((divides && !right.IsTrue()) || (inverts && !left.IsTrue())) Fail("division by zero");
  if (left.is_float() || right.is_float() || op == Operator::kDivide || inverts) {
    return Value(FloatArithmetic(op, left.number(), right.number()));
  }
  return Value::Integer(IntegerArithmetic(op, left.integer(), right.integer()));
}

bool IsListOrTuple(const Value& value) {
  return value.is_list(ListKind::kList) || value.is_list(ListKind::kTuple);
}

bool AreLikeLists(const Value& left, const Value& right) {
  return left.is_list() && right.is_list(left.list().kind);
}

Text ConcatenateTexts(Context& context, const Text& left, const Text& right) {
  context.Charge(((left.ExtendsInPlace() ? 0 : left.size()) + right.size()) / kBytesPerStep);
  return Text::Concatenate(left, right);
}

Value AddValues(Context& context, const Value& left, const Value& right) {
  if (left.is_text() && right.is_text()) {
    if (!left.text().is_markup() && !right.text().is_markup()) {
      return Value(ConcatenateTexts(context, left.text(), right.text()));
    }
    return Value(ConcatenateTexts(context, EscapeHtml(left.text()), EscapeHtml(right.text()))
                     .WithMarkup(true));
  }
  if (!IsListOrTuple(left) || !AreLikeLists(left, right)) {
    return Arithmetic(Operator::kAdd, left, right);
  }
  context.Charge(left.Cost() + right.Cost());
  std::vector<Value> items = left.list().items;
  items.insert(items.end(), right.list().items.begin(), right.list().items.end());
  return Value(std::move(items), left.list().kind);
}

Value RepeatValue(Context& context, const Value& value, Int times) {
  const auto count = static_cast<size_t>(std::clamp<Int>(times, 0, kMaxTextBytes + 1));
  if (value.is_text()) {
    TextBuilder out;
    out.Repeat(value.text(), count);
    context.Charge(value.text().size() * count / kBytesPerStep);
    return Value(out.Build());
  }
  const std::vector<Value>& once = value.list().items;
  // One item past the limit is enough for the constructor to refuse the list.
  const size_t size = std::min(once.size() * count, kMaxListItems + 1);
  context.Charge(size);
  std::vector<Value> items(size);
  for (size_t i = 0; i < size; ++i) items[i] = once[i % once.size()];
  return Value(std::move(items), value.list().kind);
}

Value MultiplyValues(Context& context, const Value& left, const Value& right) {
  if (left.is_text() || IsListOrTuple(left)) return RepeatValue(context, left, right.integer());
  if (right.is_text() || IsListOrTuple(right)) return RepeatValue(context, right, left.integer());
  return Arithmetic(Operator::kMultiply, left, right);
}

Value ModuloOrFormat(Context& context, const Value& left, const Value& right) {
  if (!left.is_text()) return Arithmetic(Operator::kModulo, left, right);
  Value result(FormatWithPercent(context, left.text(), right));
  context.Charge(left.Cost() + right.Cost() + result.Cost());
  return result;
}

std::partial_ordering CompareValues(Context& context, const Value& left, const Value& right) {
  context.Charge(1);
  if (left.is_integer() && right.is_integer()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.number() <=> right.number();
  if (left.is_text() && right.is_text()) {
    context.Charge(std::min(left.Cost(), right.Cost()));
    // UTF-8 sorts as its code points do.
    return left.text().view() <=> right.text().view();
  }
  if (!IsListOrTuple(left) || !AreLikeLists(left, right)) FailOperands("order", left, right);
  const std::vector<Value>& first = left.list().items;
  const std::vector<Value>& second = right.list().items;
  for (size_t i = 0; i < first.size() && i < second.size(); ++i) {
    if (!AreEqual(context, first[i], second[i])) return CompareValues(context, first[i], second[i]);
  }
  return first.size() <=> second.size();
}

bool AreEqualDicts(Context& context, const Dict& left, const Dict& right) {
  if (left.entries().size() != right.entries().size()) return false;
  return std::all_of(left.entries().begin(), left.entries().end(), [&](const Dict::Entry& entry) {
    context.Charge(entry.first.Cost());
    const Value* other = right.Find(entry.first);
    return other != nullptr && AreEqual(context, entry.second, *other);
  });
}

bool Contains(Context& context, const Value& container, const Value& item) {
  context.Charge(item.Cost());
  if (container.is_dict()) return container.dict().Find(item) != nullptr;
  if (container.is_text()) {
    context.Charge(container.Cost());
    return Find(container.text().view(), item.text().view()) != kNotFound;
  }
  const std::vector<Value> items = Iterate(context, container);
  return std::any_of(items.begin(), items.end(),
                     [&](const Value& other) { return AreEqual(context, other, item); });
}

}  // namespace

Value Apply(Context& context, Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kAdd:
      return AddValues(context, left, right);
    case Operator::kMultiply:
      return MultiplyValues(context, left, right);
    case Operator::kModulo:
      return ModuloOrFormat(context, left, right);
    case Operator::kConcatenate:
      return Value(ConcatenateTexts(context, ToText(context, left), ToText(context, right)));
    case Operator::kEqual:
    case Operator::kNotEqual:
      return Value(AreEqual(context, left, right) == (op == Operator::kEqual));
    case Operator::kLess:
      return Value(std::is_lt(CompareValues(context, left, right)));
    case Operator::kLessOrEqual:
      return Value(std::is_lteq(CompareValues(context, left, right)));
    case Operator::kGreater:
      return Value(std::is_gt(CompareValues(context, left, right)));
    case Operator::kGreaterOrEqual:
      return Value(std::is_gteq(CompareValues(context, left, right)));
    case Operator::kIn:
    case Operator::kNotIn:
      return Value(Contains(context, right, left) == (op == Operator::kIn));
    default:
      return Arithmetic(op, left, right);
  }
}

Value Negate(const Value& value) {
  return value.is_integer() ? Value::Integer(-value.integer()) : Value(-value.number());
}

bool AreEqual(Context& context, const Value& left, const Value& right) {
  context.Charge(1);
  if ((left.is_number() && right.is_number()) || (left.is_text() && right.is_text())) {
    return std::is_eq(CompareValues(context, left, right));
  }
  if (AreLikeLists(left, right)) {
    const std::vector<Value>& first = left.list().items;
    const std::vector<Value>& second = right.list().items;
    return std::equal(first.begin(), first.end(), second.begin(), second.end(),
                      [&](const Value& a, const Value& b) { return AreEqual(context, a, b); });
  }
  if (left.is_dict() && right.is_dict()) return AreEqualDicts(context, left.dict(), right.dict());
  if (left.is_object() && right.is_object()) return &left.object() == &right.object();
  return (left.is_none() && right.is_none()) || (left.is_undefined() && right.is_undefined());
}

bool IsLess(Context& context, const Value& left, const Value& right) {
  return std::is_lt(CompareValues(context, left, right));
}

Int Truncate(double number) {
  if (!(std::abs(number) < 1e38)) Fail("cannot make an integer of ", FloatToString(number));
  return static_cast<Int>(number);
}

}  // namespace nibble::jinja
