// Lets Python tests question grammars: `grammar_driver FOLDER`, with a tokenizer's folder, reads a
// JSON array of cases on standard input and writes an array of answers.
//
//   {"constraint", "texts", "prefixes", "num_walks"} -> {"accepted", "allowed", "walks"}
//                                                    or {"error", "field"}
//
// A constraint is [kind, argument...]. A walk draws random tokens until it ends, and is null if it
// has not by kMaxWalkTokens. It fails if a mask differs from trying every token in turn.
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "engine/text/grammar/automaton.h"
#include "engine/text/grammar/compiler.h"
#include "engine/text/grammar/lowering.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "kernels/sampling.h"

namespace nibble {
namespace {

using Json = nlohmann::json;
using Tokens = std::vector<int32_t>;

constexpr size_t kMaxWalkTokens = 600;
constexpr int kPaddingTokens = 40;

Constraint ReadConstraint(const Json& json) {
  const auto kind = json.at(0).get<std::string>();
  const Json& first = json.at(1);
  if (kind == "token") return Constraint::Token(first.get<int32_t>());
  if (kind == "text") return Constraint::Text(first.get<std::string>());
  if (kind == "marker") return Constraint::Marker(first.get<std::string>());
  if (kind == "regex") return Constraint::Regex(first.get<std::string>(), kind);
  if (kind == "schema") return Constraint::Schema(first.get<std::string>(), kind);
  if (kind == "lenient") return Constraint::LenientSchema(first.get<std::string>(), kind);
  if (kind == "repeat") return Constraint::Repeat(ReadConstraint(first), json.at(2), json.at(3));
  std::vector<Constraint> parts;
  for (const Json& part : first) parts.push_back(ReadConstraint(part));
  if (kind == "sequence") return Constraint::Sequence(parts);
  if (kind == "one_of") return Constraint::OneOf(parts);
  return {.kind = Constraint::Kind::kUntil, .may_end = json.at(2).get<bool>(), .parts = parts};
}

Tokens AllowedBy(const TokenMask& mask) {
  Tokens tokens;
  for (int32_t token = 0; token < 32 * std::ssize(mask.words); ++token) {
    if ((mask.words[token / 32] & MaskBit(token)) != 0) tokens.push_back(token);
  }
  return tokens;
}

class Examiner {
 public:
  explicit Examiner(const char* folder) : tokenizer_(Tokenizer::FromFolder(folder)) {}

  Json Answer(const Json& question) {
    const Constraint constraint = ReadConstraint(question.at("constraint"));
    try {
      const std::shared_ptr<const Grammar> grammar = compiler_.Compile(constraint);
      if (compiler_.Compile(constraint) != grammar) throw std::runtime_error("it was not cached");
      Json answer = {{"walks", Walks(constraint, *grammar, question.at("num_walks"))}};
      for (const Json& text : question.at("texts")) {
        const auto mask = MaskAfter(*grammar, text);
        answer["accepted"].push_back(mask && mask->may_end);
      }
      for (const Json& text : question.at("prefixes")) {
        const auto mask = MaskAfter(*grammar, text);
        answer["allowed"].push_back(mask ? AllowedBy(*mask) : Tokens());
      }
      return answer;
    } catch (const Error& error) {
      return {{"error", error.what()}, {"field", error.field()}};
    }
  }

 private:
  std::shared_ptr<const TokenMask> MaskAfter(const Grammar& grammar, const Json& text) const {
    const std::unique_ptr<GrammarCursor> cursor = grammar.Start();
    for (const int32_t token : tokenizer_.Encode(text.get<std::string>(), false)) {
      if ((cursor->Mask()->words[token / 32] & MaskBit(token)) == 0) return nullptr;
      cursor->Advance(token);
    }
    return cursor->Mask();
  }

  Json Walks(const Constraint& constraint, const Grammar& grammar, int count) {
    Json walks = Json::array();
    if (count == 0) return walks;
    const grammar::LoweredConstraint lowered = LowerConstraint(constraint, *vocabulary_);
    grammar::Automaton oracle(lowered.terms, lowered.strings, vocabulary_);
    for (int seed = 0; seed < count; ++seed) {
      walks.push_back(Walk(*grammar.Start(), oracle, lowered.start, seed));
    }
    return walks;
  }

  Json Walk(GrammarCursor& cursor, grammar::Automaton& oracle, grammar::TermId state, int seed) {
    std::mt19937 random(seed);
    for (Tokens walk; walk.size() < kMaxWalkTokens;) {
      const std::shared_ptr<const TokenMask> mask = cursor.Mask();
      const Tokens allowed = AllowedBy(*mask);
      if (random() % 16 == 0 && allowed != TryEveryToken(oracle, state)) {
        throw std::runtime_error("a wrong mask after " + tokenizer_.Decode(walk, false));
      }
      if (mask->may_end && (allowed.empty() || random() % 4 == 0)) return walk;
      if (allowed.empty())
        throw std::runtime_error("a dead end: " + tokenizer_.Decode(walk, false));
      const bool hurries = random() % 200 < 20 + walk.size();
      walk.push_back(Draw(allowed, hurries, random));
      cursor.Advance(walk.back());
      state = oracle.Advance(state, walk.back());
    }
    return nullptr;
  }

  Tokens TryEveryToken(grammar::Automaton& oracle, grammar::TermId state) const {
    Tokens tokens;
    for (int32_t token = 0; token < vocab_size_; ++token) {
      if (oracle.Advance(state, token) != grammar::kNothing) tokens.push_back(token);
    }
    return tokens;
  }

  // In a hurry it likes what closes something.
  int32_t Draw(const Tokens& allowed, bool hurries, std::mt19937& random) const {
    Tokens closers;
    for (size_t i = 0; i < allowed.size() && hurries; ++i) {
      const std::string& text = vocabulary_->text(allowed[i]);
      if (vocabulary_->is_control(allowed[i]) || text == "\"" || text == "]" || text == "}") {
        closers.push_back(allowed[i]);
      }
    }
    const Tokens& choices = closers.empty() ? allowed : closers;
    return choices[random() % choices.size()];
  }

  const Tokenizer tokenizer_;
  const int vocab_size_ = tokenizer_.vocab_size() + kPaddingTokens;
  // So little that grammars are forgotten, and cursors move to new automata, all the time.
  const GrammarCompiler compiler_{tokenizer_, vocab_size_, {1 << 20, 1 << 18}};
  const std::shared_ptr<const grammar::Vocabulary> vocabulary_ =
      std::make_shared<grammar::Vocabulary>(tokenizer_, vocab_size_);
};

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  try {
    nibble::Examiner examiner(argv[1]);
    nlohmann::json answers = nlohmann::json::array();
    for (const nlohmann::json& question : nlohmann::json::parse(std::cin)) {
      answers.push_back(examiner.Answer(question));
    }
    std::cout << answers;
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
