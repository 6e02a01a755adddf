#include "engine/text/grammar/lowering.h"

#include <map>
#include <utility>

#include "engine/text/grammar/schema.h"

namespace nibble::grammar {
namespace {

class ConstraintLowering {
 public:
  ConstraintLowering(Terms& terms, const Vocabulary& vocabulary)
      : terms_(terms), vocabulary_(vocabulary), syntax_(terms) {}

  TermId Lower(const Constraint& constraint) {
    try {
      const TermId term = LowerKind(constraint);
      if (term == kNothing) Refuse("no text fits the constraint");
      return term;
    } catch (const Error& error) {
      if (!error.field().empty() || constraint.field.empty()) throw;
      throw Error(error.kind(), constraint.field + ": " + error.what(), constraint.field);
    }
  }

  StringTerms strings() const { return syntax_.string_terms(); }

 private:
  using Kind = Constraint::Kind;

  TermId LowerKind(const Constraint& constraint) {
    switch (constraint.kind) {
      case Kind::kText:
      case Kind::kToken:
      case Kind::kMarker: {
        const std::optional<int32_t> token = ControlToken(constraint);
        if (token) return terms_.Token(*token);
        if (ValidUtf8Size(constraint.text) < constraint.text.size()) {
          Refuse("a text is not valid UTF-8");
        }
        return terms_.Text(constraint.text);
      }
      case Kind::kRegex:
        return speller_.Spell(ParseRegex(constraint.text, /*anywhere=*/false, terms_.budget()));
      case Kind::kSchema: {
        TermId& term = schemas_[{constraint.text, constraint.lenient}];
        if (term == kNothing) {
          term = LowerSchema(constraint.text, constraint.lenient, terms_, syntax_);
        }
        return term;
      }
      case Kind::kSequence: {
        const std::vector<TermId> parts = LowerParts(constraint);
        TermId term = kEpsilon;
        for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
          term = terms_.Then(*part, term);
        }
        return term;
      }
      case Kind::kOneOf:
        return terms_.AnyOf(LowerParts(constraint));
      case Kind::kRepeat: {
        const int max =
            constraint.max_count == Constraint::kUnbounded ? kNoLimit : constraint.max_count;
        return terms_.Repeat(Lower(constraint.parts.at(0)), {constraint.min_count, max});
      }
      case Kind::kUntil:
        return LowerUntil(constraint);
    }
    return kNothing;
  }

  std::vector<TermId> LowerParts(const Constraint& constraint) {
    std::vector<TermId> parts;
    parts.reserve(constraint.parts.size());
    for (const Constraint& part : constraint.parts) parts.push_back(Lower(part));
    return parts;
  }

  std::optional<int32_t> ControlToken(const Constraint& constraint) const {
    if (constraint.kind == Kind::kMarker) return vocabulary_.FindControl(constraint.text);
    if (constraint.kind != Kind::kToken) return std::nullopt;
    const int32_t token = constraint.token;
    if (token < 0 || token >= vocabulary_.size() || !vocabulary_.is_control(token)) {
      Refuse("the token " + std::to_string(token) + " is not a control token");
    }
    return token;
  }

  // A marker is a trigger even when it is spelt out, since a reader of the text cannot tell.
  TermId LowerUntil(const Constraint& constraint) {
    Search search{.may_stop = constraint.may_end};
    for (size_t i = 0; i + 1 < constraint.parts.size(); i += 2) {
      const Constraint& trigger = constraint.parts[i];
      const std::optional<int32_t> token = ControlToken(trigger);
      if (trigger.kind > Kind::kMarker || (!token && trigger.text.empty())) {
        Refuse("a trigger must be a control token or some text");
      }
      search.triggers.push_back({trigger.text, token ? SymbolOfToken(*token) : kNoSymbol,
                                 Lower(constraint.parts[i + 1])});
    }
    return terms_.Find(std::move(search));
  }

  Terms& terms_;
  const Vocabulary& vocabulary_;
  JsonSyntax syntax_;
  Speller speller_{terms_, Speller::Style::kPlain};
  std::map<std::pair<std::string_view, bool>, TermId> schemas_;
};

}  // namespace

LoweredConstraint LowerConstraint(const Constraint& constraint, const Vocabulary& vocabulary) {
  LoweredConstraint lowered;
  ConstraintLowering lowering(lowered.terms, vocabulary);
  lowered.start = lowering.Lower(constraint);
  lowered.strings = lowering.strings();
  lowered.terms.Freeze();
  return lowered;
}

}  // namespace nibble::grammar
