// The interpreter's expressions, macro calls among them.
#include <algorithm>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/interpreter.h"

namespace nibble::jinja {

Value Interpreter::Evaluate(const Expression& expression, const ScopePtr& scope) {
  const DepthGuard guard = context_.Descend();
  context_.Charge(1 + expression.name.size() / kBytesPerStep);
  switch (expression.kind) {
    case ExpressionKind::kLiteral:
      return expression.literal;
    case ExpressionKind::kName:
      return LookUp(expression.name, scope.get());
    case ExpressionKind::kList:
    case ExpressionKind::kTuple:
    case ExpressionKind::kDict:
      return EvaluateCollection(expression, scope);
    case ExpressionKind::kCall:
    case ExpressionKind::kFilter:
    case ExpressionKind::kTest:
      return EvaluateCall(expression, scope);
    case ExpressionKind::kAnd:
    case ExpressionKind::kOr:
    case ExpressionKind::kConditional:
      return EvaluateLogic(expression, scope);
    case ExpressionKind::kComparison:
      return EvaluateComparison(expression, scope);
    case ExpressionKind::kCapture:
      return Value(Capture(expression.body, Inside(scope)));
    case ExpressionKind::kMacro:
      return MakeMacro(expression, scope);
    default:
      return EvaluateOperation(expression, scope);
  }
}

Value Interpreter::LookUp(const Text& name, const Scope* scope) {
  for (; scope != nullptr; scope = scope->parent.get()) {
    const auto found = scope->values.find(name.view());
    if (found != scope->values.end()) return found->second;
  }
  if (const Value* variable = variables_.Find(Value(name))) return *variable;
  for (const Builtin& global : Globals()) {
    if (global.name != name.view()) continue;
    return context_.MakeFunction([&global](const Call& call) { return Invoke(global, call); });
  }
  return Value::Undefined(name);
}

Value Interpreter::EvaluateCollection(const Expression& expression, const ScopePtr& scope) {
  std::vector<Value> items;
  items.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) items.push_back(Evaluate(operand, scope));
  if (expression.kind == ExpressionKind::kList) return Value(std::move(items));
  if (expression.kind == ExpressionKind::kTuple) return Value(std::move(items), ListKind::kTuple);
  Dict dict;
  for (size_t i = 0; i < items.size(); i += 2) {
    context_.Charge(items[i].Cost());
    dict.Set(items[i], items[i + 1]);
  }
  return Value(std::move(dict));
}

Value Interpreter::EvaluateOperation(const Expression& expression, const ScopePtr& scope) {
  const ExpressionKind kind = expression.kind;
  const Value first = Evaluate(expression.operands[0], scope);
  if (kind == ExpressionKind::kAttribute) return GetAttribute(context_, first, expression.name);
  if (kind == ExpressionKind::kNot) return Value(!first.IsTrue());
  if (kind == ExpressionKind::kNegate) return Negate(first);
  const Value second = Evaluate(expression.operands[1], scope);
  if (kind == ExpressionKind::kItem) return GetItem(context_, first, second);
  if (kind == ExpressionKind::kBinary) return Apply(context_, expression.op, first, second);
  const Value stop = Evaluate(expression.operands[2], scope);
  return GetSlice(context_, first, second, stop, Evaluate(expression.operands[3], scope));
}

Value Interpreter::EvaluateLogic(const Expression& expression, const ScopePtr& scope) {
  const std::vector<Expression>& operands = expression.operands;
  if (expression.kind == ExpressionKind::kConditional) {
    return Evaluate(operands[Evaluate(operands[1], scope).IsTrue() ? 0 : 2], scope);
  }
  Value left = Evaluate(operands[0], scope);
  if (left.IsTrue() == (expression.kind == ExpressionKind::kOr)) return left;
  return Evaluate(operands[1], scope);
}

