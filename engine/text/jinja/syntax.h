// The syntax tree. Tags that gather a body (block `set`, `filter`, `macro`, `call`, `generation`)
// are written as assignments or outputs of the expressions kCapture and kMacro.
#pragma once

#include <vector>

#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

struct Statement;
using Body = std::vector<Statement>;

// Each comment lists the operands.
enum class ExpressionKind {
  kLiteral,
  kName,
  kList,            // items...
  kTuple,           // items...
  kDict,            // key, value, key, value...
  kAttribute,       // object
  kItem,            // object, key
  kSlice,           // object, start, stop, step
  kCall,            // function, arguments...
  kFilter,          // subject, arguments...
  kTest,            // subject, arguments...
  kKeyword,         // value: the argument `name=value`, or a parameter with a default
  kSpread,          // value: the argument `*value`
  kSpreadKeywords,  // value: the argument `**value`
  kNot,             // value
  kNegate,          // value
  kAnd,             // left, right
  kOr,              // left, right
  kBinary,          // left, right
  kComparison,      // first, links...: `a < b < c`
  kLink,            // right: an operator and what follows it in a comparison
  kConditional,     // then, condition, otherwise
  kCapture,         // The text that `body` writes.
  kMacro,           // parameters...
};

struct Expression {
  ExpressionKind kind = ExpressionKind::kLiteral;
  std::vector<Expression> operands;
  Text name;
  Value literal;
  Operator op = Operator::kAdd;
  Body body;
  // A macro accepts surplus arguments only if its body mentions `varargs` or `kwargs`.
  bool takes_varargs = false;
  bool takes_kwargs = false;
  int height = 1;
};

// Each comment lists the expressions, then the bodies.
enum class StatementKind {
  kOutput,  // value
  kSet,     // target, value
  kIf,      // conditions...; a body for each, and one more for `else`
  kFor,     // target, iterable, and a filter if it has one; the body and that of `else`
  kWith,    // target, value, target, value...; the body
  kBreak,
  kContinue,
};

struct Statement {
  StatementKind kind = StatementKind::kOutput;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
  bool is_recursive = false;
  int line = 0;
};

}  // namespace nibble::jinja
