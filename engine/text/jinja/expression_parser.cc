#include "engine/text/jinja/expression_parser.h"

#include <optional>

#include "engine/text/jinja/numbers.h"

namespace nibble::jinja {
namespace {

struct OperatorSpelling {
  std::string_view word;
  Operator op;
  int level;  // Higher binds tighter.
};

constexpr int kComparisonLevel = 0;
constexpr int kPowerLevel = 4;

constexpr OperatorSpelling kOperatorSpellings[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0},
    {"<", Operator::kLess, 0},         {"<=", Operator::kLessOrEqual, 0},
    {">", Operator::kGreater, 0},      {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},     {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},     {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, 4},
};

std::optional<Operator> AcceptOperator(TokenStream& tokens, int level) {
  if (level == kComparisonLevel && tokens.At("in", 1) && tokens.Accept("not")) {
    tokens.Take();
    return Operator::kNotIn;
  }
  for (const OperatorSpelling& spelling : kOperatorSpellings) {
    if (spelling.level == level && tokens.Accept(spelling.word)) return spelling.op;
  }
  return std::nullopt;
}

Expression WithName(const Text& name, Expression expression) {
  expression.name = name;
  return expression;
}

}  // namespace

void AddOperand(Expression& parent, Expression operand) {
  constexpr int kMaxHeight = kMaxRecursion / 2;
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) {
    Fail("an expression is more than ", std::to_string(kMaxHeight), " levels deep");
  }
  parent.operands.push_back(std::move(operand));
}

Expression MakeLiteral(Value value) { return {.literal = std::move(value)}; }

Expression ExpressionParser::Parse() {
  const DepthGuard guard = tokens_.Nest();
  Expression result = ParseOr();
  while (tokens_.Accept("if")) {
    result = MakeExpression(ExpressionKind::kConditional, std::move(result), ParseOr());
    AddOperand(result, tokens_.Accept("else") ? Parse() : MakeLiteral(Value::Undefined()));
  }
  return result;
}

bool ExpressionParser::AtTupleEnd() const {
  return tokens_.At(TokenKind::kOutputEnd) || tokens_.At(TokenKind::kBlockEnd) || tokens_.At(")");
}

Expression ExpressionParser::ParseTuple(bool allows_conditional) {
  Expression first = allows_conditional ? Parse() : ParseOr();
  if (!tokens_.At(",")) return first;
  Expression tuple = MakeExpression(ExpressionKind::kTuple, std::move(first));
  while (tokens_.Accept(",") && !AtTupleEnd()) {
    AddOperand(tuple, allows_conditional ? Parse() : ParseOr());
  }
  return tuple;
}

Expression ExpressionParser::ParseName() {
  return {.kind = ExpressionKind::kName,
          .name = Text(tokens_.Expect(TokenKind::kName, "a name").text)};
}

Expression ExpressionParser::ParseSingleTarget() {
  if (tokens_.Accept("(")) {
    Expression target = ParseTarget();
    tokens_.Expect(")");
    return target;
  }
  Expression name = ParseName();
  if (!tokens_.Accept(".")) return name;
  return WithName(ParseName().name, MakeExpression(ExpressionKind::kAttribute, std::move(name)));
}

Expression ExpressionParser::ParseTarget() {
  const DepthGuard guard = tokens_.Nest();
  Expression first = ParseSingleTarget();
  if (!tokens_.At(",")) return first;
  Expression tuple = MakeExpression(ExpressionKind::kTuple, std::move(first));
  while (tokens_.Accept(",") && !AtTupleEnd()) AddOperand(tuple, ParseSingleTarget());
  return tuple;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  while (tokens_.Accept("or")) {
    left = MakeExpression(ExpressionKind::kOr, std::move(left), ParseAnd());
  }
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  while (tokens_.Accept("and")) {
    left = MakeExpression(ExpressionKind::kAnd, std::move(left), ParseNot());
  }
  return left;
}

Expression ExpressionParser::ParseNot() {
  if (!tokens_.Accept("not")) return ParseComparison();
  const DepthGuard guard = tokens_.Nest();
  return MakeExpression(ExpressionKind::kNot, ParseNot());
}

Expression ExpressionParser::ParseComparison() {
  Expression chain = MakeExpression(ExpressionKind::kComparison, ParseBinary(kComparisonLevel + 1));
  while (const std::optional<Operator> op = AcceptOperator(tokens_, kComparisonLevel)) {
    AddOperand(chain, MakeExpression(ExpressionKind::kLink, ParseBinary(kComparisonLevel + 1)));
    chain.operands.back().op = *op;
  }
  return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
}

Expression ExpressionParser::ParseBinary(int level) {
  if (level > kPowerLevel) return ParseFiltersAndTests(ParseSigned());
  Expression left = ParseBinary(level + 1);
  while (const std::optional<Operator> op = AcceptOperator(tokens_, level)) {
    left = MakeExpression(ExpressionKind::kBinary, std::move(left), ParseBinary(level + 1));
    left.op = *op;
  }
  return left;
}

Expression ExpressionParser::ParseSigned() {
  if (!tokens_.At("-") && !tokens_.At("+")) return ParsePostfix(ParsePrimary());
  const DepthGuard guard = tokens_.Nest();
  const bool is_minus = tokens_.Take().text == "-";
  Expression negated = MakeExpression(ExpressionKind::kNegate, ParseSigned());
  if (is_minus) return negated;
  return MakeExpression(ExpressionKind::kNegate, std::move(negated));
}

