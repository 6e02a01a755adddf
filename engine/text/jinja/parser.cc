#include "engine/text/jinja/parser.h"

#include <initializer_list>
#include <utility>

#include "engine/text/jinja/expression_parser.h"
#include "engine/text/jinja/token_stream.h"

namespace nibble::jinja {
namespace {

template <typename... Expressions>
Statement MakeStatement(StatementKind kind, Expressions... expressions) {
  Statement statement{kind};
  (statement.expressions.push_back(std::move(expressions)), ...);
  return statement;
}

class StatementParser {
 public:
  explicit StatementParser(TokenStream& tokens) : tokens_(tokens), expressions_(tokens) {}

  // Parses up to a tag named in `enders`, and stops at its name. Without any, to the end.
  Body ParseBody(std::initializer_list<std::string_view> enders) {
    const DepthGuard guard = tokens_.Nest();
    Body body;
    while (!tokens_.At(TokenKind::kEnd)) {
      const int line = tokens_.Peek().line;
      if (tokens_.Accept(TokenKind::kBlockBegin)) {
        for (const std::string_view ender : enders) {
          if (tokens_.At(ender)) return body;
        }
        body.push_back(ParseTag());
        tokens_.Expect(TokenKind::kBlockEnd, "'%}'");
      } else {
        body.push_back(MakeStatement(StatementKind::kOutput, ParseOutput()));
      }
      body.back().line = line;
    }
    if (enders.size() > 0) tokens_.Expect(*enders.begin());
    return body;
  }

 private:
  Expression ParseOutput() {
    if (!tokens_.Accept(TokenKind::kOutputBegin)) {
      return MakeLiteral(Value(Text(tokens_.Take().text)));
    }
    Expression value = expressions_.ParseTuple(true);
    tokens_.Expect(TokenKind::kOutputEnd, "'}}'");
    return value;
  }

  Statement ParseTag() {
    const std::string& tag = tokens_.Expect(TokenKind::kName, "the name of a tag").text;
    if (tag == "if") return ParseIf();
    if (tag == "for") return ParseFor();
    if (tag == "set") return ParseSet();
    if (tag == "with") return ParseWith();
    if (tag == "macro") return ParseMacro();
    if (tag == "call") return ParseCallBlock();
    if (tag == "filter") {
      return MakeStatement(StatementKind::kOutput, ParseCapture("endfilter", true));
    }
    if (tag == "generation") {
      return MakeStatement(StatementKind::kOutput, ParseCapture("endgeneration", false));
    }
    if (tag != "break" && tag != "continue") Fail("unknown or misplaced tag '", tag, "'");
    if (!is_in_loop_) Fail("'", tag, "' is outside any loop");
    return {tag == "break" ? StatementKind::kBreak : StatementKind::kContinue};
  }

  // Finishes the tag that opens a body, and parses the body.
  Body ParseInner(std::initializer_list<std::string_view> enders) {
    tokens_.Accept(":");
    tokens_.Expect(TokenKind::kBlockEnd, "'%}'");
    return ParseBody(enders);
  }

  // The same for a tag's last body; this takes the name of the closing tag too.
  Body ParseLast(std::string_view ender) {
    Body body = ParseInner({ender});
    tokens_.Take();
    return body;
  }

  Body ParseElse(std::string_view ender) {
    return tokens_.Take().text == "else" ? ParseLast(ender) : Body();
  }

  Statement ParseIf() {
    Statement statement{StatementKind::kIf};
    do {
      statement.expressions.push_back(expressions_.ParseTuple(false));
      statement.bodies.push_back(ParseInner({"endif", "elif", "else"}));
    } while (tokens_.Accept("elif"));
    statement.bodies.push_back(ParseElse("endif"));
    return statement;
  }

  Statement ParseFor() {
    Statement statement = MakeStatement(StatementKind::kFor, expressions_.ParseTarget());
    tokens_.Expect("in");
    statement.expressions.push_back(expressions_.ParseTuple(false));
    if (tokens_.Accept("if")) statement.expressions.push_back(expressions_.Parse());
    statement.is_recursive = tokens_.Accept("recursive");
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    statement.bodies.push_back(ParseInner({"endfor", "else"}));
    is_in_loop_ = was_in_loop && !statement.is_recursive;
    statement.bodies.push_back(ParseElse("endfor"));
    is_in_loop_ = was_in_loop;
    return statement;
  }

