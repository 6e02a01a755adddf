// Jinja's tests: what may follow `is`, or be named to `select` and its kin.
#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

template <bool (Value::*kPredicate)() const>
Value TypeTest(const Call& call) {
  return Value((call.self.*kPredicate)());
}

template <Operator kOperator>
Value OperatorTest(const Call& call) {
  return Apply(call.context, kOperator, call.self, call.Required(0, "other"));
}

Value HasRemainder(const Call& call, const Value& divisor, Int remainder) {
  const Value actual = Apply(call.context, Operator::kModulo, call.self, divisor);
  return Value(AreEqual(call.context, actual, Value::Integer(remainder)));
}

Value IterableTest(const Call& call) { return Value(IsSequence(call.self) || call.self.is_list()); }

Value CallableTest(const Call& call) {
  // Calling an undefined value is allowed, and raises.
  const Value& value = call.self;
  return Value(value.is_undefined() || (value.is_object() && value.object().IsCallable()));
}

Value SameAsTest(const Call& call) {
  const Value& value = call.self;
  const Value& other = call.Required(0, "other");
  if (value.TypeName() != other.TypeName() || value.is_undefined()) return Value(false);
  if (value.is_list()) return Value(&value.list() == &other.list());
  if (value.is_dict()) return Value(&value.dict() == &other.dict());
  return Value(AreEqual(call.context, value, other));
}

constexpr Builtin kTests[] = {
    {"defined", [](const Call& c) { return Value(!c.self.is_undefined()); }, Charging::kByItself},
    {"undefined", TypeTest<&Value::is_undefined>, Charging::kByItself},
    {"none", TypeTest<&Value::is_none>, Charging::kByItself},
    {"string", TypeTest<&Value::is_text>, Charging::kByItself},
    {"mapping", TypeTest<&Value::is_dict>, Charging::kByItself},
    {"iterable", IterableTest, Charging::kByItself},
    {"sequence", [](const Call& c) { return Value(IsSequence(c.self)); }, Charging::kByItself},
    {"boolean", TypeTest<&Value::is_bool>},
    {"number", TypeTest<&Value::is_number>},
    {"float", TypeTest<&Value::is_float>},
    {"integer", [](const Call& c) { return Value(c.self.is_integer() && !c.self.is_bool()); }},
    {"true", [](const Call& c) { return Value(c.self.is_bool() && c.self.IsTrue()); }},
    {"false", [](const Call& c) { return Value(c.self.is_bool() && !c.self.IsTrue()); }},
    {"callable", CallableTest},
    {"sameas", SameAsTest},
    {"escaped", [](const Call& c) { return Value(c.self.is_text() && c.self.text().is_markup()); }},
    {"lower", [](const Call& c) { return Value(IsLowerCase(ToText(c.context, c.self).view())); }},
    {"upper", [](const Call& c) { return Value(IsUpperCase(ToText(c.context, c.self).view())); }},
    {"odd", [](const Call& c) { return HasRemainder(c, Value::Integer(2), 1); }},
    {"even", [](const Call& c) { return HasRemainder(c, Value::Integer(2), 0); }},
    {"divisibleby", [](const Call& c) { return HasRemainder(c, c.Required(0, "num"), 0); }},
    {"filter", [](const Call& c) { return Value(FindFilter(c.self.text().view()) != nullptr); }},
    {"test", [](const Call& c) { return Value(FindTest(c.self.text().view()) != nullptr); }},
    {"in", OperatorTest<Operator::kIn>},
    {"==", OperatorTest<Operator::kEqual>},
    {"eq", OperatorTest<Operator::kEqual>},
    {"equalto", OperatorTest<Operator::kEqual>},
    {"!=", OperatorTest<Operator::kNotEqual>},
    {"ne", OperatorTest<Operator::kNotEqual>},
    {"<", OperatorTest<Operator::kLess>},
    {"lt", OperatorTest<Operator::kLess>},
    {"lessthan", OperatorTest<Operator::kLess>},
    {"<=", OperatorTest<Operator::kLessOrEqual>},
    {"le", OperatorTest<Operator::kLessOrEqual>},
    {">", OperatorTest<Operator::kGreater>},
    {"gt", OperatorTest<Operator::kGreater>},
    {"greaterthan", OperatorTest<Operator::kGreater>},
    {">=", OperatorTest<Operator::kGreaterOrEqual>},
    {"ge", OperatorTest<Operator::kGreaterOrEqual>},
};

}  // namespace

std::span<const Builtin> Tests() { return kTests; }

}  // namespace nibble::jinja
