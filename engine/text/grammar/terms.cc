// Making terms. Each maker simplifies, which keeps a regular language's derivatives finite.
#include "engine/text/grammar/terms.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace nibble::grammar {
namespace {

constexpr uint64_t kAnyStart = ~uint64_t{0};

}  // namespace

Terms::Terms() : terms_{{}, {.nullable = true}}, last_derivatives_(2), slots_(256) {}

TermId& Terms::SlotOf(const Term& term) {
  auto hash = static_cast<uint64_t>(term.kind);
  for (const int32_t field : {term.left, term.right, term.counts.min, term.counts.max}) {
    hash = (hash + static_cast<uint32_t>(field)) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  }
  for (;; ++hash) {
    TermId& slot = slots_[hash & (slots_.size() - 1)];
    const Term& held = terms_[slot];
    if (slot == kNothing || (held.kind == term.kind && held.left == term.left &&
                             held.right == term.right && held.counts == term.counts)) {
      return slot;
    }
  }
}

TermId Terms::Intern(const Term& term) {
  budget_.Spend(1);
  if (const TermId found = SlotOf(term); found != kNothing) return found;
  budget_.Spend(3);
  if (2 * terms_.size() > slots_.size()) {
    slots_.assign(2 * slots_.size(), kNothing);
    for (TermId id = kEpsilon + 1; id < std::ssize(terms_); ++id) SlotOf(terms_[id]) = id;
  }
  terms_.push_back(term);
  last_derivatives_.emplace_back();
  return SlotOf(term) = static_cast<TermId>(terms_.size()) - 1;
}

TermId Terms::Bytes(const ByteSet& set) {
  if (set.none()) return kNothing;
  if (const auto found = set_terms_.find(set); found != set_terms_.end()) return found->second;
  budget_.Spend(64);
  uint64_t starts = 0;
  for (int byte = 0; byte < 256; ++byte) starts |= static_cast<uint64_t>(set[byte]) << byte % 64;
  const TermId term = Intern(
      {.kind = Term::Kind::kBytes, .left = static_cast<int>(sets_.size()), .starts = starts});
  sets_.push_back(set);
  return set_terms_[set] = term;
}

TermId Terms::Text(std::string_view text) {
  TermId term = kEpsilon;
  for (auto byte = text.rbegin(); byte != text.rend(); ++byte) {
    term = Then(Bytes(ByteSet().set(static_cast<uint8_t>(*byte))), term);
  }
  return term;
}

TermId Terms::Token(int32_t token) {
  const Symbol symbol = SymbolOfToken(token);
  if (std::count(tokens_.begin(), tokens_.end(), symbol) == 0) tokens_.push_back(symbol);
  return Intern({.kind = Term::Kind::kToken, .left = symbol, .starts = kAnyStart});
}

// Nested sequences are not flattened: alternatives then share both their heads and their tails, and
// a state stays small where a union is ambiguous at every level of a document.
TermId Terms::Then(TermId first, TermId second) {
  if (first == kNothing || second == kNothing) return kNothing;
  if (first == kEpsilon) return second;
  if (second == kEpsilon) return first;
  const Term& head = terms_[first];
  const Term& tail = terms_[head.nullable ? second : kNothing];
  return Intern({.kind = Term::Kind::kThen,
                 .nullable = tail.nullable,
                 .may_stop = head.may_stop || tail.may_stop,
                 .left = first,
                 .right = second,
                 .starts = head.starts | tail.starts});
}

TermId Terms::Sequence(std::initializer_list<TermId> parts) {
  TermId term = kEpsilon;
  for (auto part = std::rbegin(parts); part != std::rend(parts); ++part) term = Then(*part, term);
  return term;
}

TermId Terms::Either(TermId first, TermId second) {
  const TermId choices[] = {first, second};
  return AnyOf(choices);
}

TermId Terms::AnyOf(std::span<const TermId> choices) {
  pending_.insert(pending_.end(), choices.begin(), choices.end());
  return EitherOfPending(pending_.size() - choices.size());
}

TermId Terms::EitherOfPending(size_t begin) {
  const auto first = [&] { return pending_.begin() + static_cast<ptrdiff_t>(begin); };
  pending_.erase(std::remove(first(), pending_.end(), kNothing), pending_.end());
  const bool is_single = pending_.size() == begin + 1;
  for (size_t i = begin; i < pending_.size() && !is_single; ++i) {
    const Term& term = terms_[pending_[i]];
    if (term.kind != Term::Kind::kEither) continue;
    budget_.Spend(1);
    pending_[i] = term.left;
    pending_.push_back(term.right);
  }
  std::sort(first(), pending_.end());
  pending_.erase(std::unique(first(), pending_.end()), pending_.end());
  TermId list = begin < pending_.size() ? pending_[begin] : kNothing;
  for (size_t i = begin + 1; i < pending_.size(); ++i) {
    const Term& head = terms_[pending_[i]];
    const Term& rest = terms_[list];
    list = Intern({.kind = Term::Kind::kEither,
                   .nullable = head.nullable || rest.nullable,
                   .may_stop = head.may_stop || rest.may_stop,
                   .left = pending_[i],
                   .right = list,
                   .starts = head.starts | rest.starts});
  }
  pending_.resize(begin);
  return list;
}

