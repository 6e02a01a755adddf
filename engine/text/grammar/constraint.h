// What a reply must look like, as a plain value. For example, reasoning and then a document:
//
//   Constraint::Until({{Constraint::Marker("</think>"),
//                       Constraint::Sequence({Constraint::Space(), Constraint::Schema(text)})}})
//
// Nothing is checked until it is compiled (compiler.h).
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace nibble {

struct Constraint {
  enum class Kind { kText, kToken, kMarker, kRegex, kSchema, kSequence, kOneOf, kRepeat, kUntil };
  static constexpr int kUnbounded = -1;

  // Exactly this text, in any ordinary tokens.
  static Constraint Text(std::string text);
  // Exactly this control token.
  static Constraint Token(int32_t id);
  // The control token of this spelling if the vocabulary has one, and else this text.
  static Constraint Marker(std::string spelling);
  // A little white space, or none.
  static Constraint Space();

  // `field` is the request field that a refusal names.
  // Text that `pattern` matches as a whole.
  static Constraint Regex(std::string pattern, std::string field = {});
  // A JSON value that fits the schema, without white space around it. Properties come in the order
  // of the schema's text, and references are resolved within it.
  static Constraint Schema(std::string json_text, std::string field = {});
  // The same, but it passes over a keyword that it cannot enforce.
  static Constraint LenientSchema(std::string json_text, std::string field = {});
  static Constraint JsonObject();
  static Constraint Choice(const std::vector<std::string>& texts, std::string field = {});

  static Constraint Sequence(std::vector<Constraint> parts);
  static Constraint OneOf(std::vector<Constraint> parts);
  static Constraint Repeat(Constraint part, int min_count, int max_count = kUnbounded);

  // Any tokens, until the first of some triggers has been written; then what is paired with it.
  // A trigger is a Text, a Token or a Marker. With `may_end`, the reply may also stop before one.
  static Constraint Until(std::vector<std::pair<Constraint, Constraint>> triggers_and_parts,
                          bool may_end = false);
  // Any tokens, to the end of the reply.
  static Constraint Anything();

  Kind kind = Kind::kText;
  std::string text;
  std::string field;
  int32_t token = 0;
  int min_count = 0;
  int max_count = 0;
  bool may_end = false;
  bool lenient = false;
  std::vector<Constraint> parts;  // For kUntil: a trigger, its part, the next trigger, and so on.
};

}  // namespace nibble
