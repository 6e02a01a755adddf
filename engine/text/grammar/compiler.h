// Compiles constraints for one vocabulary, and remembers the recent ones, with their masks or the
// reason why they were refused.
#pragma once

#include <cstddef>
#include <memory>

#include "engine/text/grammar/constraint.h"
#include "engine/text/grammar/grammar.h"

namespace nibble {

class Tokenizer;

struct GrammarCacheLimits {
  size_t total_bytes = size_t{256} << 20;  // Past it, the grammars longest unused are forgotten.
  size_t growth_bytes = size_t{32} << 20;  // Past it, one grammar forgets its states and masks.
};

class GrammarCompiler {
 public:
  // `vocab_size` is the model's, which may exceed the tokenizer's. The tokenizer must outlive this,
  // but not the grammars. It is first read by Compile, so starting costs nothing.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size, GrammarCacheLimits limits = {});
  ~GrammarCompiler();

  // From any number of threads. Throws Error(kInvalidArgument), naming the keyword or the limit.
  std::shared_ptr<const Grammar> Compile(const Constraint& constraint) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
