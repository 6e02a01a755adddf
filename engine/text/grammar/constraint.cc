#include "engine/text/grammar/constraint.h"

namespace nibble {

Constraint Constraint::Text(std::string text) { return {.text = std::move(text)}; }

Constraint Constraint::Token(int32_t id) { return {.kind = Kind::kToken, .token = id}; }

Constraint Constraint::Marker(std::string spelling) {
  return {.kind = Kind::kMarker, .text = std::move(spelling)};
}

Constraint Constraint::Space() { return Regex("[ \\t\\n]{0,4}"); }

Constraint Constraint::Regex(std::string pattern, std::string field) {
  return {.kind = Kind::kRegex, .text = std::move(pattern), .field = std::move(field)};
}

Constraint Constraint::Schema(std::string json_text, std::string field) {
  return {.kind = Kind::kSchema, .text = std::move(json_text), .field = std::move(field)};
}

Constraint Constraint::LenientSchema(std::string json_text, std::string field) {
  Constraint schema = Schema(std::move(json_text), std::move(field));
  schema.lenient = true;
  return schema;
}

Constraint Constraint::JsonObject() { return Schema(R"({"type": "object"})"); }

Constraint Constraint::Choice(const std::vector<std::string>& texts, std::string field) {
  Constraint choice{.kind = Kind::kOneOf, .field = std::move(field)};
  for (const std::string& text : texts) choice.parts.push_back(Text(text));
  return choice;
}

Constraint Constraint::Sequence(std::vector<Constraint> parts) {
  return {.kind = Kind::kSequence, .parts = std::move(parts)};
}

Constraint Constraint::OneOf(std::vector<Constraint> parts) {
  return {.kind = Kind::kOneOf, .parts = std::move(parts)};
}

Constraint Constraint::Repeat(Constraint part, int min_count, int max_count) {
  Constraint repeat{.kind = Kind::kRepeat, .min_count = min_count, .max_count = max_count};
  repeat.parts.push_back(std::move(part));
  return repeat;
}

Constraint Constraint::Until(std::vector<std::pair<Constraint, Constraint>> triggers_and_parts,
                             bool may_end) {
  Constraint until{.kind = Kind::kUntil, .may_end = may_end};
  for (auto& [trigger, part] : triggers_and_parts) {
    until.parts.push_back(std::move(trigger));
    until.parts.push_back(std::move(part));
  }
  return until;
}

Constraint Constraint::Anything() { return Until({}, /*may_end=*/true); }

}  // namespace nibble
