// The interpreter's statements.
#include "engine/text/jinja/access.h"
#include "engine/text/jinja/interpreter.h"
#include "engine/text/jinja/loop.h"
#include "engine/text/jinja/print.h"

namespace nibble::jinja {

Text Interpreter::Run(const Body& body) {
  try {
    return Capture(body, Inside(nullptr));
  } catch (const Error& error) {
    Fail(error.what(), " (line ", std::to_string(line_), ")");
  }
}

Interpreter::ScopePtr Interpreter::Inside(const ScopePtr& parent) {
  return std::make_shared<Scope>(Scope{parent});
}

Text Interpreter::Capture(const Body& body, const ScopePtr& scope) {
  TextBuilder out;
  Execute(body, scope, out);
  return out.Build();
}

void Interpreter::Execute(const Body& body, const ScopePtr& scope, TextBuilder& out) {
  const DepthGuard guard = context_.Descend();
  context_.Charge(1);
  const int outer_line = line_;
  for (const Statement& statement : body) {
    line_ = statement.line;
    Execute(statement, scope, out);
    if (jump_ != Jump::kNone) break;
  }
  line_ = outer_line;
}

void Interpreter::Execute(const Statement& statement, const ScopePtr& scope, TextBuilder& out) {
  switch (statement.kind) {
    // A jump out of a captured block abandons what the block was for.
    case StatementKind::kOutput: {
      const Text text = ToText(context_, Evaluate(statement.expressions[0], scope));
      context_.Charge(text.size() / kBytesPerStep);
      if (jump_ == Jump::kNone) out.Append(text);
      return;
    }
    case StatementKind::kSet: {
      const Value value = Evaluate(statement.expressions[1], scope);
      if (jump_ == Jump::kNone) Assign(statement.expressions[0], value, scope);
      return;
    }
    case StatementKind::kIf:
      return ExecuteIf(statement, scope, out);
    case StatementKind::kFor:
      return ExecuteFor(statement, Evaluate(statement.expressions[1], scope), 0, scope, out);
    case StatementKind::kWith:
      return ExecuteWith(statement, scope, out);
    case StatementKind::kBreak:
    case StatementKind::kContinue:
      jump_ = statement.kind == StatementKind::kBreak ? Jump::kBreak : Jump::kContinue;
  }
}

void Interpreter::ExecuteIf(const Statement& statement, const ScopePtr& scope, TextBuilder& out) {
  const std::vector<Expression>& conditions = statement.expressions;
  size_t branch = 0;
  while (branch < conditions.size() && !Evaluate(conditions[branch], scope).IsTrue()) ++branch;
  Execute(statement.bodies[branch], scope, out);
}

void Interpreter::ExecuteWith(const Statement& statement, const ScopePtr& scope, TextBuilder& out) {
  const ScopePtr inner = Inside(scope);
  for (size_t i = 0; i < statement.expressions.size(); i += 2) {
    Assign(statement.expressions[i], Evaluate(statement.expressions[i + 1], scope), inner);
  }
  Execute(statement.bodies[0], inner, out);
}

void Interpreter::ExecuteFor(const Statement& statement, const Value& iterable, int depth,
                             const ScopePtr& scope, TextBuilder& out) {
  const auto scope_of = [&](const Value& item) {
    ScopePtr inner = Inside(scope);
    Assign(statement.expressions[0], item, inner);
    return inner;
  };
  Loop::Hooks hooks;
  if (statement.expressions.size() > 2) {
    hooks.filter = [&](const Value& item) {
      return Evaluate(statement.expressions[2], scope_of(item)).IsTrue();
    };
  }
  if (statement.is_recursive) {
    hooks.recurse = [&](const Value& children) {
      TextBuilder nested;
      ExecuteFor(statement, children, depth + 1, scope, nested);
      return Value(nested.Build());
    };
  }
  Loop* loop = context_.Make<Loop>(context_, Iterate(context_, iterable), depth, std::move(hooks));
  // Jinja runs `else` unless some iteration reached the end of the body.
  bool completed_one = false;
  while (const std::optional<Value> item = loop->Next()) {
    const ScopePtr inner = scope_of(*item);
    inner->values["loop"] = Value(loop);
    Execute(statement.bodies[0], inner, out);
    completed_one |= jump_ == Jump::kNone;
    if (std::exchange(jump_, Jump::kNone) == Jump::kBreak) break;
  }
  loop->Close();
  if (!completed_one) Execute(statement.bodies[1], Inside(scope), out);
}

void Interpreter::Assign(const Expression& target, const Value& value, const ScopePtr& scope) {
  if (target.kind == ExpressionKind::kName) {
    scope->values[target.name.view()] = value;
  } else if (target.kind == ExpressionKind::kAttribute) {
    Evaluate(target.operands[0], scope).object().SetAttribute(target.name, value);
  } else {
    const std::vector<Value> items = Iterate(context_, value);
    if (items.size() != target.operands.size()) {
      Fail("cannot unpack ", std::to_string(items.size()), " values into ",
           std::to_string(target.operands.size()), " names");
    }
    for (size_t i = 0; i < items.size(); ++i) Assign(target.operands[i], items[i], scope);
  }
}

}  // namespace nibble::jinja
