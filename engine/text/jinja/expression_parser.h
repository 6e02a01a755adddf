// Parses expressions with Jinja's precedence, which is not quite Python's: `**` groups to the left
// and binds looser than a sign, `~` lies between `+` and `*`, and filters bind tighter than both.
#pragma once

#include <cstddef>
#include <utility>

#include "engine/text/jinja/syntax.h"
#include "engine/text/jinja/token_stream.h"

namespace nibble::jinja {

// Throws if the tree grows too tall to evaluate.
void AddOperand(Expression& parent, Expression operand);

template <typename... Operands>
Expression MakeExpression(ExpressionKind kind, Operands... operands) {
  Expression expression{kind};
  (AddOperand(expression, std::move(operands)), ...);
  return expression;
}

Expression MakeLiteral(Value value);

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression Parse();
  // One expression, or several with commas and no brackets. After `if` and `for ... in`, an `if`
  // belongs to the tag, so there `allows_conditional` is false.
  Expression ParseTuple(bool allows_conditional);
  // What is assigned to: a name, `namespace.name`, or a tuple of targets.
  Expression ParseTarget();
  Expression ParseName();
  // `name` or `name(arguments)`, applied to `subject`.
  Expression ParseFilter(Expression subject);

 private:
  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseBinary(int level);
  Expression ParseSigned();
  Expression ParseFiltersAndTests(Expression subject);
  Expression ParseTest(Expression subject);
  Expression ParsePostfix(Expression subject);
  Expression ParseSubscript(Expression subject);
  Expression ParseCall(Expression function);
  void ParseArguments(Expression& call);
  Expression ParsePrimary();
  Expression ParseNumber();
  Expression ParseCollection(ExpressionKind kind, std::string_view closer);
  Expression ParseSingleTarget();
  bool AtTupleEnd() const;

  TokenStream& tokens_;
};

}  // namespace nibble::jinja
