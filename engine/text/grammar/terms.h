// Languages as expressions, each stored once. The automaton's state is such a term: the language of
// all that may still be written. Reading a symbol takes the term's derivative (Brzozowski, 1964).
//
// Without Both and Not, every term but kNothing can be finished, so a mask has no dead ends.
#pragma once

#include <bitset>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/machine.h"

namespace nibble::grammar {

using ByteSet = std::bitset<256>;

// A byte, or a control token.
using Symbol = int32_t;
constexpr Symbol kNoSymbol = -1;
constexpr Symbol SymbolOfToken(int32_t token) { return 256 + token; }

constexpr TermId kNothing = 0;  // Matches no text.
constexpr TermId kEpsilon = 1;  // Matches the empty text.

struct Term {
  enum class Kind : uint8_t {
    kConstant,
    kBytes,    // `left` numbers a set.
    kToken,    // `left` is the symbol.
    kThen,     // `left`, then `right`.
    kEither,   // A list in descending order: `left`, and the rest in `right`.
    kRepeat,   // `left`, `counts` times.
    kRule,     // `left` numbers a rule.
    kMachine,  // Machine `left` in state `right`, for `counts` more characters.
    kSearch,   // Search `left`, having seen `counts.min` bytes of its trigger `right`.
    kBoth,
    kNot,
  };

  Kind kind = Kind::kConstant;
  bool nullable = false;  // It matches the empty text.
  bool may_stop = false;  // The reply may end here, whatever should follow.
  int32_t left = 0;
  int32_t right = 0;
  Counts counts;
  uint64_t starts = 0;  // Has bit symbol % 64 of every symbol that it can start with.
};

// Free text that ends with the first trigger.
struct Search {
  struct Trigger {
    std::string text;  // Either of these two sets it off.
    Symbol token = kNoSymbol;
    TermId then = kEpsilon;
  };

  std::vector<Trigger> triggers;
  bool may_stop = false;
};

// Every method that makes a term spends from the budget, and throws when that has run out.
class Terms {
 public:
  Terms();

  TermId Bytes(const ByteSet& set);
  TermId Text(std::string_view text);
  TermId Token(int32_t token);
  TermId Then(TermId first, TermId second);
  TermId Sequence(std::initializer_list<TermId> parts);
  TermId Either(TermId first, TermId second);
  TermId AnyOf(std::span<const TermId> choices);
  TermId Repeat(TermId part, Counts counts);
  TermId Both(TermId first, TermId second);
  TermId Not(TermId term);
  TermId Run(Machine machine, Counts length);
  TermId Find(Search search);

  // A rule stands for a body that contains it, but neither starts with it nor is nullable.
  TermId NewRule();
  void Define(TermId rule, TermId body);
  bool EveryRuleCanFinish();

  TermId Derive(TermId term, Symbol symbol) { return Derive(term, symbol, 0); }
  TermId DeriveText(TermId term, std::string_view text);

  // Ends compiling. The terms made so far have the same ids in every copy of this object.
  void Freeze();
  // The term here for one of `from`, which is this object or shares its frozen terms. Counts that
  // cannot run out within `horizon` symbols are replaced, so that states that differ only by those
  // become one.
  TermId Import(const Terms& from, TermId term, int horizon = kNoLimit);

  const Term& operator[](TermId term) const { return terms_[term]; }
  const std::vector<ByteSet>& sets() const { return sets_; }
  const std::vector<Symbol>& tokens() const { return tokens_; }  // Those that are named.
  Budget& budget() { return budget_; }
  size_t bytes() const;

 private:
  struct Derivative {
    Symbol symbol = kNoSymbol;
    TermId term = kNothing;
  };
  struct Importer;

  TermId Intern(const Term& term);
  TermId& SlotOf(const Term& term);
  TermId EitherOfPending(size_t begin);  // Takes the terms of pending_ from `begin` on.
  TermId MachineAt(int machine, int state, Counts length);
  TermId SearchAt(int search, int trigger, int num_seen);

  TermId Derive(TermId id, Symbol symbol, int depth);
  TermId DeriveAnew(TermId id, Symbol symbol, int depth);
  TermId DeriveList(TermId id, Symbol symbol, int depth);
  TermId DeriveMachine(const Term& term, Symbol symbol, int depth);
  TermId DeriveSearch(const Term& term, Symbol symbol);

  std::vector<Term> terms_;
  // By term. One each is enough for a shared part to be derived once for each symbol read.
  std::vector<Derivative> last_derivatives_;
  std::vector<TermId> slots_;    // An open hash table of terms_, in which kNothing is a free slot.
  std::vector<TermId> pending_;  // A stack of the alternatives being collected.
  TermId num_frozen_ = 0;

  std::vector<ByteSet> sets_;
  std::unordered_map<ByteSet, TermId> set_terms_;
  std::vector<Symbol> tokens_;
  std::vector<TermId> rule_bodies_;
  std::vector<Machine> machines_;
  size_t machine_bytes_ = 0;
  std::vector<Search> searches_;
  Budget budget_;
};

}  // namespace nibble::grammar