Value Interpreter::EvaluateComparison(const Expression& expression, const ScopePtr& scope) {
  Value left = Evaluate(expression.operands[0], scope);
  for (size_t i = 1; i < expression.operands.size(); ++i) {
    const Expression& link = expression.operands[i];
    Value right = Evaluate(link.operands[0], scope);
    if (!Apply(context_, link.op, left, right).IsTrue()) return Value(false);
    left = std::move(right);
  }
  return Value(true);
}

Value Interpreter::EvaluateCall(const Expression& expression, const ScopePtr& scope) {
  Call call{context_, Evaluate(expression.operands[0], scope)};
  for (size_t i = 1; i < expression.operands.size(); ++i) {
    AddArgument(expression.operands[i], scope, call);
  }
  const std::string_view name = expression.name.view();
  if (expression.kind == ExpressionKind::kFilter) return InvokeFilter(name, call);
  if (expression.kind == ExpressionKind::kTest) return Value(InvokeTest(name, call));
  return call.self.object().Invoke(call);
}

void Interpreter::AddArgument(const Expression& argument, const ScopePtr& scope, Call& call) {
  if (argument.kind == ExpressionKind::kKeyword) {
    call.keywords.emplace_back(argument.name, Evaluate(argument.operands[0], scope));
  } else if (argument.kind == ExpressionKind::kSpread) {
    for (Value& item : Iterate(context_, Evaluate(argument.operands[0], scope))) {
      call.positional.push_back(std::move(item));
    }
  } else if (argument.kind == ExpressionKind::kSpreadKeywords) {
    const Value spread = Evaluate(argument.operands[0], scope);
    for (const auto& [key, value] : spread.dict().entries()) {
      context_.Charge(1 + key.Cost());
      call.keywords.emplace_back(key.text(), value);
    }
  } else {
    call.positional.push_back(Evaluate(argument, scope));
  }
}

Value Interpreter::MakeMacro(const Expression& macro, const ScopePtr& scope) {
  // A macro sees the scope in which it was defined, as that scope is at the time of the call.
  return context_.MakeFunction([this, &macro, scope](const Call& call) {
    const ScopePtr inner = Inside(scope);
    BindArguments(macro, call, inner);
    return Value(Capture(macro.body, inner));
  });
}

void Interpreter::BindArguments(const Expression& macro, const Call& call, const ScopePtr& scope) {
  const std::vector<Expression>& parameters = macro.operands;
  context_.Charge((1 + parameters.size()) * (1 + call.keywords.size()));
  const size_t num_given = std::min(parameters.size(), call.positional.size());
  Dict kwargs;
  for (const auto& keyword : call.keywords) {
    const auto is_named = [&](const Expression& p) {
      return p.name.view() == keyword.first.view();
    };
    if (keyword.first.view() == "caller") {
      scope->values["caller"] = keyword.second;
    } else if (std::none_of(parameters.begin() + num_given, parameters.end(), is_named)) {
      kwargs.Set(Value(keyword.first), keyword.second);
    }
  }
  std::vector<Value> varargs(call.positional.begin() + num_given, call.positional.end());
  if ((!macro.takes_kwargs && !kwargs.entries().empty()) ||
      (!macro.takes_varargs && !varargs.empty())) {
    Fail("the macro '", macro.name.view(), "' is given an argument that it does not take");
  }
  if (macro.takes_kwargs) scope->values["kwargs"] = Value(std::move(kwargs));
  if (macro.takes_varargs) scope->values["varargs"] = Value(std::move(varargs), ListKind::kTuple);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Text& name = parameters[i].name;
    scope->values[name.view()] = call.Optional(i, name.view(), Value::Undefined(name));
  }
  // Defaults come last, since they may refer to other parameters.
  for (size_t i = num_given; i < parameters.size(); ++i) {
    const Expression& parameter = parameters[i];
    if (parameter.operands.empty() || call.Find(i, parameter.name.view()) != nullptr) continue;
    scope->values[parameter.name.view()] = Evaluate(parameter.operands[0], scope);
  }
}

}  // namespace nibble::jinja
