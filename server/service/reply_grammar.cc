#include "server/service/reply_grammar.h"

#include <algorithm>
#include <string>
#include <utility>

#include "engine/base/error.h"

namespace nibble {
namespace {

using Grouping = CallFormat::Grouping;

// Each costs one more compilation, so this bounds the work of a request.
constexpr int kMaxToolsLetOffSingly = 8;

Constraint Maybe(Constraint part) { return Constraint::Repeat(std::move(part), 0, 1); }
Constraint MarkerOf(std::string_view text) { return Constraint::Marker(std::string(text)); }

Constraint AfterSpace(Constraint part) {
  return Constraint::Sequence({Constraint::Space(), std::move(part)});
}

Constraint Word(const std::string& text) { return AfterSpace(Constraint::Text(text)); }

// Free text, and `rest` once the marker has been written.
Constraint TextUntil(std::string_view marker, const Constraint& rest, bool may_end) {
  return Constraint::Until({{MarkerOf(marker), rest}}, may_end);
}

Constraint FormatConstraint(const OutputFormat& format) {
  switch (format.kind) {
    case OutputFormat::Kind::kJsonSchema:
      return Constraint::Schema(format.source, format.field);
    case OutputFormat::Kind::kRegex:
      return Constraint::Regex(format.source, format.field);
    case OutputFormat::Kind::kChoice:
      return Constraint::Choice(format.choices, format.field);
    case OutputFormat::Kind::kJsonObject:
      return Constraint::JsonObject();
    case OutputFormat::Kind::kText:
      break;
  }
  return Constraint::Anything();
}

// `arguments` has one constraint for each tool.
Constraint OneCall(const CallFormat& format, const std::vector<CallableTool>& tools,
                   const std::vector<Constraint>& arguments) {
  const Constraint key = Word('"' + std::string(format.arguments_key) + "\":");
  std::vector<Constraint> choices;
  choices.reserve(tools.size());
  for (size_t i = 0; i < tools.size(); ++i) {
    choices.push_back(Constraint::Sequence(
        {Constraint::Text('"' + tools[i].name + "\","), key, AfterSpace(arguments[i])}));
  }
  std::vector<Constraint> parts = {Word("{"), Word(R"("name":)"),
                                   AfterSpace(Constraint::OneOf(std::move(choices)))};
  if (format.has_ids) parts.push_back(Maybe(Constraint::Regex(R"(, ?"id": ?"[0-9A-Za-z]{9}")")));
  parts.push_back(Word("}"));
  return Constraint::Sequence(std::move(parts));
}

// All that follows the first opening marker. Calls end the reply, so that a model cannot go on to
// make up their results.
Constraint CallsAfterMarker(const ReplyShape& shape, const Constraint& call) {
  const CallFormat& format = shape.format;
  const Constraint close =
      format.close.empty() ? Constraint::Space() : AfterSpace(MarkerOf(format.close));
  const auto several = [&](Constraint separator) {
    if (!shape.parallel_calls) return call;
    return Constraint::Sequence(
        {call, Constraint::Repeat(Constraint::Sequence({std::move(separator), call}), 0)});
  };
  if (format.grouping == Grouping::kSemicolons) {
    return Constraint::Sequence({several(Word(";")), close});
  }
  if (format.grouping == Grouping::kOneABlock) {
    const Constraint reopen = Constraint::Sequence({close, AfterSpace(MarkerOf(format.open))});
    return Constraint::Sequence({several(reopen), close});
  }
  std::vector<Constraint> forms = {
      Constraint::Sequence({Word("["), several(Word(",")), Word("]"), close})};
  if (!shape.must_call && !shape.text_is_bound && format.open.starts_with('<')) {
    // A model that finds that it needs no tool must be able to back out, and then owes an answer.
    forms.push_back(Constraint::Sequence(
        {Word("["), Word("]"), close, AfterSpace(Constraint::Regex(R"([^\s<][^<]*)"))}));
  }
  return Constraint::OneOf(std::move(forms));
}

Constraint CallsOrText(const ReplyShape& shape, const Constraint& call, const OutputFormat& text) {
  const CallFormat& format = shape.format;
  const Constraint rest = CallsAfterMarker(shape, call);
  const bool is_bare = format.grouping == Grouping::kSemicolons;
  const Constraint open = AfterSpace(MarkerOf(format.open));
  Constraint calls = Constraint::Sequence({is_bare ? Maybe(open) : open, rest});
  if (shape.must_call) return calls;
  if (shape.text_is_bound) return Constraint::OneOf({calls, FormatConstraint(text)});
  Constraint free_text = TextUntil(format.open, rest, /*may_end=*/true);
  if (!is_bare) return free_text;
  const Constraint no_brace = AfterSpace(Constraint::Regex(R"([^\s{])"));
  return Constraint::OneOf({calls, Constraint::Sequence({no_brace, free_text})});
}

Constraint AfterThinking(Thinking thinking, Constraint answer) {
  if (thinking == Thinking::kNever) return answer;
  Constraint thought = TextUntil(kThinkClose, Constraint::Regex("\n{0,2}"), /*may_end=*/false);
  if (thinking == Thinking::kOptional) {
    thought = Maybe(Constraint::Sequence({MarkerOf(kThinkOpen), thought}));
  }
  return Constraint::Sequence({std::move(thought), std::move(answer)});
}

}  // namespace

std::shared_ptr<const Grammar> CompileReplyGrammar(const GrammarCompiler& compiler,
                                                   const ReplyShape& shape,
                                                   const std::vector<CallableTool>& tools,
                                                   const OutputFormat& format) {
  if (tools.empty()) {
    if (!shape.text_is_bound) return nullptr;
    return compiler.Compile(AfterThinking(shape.thinking, FormatConstraint(format)));
  }
  std::vector<Constraint> arguments;
  arguments.reserve(tools.size());
  for (const CallableTool& tool : tools) {
    arguments.push_back(tool.strict ? Constraint::Schema(tool.schema, tool.field)
                                    : Constraint::LenientSchema(tool.schema, tool.field));
  }
  const auto compile = [&] {
    const Constraint call = OneCall(shape.format, tools, arguments);
    return compiler.Compile(AfterThinking(shape.thinking, CallsOrText(shape, call, format)));
  };
  // A tool that is not strict and whose schema is at fault may have any arguments.
  for (int round = 0; round <= kMaxToolsLetOffSingly; ++round) {
    try {
      return compile();
    } catch (const Error& error) {
      const auto at_fault = std::find_if(tools.begin(), tools.end(), [&](const CallableTool& tool) {
        return !tool.strict && tool.field == error.field();
      });
      if (at_fault == tools.end()) break;
      arguments[at_fault - tools.begin()] = Constraint::JsonObject();
    }
  }
  // Too many are at fault, or they are too large together.
  for (size_t i = 0; i < tools.size(); ++i) {
    if (!tools[i].strict) arguments[i] = Constraint::JsonObject();
  }
  return compile();
}

}  // namespace nibble
