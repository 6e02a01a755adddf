// Runs a syntax tree. expressions.cc evaluates expressions and statements.cc executes statements.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/syntax.h"

namespace nibble::jinja {

// Serves one render.
class Interpreter {
 public:
  Interpreter(const Dict& variables, size_t max_steps)
      : variables_(variables), context_(max_steps) {}

  Text Run(const Body& body);

 private:
  // Each loop iteration, macro call, `with` and captured block has one; `if` has none. An
  // assignment always goes to the innermost.
  struct Scope {
    std::shared_ptr<Scope> parent;
    std::map<std::string_view, Value> values;
  };
  using ScopePtr = std::shared_ptr<Scope>;

  // A `break` or `continue` on its way out to its loop.
  enum class Jump { kNone, kBreak, kContinue };

  static ScopePtr Inside(const ScopePtr& parent);

  Value Evaluate(const Expression& expression, const ScopePtr& scope);
  Value LookUp(const Text& name, const Scope* scope);
  Value EvaluateCollection(const Expression& expression, const ScopePtr& scope);
  Value EvaluateOperation(const Expression& expression, const ScopePtr& scope);
  Value EvaluateLogic(const Expression& expression, const ScopePtr& scope);
  Value EvaluateComparison(const Expression& expression, const ScopePtr& scope);
  Value EvaluateCall(const Expression& expression, const ScopePtr& scope);
  void AddArgument(const Expression& argument, const ScopePtr& scope, Call& call);
  Value MakeMacro(const Expression& macro, const ScopePtr& scope);
  void BindArguments(const Expression& macro, const Call& call, const ScopePtr& scope);

  Text Capture(const Body& body, const ScopePtr& scope);
  void Execute(const Body& body, const ScopePtr& scope, TextBuilder& out);
  void Execute(const Statement& statement, const ScopePtr& scope, TextBuilder& out);
  void ExecuteIf(const Statement& statement, const ScopePtr& scope, TextBuilder& out);
  void ExecuteWith(const Statement& statement, const ScopePtr& scope, TextBuilder& out);
  void ExecuteFor(const Statement& statement, const Value& iterable, int depth,
                  const ScopePtr& scope, TextBuilder& out);
  void Assign(const Expression& target, const Value& value, const ScopePtr& scope);

  const Dict& variables_;
  Context context_;
  Jump jump_ = Jump::kNone;
  int line_ = 0;
};

}  // namespace nibble::jinja