TermId Terms::Repeat(TermId part, Counts counts) {
  if (counts.max < counts.min) return kNothing;
  const Term& term = terms_[part];
  if (term.nullable) counts.min = 0;
  if (term.kind == Term::Kind::kConstant || counts.max == 0) {
    return counts.min == 0 ? kEpsilon : kNothing;
  }
  return Intern({.kind = Term::Kind::kRepeat,
                 .nullable = counts.min == 0,
                 .may_stop = term.may_stop,
                 .left = part,
                 .counts = counts,
                 .starts = term.starts});
}

TermId Terms::Both(TermId first, TermId second) {
  if (first == kNothing || second == kNothing) return kNothing;
  return Intern({.kind = Term::Kind::kBoth,
                 .nullable = terms_[first].nullable && terms_[second].nullable,
                 .left = first,
                 .right = second,
                 .starts = terms_[first].starts & terms_[second].starts});
}

TermId Terms::Not(TermId term) {
  return Intern({.kind = Term::Kind::kNot,
                 .nullable = !terms_[term].nullable,
                 .left = term,
                 .starts = kAnyStart});
}

TermId Terms::Run(Machine machine, Counts length) {
  machine_bytes_ += machine.bytes();
  machines_.push_back(std::move(machine));
  return MachineAt(static_cast<int>(machines_.size()) - 1, 0, length);
}

TermId Terms::MachineAt(int machine, int state, Counts length) {
  if (!machines_[machine].CanFinish(state, length)) return kNothing;
  return Intern({.kind = Term::Kind::kMachine,
                 .nullable = length.min == 0 && machines_[machine].state(state).accepts,
                 .left = machine,
                 .right = state,
                 .counts = length,
                 .starts = kAnyStart});
}

TermId Terms::Find(Search search) {
  if (search.triggers.empty() && !search.may_stop) return kNothing;
  for (const Search::Trigger& trigger : search.triggers) {
    // So that sets() and tokens() tell its symbols from the others.
    Text(trigger.text);
    if (trigger.token != kNoSymbol) Token(trigger.token - SymbolOfToken(0));
  }
  searches_.push_back(std::move(search));
  return SearchAt(static_cast<int>(searches_.size()) - 1, 0, 0);
}

TermId Terms::SearchAt(int search, int trigger, int num_seen) {
  return Intern({.kind = Term::Kind::kSearch,
                 .may_stop = searches_[search].may_stop,
                 .left = search,
                 .right = trigger,
                 .counts = {.min = num_seen},
                 .starts = kAnyStart});
}

TermId Terms::NewRule() {
  rule_bodies_.push_back(kNothing);
  return Intern({.kind = Term::Kind::kRule,
                 .left = static_cast<int>(rule_bodies_.size()) - 1,
                 .starts = kAnyStart});
}

void Terms::Define(TermId rule, TermId body) { rule_bodies_[terms_[rule].left] = body; }

bool Terms::EveryRuleCanFinish() {
  std::vector<bool> finishes(terms_.size());
  const auto can_finish = [&](const Term& term) -> bool {
    switch (term.kind) {
      case Term::Kind::kThen:
        return finishes[term.left] && finishes[term.right];
      case Term::Kind::kEither:
        return finishes[term.left] || finishes[term.right];
      case Term::Kind::kRepeat:
        return term.nullable || finishes[term.left];
      case Term::Kind::kRule:
        return finishes[rule_bodies_[term.left]];
      default:
        return true;
    }
  };
  for (bool grew = !rule_bodies_.empty(); std::exchange(grew, false);) {
    budget_.Spend(terms_.size() / 4);
    for (size_t id = kEpsilon; id < terms_.size(); ++id) {
      if (!finishes[id] && can_finish(terms_[id])) finishes[id] = grew = true;
    }
  }
  return std::all_of(rule_bodies_.begin(), rule_bodies_.end(),
                     [&](TermId body) -> bool { return finishes[body]; });
}

void Terms::Freeze() {
  num_frozen_ = static_cast<TermId>(terms_.size());
  last_derivatives_.assign(terms_.size(), {});  // Some were taken before a rule had its body.
}

size_t Terms::bytes() const {
  return terms_.capacity() * (sizeof(Term) + sizeof(Derivative)) + slots_.size() * sizeof(TermId) +
         sets_.size() * 3 * sizeof(ByteSet) + machine_bytes_;
}

}  // namespace nibble::grammar
