// The methods of Terms that run while a reply is written.
#include <string>
#include <unordered_map>

#include "engine/text/grammar/terms.h"

namespace nibble::grammar {
namespace {

// Bounds the stack. An open array or object takes about three levels.
constexpr int kMaxTermDepth = 1500;

void CheckTermDepth(int depth) {
  if (depth > kMaxTermDepth) Refuse("the reply is nested too deeply for its constraint");
}

}  // namespace

TermId Terms::DeriveText(TermId term, std::string_view text) {
  for (const char byte : text) term = Derive(term, static_cast<uint8_t>(byte));
  return term;
}

TermId Terms::Derive(TermId id, Symbol symbol, int depth) {
  budget_.Spend(1);
  if ((terms_[id].starts >> symbol % 64 & 1) == 0) return kNothing;
  if (last_derivatives_[id].symbol != symbol) {
    CheckTermDepth(depth);
    const TermId derivative = DeriveAnew(id, symbol, depth + 1);
    last_derivatives_[id] = {symbol, derivative};
  }
  return last_derivatives_[id].term;
}

TermId Terms::DeriveAnew(TermId id, Symbol symbol, int depth) {
  const Term term = terms_[id];  // A copy, since terms_ grows.
  switch (term.kind) {
    case Term::Kind::kConstant:
      break;
    case Term::Kind::kBytes:
      return symbol < 256 && sets_[term.left][symbol] ? kEpsilon : kNothing;
    case Term::Kind::kToken:
      return symbol == term.left ? kEpsilon : kNothing;
    case Term::Kind::kThen:
      if (!terms_[term.left].nullable) return Then(Derive(term.left, symbol, depth), term.right);
      return DeriveList(id, symbol, depth);
    case Term::Kind::kEither:
      return DeriveList(id, symbol, depth);
    case Term::Kind::kRepeat: {
      const TermId head = Derive(term.left, symbol, depth);
      return head == kNothing ? head : Then(head, Repeat(term.left, term.counts.After(1)));
    }
    case Term::Kind::kRule:
      return Derive(rule_bodies_[term.left], symbol, depth);
    case Term::Kind::kMachine:
      return DeriveMachine(term, symbol, depth);
    case Term::Kind::kSearch:
      return DeriveSearch(term, symbol);
    case Term::Kind::kBoth: {
      const TermId left = Derive(term.left, symbol, depth);
      return Both(left, Derive(term.right, symbol, depth));
    }
    case Term::Kind::kNot:
      return Not(Derive(term.left, symbol, depth));
  }
  return kNothing;
}

// Alternatives, and sequences of optional parts, may be too long to recurse along.
TermId Terms::DeriveList(TermId id, Symbol symbol, int depth) {
  const size_t begin = pending_.size();
  for (Term term = terms_[id]; term.kind == Term::Kind::kEither ||
                               (term.kind == Term::Kind::kThen && terms_[term.left].nullable);
       term = terms_[id]) {
    const TermId head = Derive(term.left, symbol, depth);
    pending_.push_back(term.kind == Term::Kind::kThen ? Then(head, term.right) : head);
    id = term.right;
  }
  const TermId last = Derive(id, symbol, depth);
  pending_.push_back(last);
  return EitherOfPending(begin);
}

TermId Terms::DeriveMachine(const Term& term, Symbol symbol, int depth) {
  const size_t begin = pending_.size();
  for (const Machine::Edge& edge : machines_[term.left].state(term.right).edges) {
    const TermId head = Derive(edge.character, symbol, depth);
    if (head == kNothing) continue;
    pending_.push_back(Then(head, MachineAt(term.left, edge.next, term.counts.After(1))));
  }
  return EitherOfPending(begin);
}

TermId Terms::DeriveSearch(const Term& term, Symbol symbol) {
  const std::vector<Search::Trigger>& triggers = searches_[term.left].triggers;
  std::string seen;
  if (symbol < 256 && !triggers.empty()) {
    seen = triggers[term.right].text.substr(0, term.counts.min) + static_cast<char>(symbol);
  }
  budget_.Spend(triggers.size() * (1 + seen.size()));
  const size_t begin = pending_.size();
  for (const Search::Trigger& trigger : triggers) {
    if (symbol == trigger.token || (!trigger.text.empty() && seen.ends_with(trigger.text))) {
      pending_.push_back(trigger.then);
    }
  }
  if (pending_.size() > begin) return EitherOfPending(begin);
  for (std::string_view end = seen; !end.empty(); end.remove_prefix(1)) {
    for (int i = 0; i < std::ssize(triggers); ++i) {
      if (triggers[i].text.starts_with(end)) {
        return SearchAt(term.left, i, static_cast<int>(end.size()));
      }
    }
  }
  return SearchAt(term.left, 0, 0);
}

struct Terms::Importer {
  TermId Copy(TermId id, int depth) {
    if (id < to.num_frozen_) return id;
    if (const auto found = copies.find(id); found != copies.end()) return found->second;
    CheckTermDepth(depth);
    const TermId copy = CopyAnew(id, depth + 1);
    return copies[id] = copy;
  }

  TermId CopyAnew(TermId id, int depth) {
    Term term = from[id];
    switch (term.kind) {
      case Term::Kind::kThen: {
        const TermId head = Copy(term.left, depth);
        return to.Then(head, Copy(term.right, depth));
      }
      case Term::Kind::kEither: {
        std::vector<TermId> choices;
        for (; from[id].kind == Term::Kind::kEither; id = from[id].right) {
          choices.push_back(Copy(from[id].left, depth));
        }
        choices.push_back(Copy(id, depth));
        return to.AnyOf(choices);
      }
      case Term::Kind::kRepeat:
        if (term.counts.max > horizon) term.counts.max = kNoLimit;
        if (term.counts.min > horizon) term.counts.min = horizon + 1;
        break;
      case Term::Kind::kMachine:
        if (horizon != kNoLimit) term.counts = to.machines_[term.left].Within(horizon, term.counts);
        break;
      default:
        break;
    }
    return to.Intern(term);  // What it refers to is frozen.
  }

  const Terms& from;
  Terms& to;
  int horizon;
  std::unordered_map<TermId, TermId> copies;
};

TermId Terms::Import(const Terms& from, TermId term, int horizon) {
  return Importer{from, *this, horizon, {}}.Copy(term, 0);
}

}  // namespace nibble::grammar