  Statement ParseSet() {
    Statement statement = MakeStatement(StatementKind::kSet, expressions_.ParseTarget());
    statement.expressions.push_back(tokens_.Accept("=") ? expressions_.ParseTuple(true)
                                                        : ParseCapture("endset", false));
    return statement;
  }

  Statement ParseWith() {
    Statement statement{StatementKind::kWith};
    while (!tokens_.At(TokenKind::kBlockEnd)) {
      if (!statement.expressions.empty()) tokens_.Expect(",");
      statement.expressions.push_back(expressions_.ParseTarget());
      tokens_.Expect("=");
      statement.expressions.push_back(expressions_.Parse());
    }
    statement.bodies.push_back(ParseLast("endwith"));
    return statement;
  }

  // A body's text, passed through the filters that its opening tag names.
  Expression ParseCapture(std::string_view ender, bool starts_with_filter) {
    Expression result{ExpressionKind::kCapture};
    if (starts_with_filter) result = expressions_.ParseFilter(std::move(result));
    // The body hangs below the filters, so their number multiplies with the nesting of blocks.
    constexpr int kMaxFilters = 16;
    for (int count = 1; tokens_.Accept("|"); ++count) {
      if (count == kMaxFilters) Fail("a block has too many filters");
      result = expressions_.ParseFilter(std::move(result));
    }
    Expression* capture = &result;
    while (capture->kind == ExpressionKind::kFilter) capture = &capture->operands.front();
    capture->body = ParseLast(ender);
    return result;
  }

  Expression ParseSignature() {
    Expression macro{ExpressionKind::kMacro};
    tokens_.Expect("(");
    while (!tokens_.Accept(")")) {
      if (!macro.operands.empty()) tokens_.Expect(",");
      Expression parameter = expressions_.ParseName();
      if (tokens_.Accept("=")) {
        parameter.kind = ExpressionKind::kKeyword;
        AddOperand(parameter, expressions_.Parse());
      }
      AddOperand(macro, std::move(parameter));
    }
    return macro;
  }

  void ParseMacroBody(Expression& macro, std::string_view ender) {
    const size_t begin = tokens_.position();
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    macro.body = ParseLast(ender);
    is_in_loop_ = was_in_loop;
    macro.takes_varargs = tokens_.HasNameSince(begin, "varargs");
    macro.takes_kwargs = tokens_.HasNameSince(begin, "kwargs");
  }

  Statement ParseMacro() {
    Expression name = expressions_.ParseName();
    Expression macro = ParseSignature();
    macro.name = name.name;
    ParseMacroBody(macro, "endmacro");
    return MakeStatement(StatementKind::kSet, std::move(name), std::move(macro));
  }

  // The body becomes a macro, passed as the argument `caller`.
  Statement ParseCallBlock() {
    Expression caller = tokens_.At("(") ? ParseSignature() : Expression{ExpressionKind::kMacro};
    caller.name = Text("caller");
    Expression call = expressions_.Parse();
    if (call.kind != ExpressionKind::kCall) Fail("the tag 'call' needs a call");
    ParseMacroBody(caller, "endcall");
    AddOperand(call, MakeExpression(ExpressionKind::kKeyword, std::move(caller)));
    call.operands.back().name = Text("caller");
    return MakeStatement(StatementKind::kOutput, std::move(call));
  }

  TokenStream& tokens_;
  ExpressionParser expressions_;
  bool is_in_loop_ = false;
};

}  // namespace

Body ParseTemplate(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    Fail("the template is longer than ", std::to_string(kMaxSourceBytes >> 20), " MiB");
  }
  TokenStream tokens(Tokenize(source));
  try {
    return StatementParser(tokens).ParseBody({});
  } catch (const Error& error) {
    Fail(error.what(), " (line ", std::to_string(tokens.Peek().line), ")");
  }
}

}  // namespace nibble::jinja
