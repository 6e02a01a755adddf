#include "engine/text/grammar/compiler.h"

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "engine/text/grammar/automaton.h"
#include "engine/text/grammar/lowering.h"

namespace nibble {
namespace grammar {

constexpr size_t kMaxCachedGrammars = 512;

// Lends its cursors one automaton, and starts a new one when that has grown too large.
class CompiledGrammar : public Grammar {
 public:
  CompiledGrammar(const Constraint& constraint, std::shared_ptr<const Vocabulary> vocabulary,
                  size_t growth_bytes)
      : vocabulary_(std::move(vocabulary)),
        lowered_(LowerConstraint(constraint, *vocabulary_)),
        max_bytes_(lowered_.terms.bytes() + growth_bytes) {}

  std::unique_ptr<GrammarCursor> Start() const override { return std::make_unique<Cursor>(*this); }
  size_t bytes() const { return lowered_.terms.bytes() + automaton_bytes_; }

 private:
  class Cursor : public GrammarCursor {
   public:
    explicit Cursor(const CompiledGrammar& grammar)
        : grammar_(grammar), state_(grammar.lowered_.start) {}

    void Advance(int32_t token) override {
      const std::lock_guard lock(grammar_.mutex_);
      CatchUp();
      const TermId next = automaton_->Advance(state_, token);
      if (next == kNothing) {
        throw Error(ErrorKind::kInternal,
                    "the constraint does not allow the token " + std::to_string(token));
      }
      state_ = next;
    }

    std::shared_ptr<const TokenMask> Mask() override {
      const std::lock_guard lock(grammar_.mutex_);
      CatchUp();
      try {
        std::shared_ptr<const TokenMask> mask = automaton_->MaskOf(state_);
        grammar_.automaton_bytes_ = automaton_->bytes();
        return mask;
      } catch (const Error&) {
        grammar_.automaton_.reset();  // It has grown by a whole budget.
        throw;
      }
    }

   private:
    void CatchUp() {
      const std::shared_ptr<Automaton>& current = grammar_.Current();
      if (automaton_ == current) return;
      if (automaton_) state_ = current->Adopt(*automaton_, state_);
      automaton_ = current;
    }

    const CompiledGrammar& grammar_;
    std::shared_ptr<Automaton> automaton_;  // Which state_ belongs to.
    TermId state_;
  };

  const std::shared_ptr<Automaton>& Current() const {
    if (!automaton_ || automaton_->bytes() > max_bytes_) {
      automaton_ = std::make_shared<Automaton>(lowered_.terms, lowered_.strings, vocabulary_);
    }
    return automaton_;
  }

  const std::shared_ptr<const Vocabulary> vocabulary_;
  const LoweredConstraint lowered_;
  const size_t max_bytes_;
  mutable std::mutex mutex_;  // Guards every automaton of this grammar.
  mutable std::shared_ptr<Automaton> automaton_;
  mutable std::atomic<size_t> automaton_bytes_ = 0;
};

// A text that only equal constraints have. Making it checks the limits on size.
class CacheKey {
 public:
  explicit CacheKey(const Constraint& constraint) { Append(constraint, 0, {}); }

  const std::string& text() const { return key_; }
  // A refusal names a field, so it stands only for constraints that came from the same ones.
  std::string refusal_text() const { return fields_ + "!" + key_; }