Expression ExpressionParser::ParseFiltersAndTests(Expression subject) {
  while (true) {
    if (tokens_.Accept("|")) {
      subject = ParseFilter(std::move(subject));
    } else if (tokens_.Accept("is")) {
      subject = ParseTest(std::move(subject));
    } else if (tokens_.At("(")) {
      subject = ParseCall(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::ParseFilter(Expression subject) {
  Expression filter = MakeExpression(ExpressionKind::kFilter, std::move(subject));
  filter.name = ParseName().name;
  if (tokens_.At("(")) ParseArguments(filter);
  return filter;
}

Expression ExpressionParser::ParseTest(Expression subject) {
  const bool is_negated = tokens_.Accept("not");
  Expression test = MakeExpression(ExpressionKind::kTest, std::move(subject));
  test.name = ParseName().name;
  // One argument needs no brackets: `x is divisibleby 3`.
  const bool at_operand = tokens_.At(TokenKind::kName) || tokens_.At(TokenKind::kString) ||
                          tokens_.At(TokenKind::kInteger) || tokens_.At(TokenKind::kFloat) ||
                          tokens_.At("[") || tokens_.At("{");
  if (tokens_.At("(")) {
    ParseArguments(test);
  } else if (at_operand && !tokens_.At("else") && !tokens_.At("or") && !tokens_.At("and")) {
    AddOperand(test, ParsePostfix(ParsePrimary()));
  }
  if (!is_negated) return test;
  return MakeExpression(ExpressionKind::kNot, std::move(test));
}

Expression ExpressionParser::ParsePostfix(Expression subject) {
  while (true) {
    if (tokens_.Accept("[")) {
      subject = ParseSubscript(std::move(subject));
      tokens_.Expect("]");
    } else if (tokens_.At("(")) {
      subject = ParseCall(std::move(subject));
    } else if (!tokens_.Accept(".")) {
      return subject;
    } else if (tokens_.At(TokenKind::kInteger)) {
      subject = MakeExpression(ExpressionKind::kItem, std::move(subject), ParseNumber());
    } else {
      subject = MakeExpression(ExpressionKind::kAttribute, std::move(subject));
      subject.name = ParseName().name;
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression subject) {
  const auto parse_bound = [this] {
    return tokens_.At(":") || tokens_.At("]") ? MakeLiteral({}) : Parse();
  };
  Expression result = MakeExpression(ExpressionKind::kItem, std::move(subject), parse_bound());
  if (!tokens_.Accept(":")) return result;
  result.kind = ExpressionKind::kSlice;
  AddOperand(result, parse_bound());
  AddOperand(result, tokens_.Accept(":") ? parse_bound() : MakeLiteral({}));
  return result;
}

Expression ExpressionParser::ParseCall(Expression function) {
  Expression call = MakeExpression(ExpressionKind::kCall, std::move(function));
  ParseArguments(call);
  return call;
}

void ExpressionParser::ParseArguments(Expression& call) {
  tokens_.Expect("(");
  while (!tokens_.Accept(")")) {
    if (tokens_.Accept("*")) {
      AddOperand(call, MakeExpression(ExpressionKind::kSpread, Parse()));
    } else if (tokens_.Accept("**")) {
      AddOperand(call, MakeExpression(ExpressionKind::kSpreadKeywords, Parse()));
    } else if (tokens_.At("=", 1)) {
      const Text name = ParseName().name;
      tokens_.Take();
      AddOperand(call, WithName(name, MakeExpression(ExpressionKind::kKeyword, Parse())));
    } else {
      AddOperand(call, Parse());
    }
    if (!tokens_.At(")")) tokens_.Expect(",");
  }
}

Expression ExpressionParser::ParsePrimary() {
  if (tokens_.Accept("true") || tokens_.Accept("True")) return MakeLiteral(Value(true));
  if (tokens_.Accept("false") || tokens_.Accept("False")) return MakeLiteral(Value(false));
  if (tokens_.Accept("none") || tokens_.Accept("None")) return MakeLiteral({});
  if (tokens_.At(TokenKind::kName)) return ParseName();
  if (tokens_.At(TokenKind::kInteger) || tokens_.At(TokenKind::kFloat)) return ParseNumber();
  if (tokens_.At(TokenKind::kString)) {
    std::string joined;
    while (tokens_.At(TokenKind::kString)) joined += tokens_.Take().text;
    return MakeLiteral(Value(Text(joined)));
  }
  if (tokens_.Accept("[")) return ParseCollection(ExpressionKind::kList, "]");
  if (tokens_.Accept("{")) return ParseCollection(ExpressionKind::kDict, "}");
  if (!tokens_.Accept("(")) tokens_.FailExpected("an expression");
  Expression inner = tokens_.At(")") ? MakeExpression(ExpressionKind::kTuple) : ParseTuple(true);
  tokens_.Expect(")");
  return inner;
}

Expression ExpressionParser::ParseNumber() {
  const Token& token = tokens_.Take();
  if (token.kind == TokenKind::kInteger) {
    if (const auto number = ParseInteger(token.text, 0)) {
      return MakeLiteral(Value::Integer(*number));
    }
  } else if (const auto number = ParseFloat(token.text)) {
    return MakeLiteral(Value(*number));
  }
  Fail("the number '", token.text, "' is malformed or too large");
}

Expression ExpressionParser::ParseCollection(ExpressionKind kind, std::string_view closer) {
  Expression collection{kind};
  while (!tokens_.Accept(closer)) {
    AddOperand(collection, Parse());
    if (kind == ExpressionKind::kDict) {
      tokens_.Expect(":");
      AddOperand(collection, Parse());
    }
    if (!tokens_.At(closer)) tokens_.Expect(",");
  }
  return collection;
}

}  // namespace nibble::jinja
