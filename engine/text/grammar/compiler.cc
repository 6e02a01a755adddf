#include "engine/text/grammar/compiler.h"

#include "engine/base/error.h"

namespace nibble {

struct GrammarCompiler::State {};

GrammarCompiler::GrammarCompiler(const Tokenizer& /*tokenizer*/, int /*vocab_size*/) {}
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::Compile(const Constraint& constraint) const {
  throw Error(ErrorKind::kInvalidArgument, "structured output is not supported", constraint.field);
}

}  // namespace nibble