 private:
  void Append(const Constraint& constraint, int depth, const std::string& outer_field) {
    const std::string& field = constraint.field.empty() ? outer_field : constraint.field;
    const auto refuse = [&](const std::string& problem) {
      throw Error(ErrorKind::kInvalidArgument, "the constraint " + problem, field);
    };
    if (depth > kMaxNesting) refuse("nests more than " + std::to_string(kMaxNesting) + " levels");
    std::string_view text = constraint.text;
    int64_t schema_number = 0;
    if (constraint.kind == Constraint::Kind::kSchema) {
      const auto [entry, is_new] = schemas_.try_emplace(text, std::ssize(schemas_));
      schema_number = entry->second;
      if (!is_new) text = {};
    }
    if (key_.size() + text.size() > kMaxConstraintBytes) {
      refuse("is larger than " + std::to_string(kMaxConstraintBytes) + " bytes");
    }
    for (const int64_t number : std::initializer_list<int64_t>{
             static_cast<int>(constraint.kind), constraint.token, constraint.min_count,
             constraint.max_count, constraint.may_end ? 1 : 0, constraint.lenient ? 1 : 0,
             schema_number, std::ssize(constraint.parts), std::ssize(text)}) {
      key_.append(number == 0 ? "" : std::to_string(number)).append(",");
    }
    key_ += text;
    fields_.append(constraint.field).append(",");
    for (const Constraint& part : constraint.parts) Append(part, depth + 1, field);
  }

  std::string key_;
  std::string fields_;
  // A tool's schema stands wherever a call may, but is compiled once, and so counts once.
  std::map<std::string_view, int64_t> schemas_;
};

class GrammarCache {
 public:
  explicit GrammarCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  // What compiling gave: one of the two, or neither if that is not known.
  struct Result {
    std::shared_ptr<const CompiledGrammar> grammar;
    std::optional<Error> refusal;
  };

  // The result of this key. If there is none yet it is `made`.
  Result Use(const std::string& key, Result made) {
    std::list<Entry> evicted;  // Freed after the lock is.
    const std::lock_guard lock(mutex_);
    auto entry = entries_.begin();
    while (entry != entries_.end() && entry->key != key) ++entry;
    if (entry != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, entry);
    } else if (made.grammar || made.refusal) {
      entries_.push_front({key, std::move(made)});
    } else {
      return {};
    }
    evicted.splice(evicted.begin(), entries_, FirstBeyondLimits(), entries_.end());
    return entries_.front().result;
  }

 private:
  struct Entry {
    std::string key;
    Result result;
  };

  std::list<Entry>::iterator FirstBeyondLimits() {
    size_t bytes = 0;
    auto entry = entries_.begin();
    for (size_t count = 0; entry != entries_.end() && count < kMaxCachedGrammars;
         ++count, ++entry) {
      bytes += entry->key.size() + (entry->result.grammar ? entry->result.grammar->bytes() : 0);
      if (count > 0 && bytes > max_bytes_) break;
    }
    return entry;
  }

  const size_t max_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The last used first.
};

}  // namespace grammar

struct GrammarCompiler::State {
  const Tokenizer& tokenizer;
  const int vocab_size;
  const GrammarCacheLimits limits;

  grammar::GrammarCache cache{limits.total_bytes};
  std::once_flag vocabulary_made{};
  std::shared_ptr<const grammar::Vocabulary> vocabulary{};
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size,
                                 GrammarCacheLimits limits)
    : state_(new State{tokenizer, vocab_size, limits}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::Compile(const Constraint& constraint) const {
  State& state = *state_;
  const grammar::CacheKey key(constraint);
  if (auto cached = state.cache.Use(key.text(), {}).grammar) return cached;
  // Running out of budget takes as long as the slowest success, and clients try again.
  if (const auto refusal = state.cache.Use(key.refusal_text(), {}).refusal) throw Error(*refusal);
  std::call_once(state.vocabulary_made, [&] {
    state.vocabulary = std::make_shared<grammar::Vocabulary>(state.tokenizer, state.vocab_size);
  });
  try {
    auto made = std::make_shared<grammar::CompiledGrammar>(constraint, state.vocabulary,
                                                           state.limits.growth_bytes);
    return state.cache.Use(key.text(), {.grammar = std::move(made)}).grammar;
  } catch (const Error& refusal) {
    state.cache.Use(key.refusal_text(), {.refusal = refusal});
    throw;
  }
}

}  // namespace nibble
