// Compiles constraints for one vocabulary, and remembers the recent ones and their masks.
#pragma once

#include <memory>

#include "engine/text/grammar/constraint.h"
#include "engine/text/grammar/grammar.h"

namespace nibble {

class Tokenizer;

class GrammarCompiler {
 public:
  // `vocab_size` is the model's, which may exceed the tokenizer's. The tokenizer must outlive this,
  // but not the grammars. It is first read by Compile, so starting costs nothing.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size);
  ~GrammarCompiler();

  // From any number of threads. Throws Error(kInvalidArgument), naming the keyword or the limit.
  std::shared_ptr<const Grammar> Compile(const Constraint& constraint) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
