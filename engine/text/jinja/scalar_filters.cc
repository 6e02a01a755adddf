// Jinja's filters on strings and numbers, and transformers' `tojson`.
#include <algorithm>
#include <cmath>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/format.h"
#include "engine/text/jinja/numbers.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

Value DefaultFilter(const Call& call) {
  const bool is_missing =
      call.self.is_undefined() || (call.Flag(1, "boolean") && !call.self.IsTrue());
  return is_missing ? call.Optional(0, "default_value", Value(Text())) : call.self;
}

Value TrimFilter(const Call& call) {
  return Value(Strip(ToText(call.context, call.self), Side::kBoth, call.OptionalText(0, "chars")));
}

template <Casing kCasing>
Value CaseFilter(const Call& call) {
  return Value(ChangeCase(ToText(call.context, call.self), kCasing));
}

Value ReplaceFilter(const Call& call) {
  return Value(Replace(ToText(call.context, call.self),
                       ToText(call.context, call.Required(0, "old")),
                       ToText(call.context, call.Required(1, "new")), call.Limit(2, "count")));
}

Value CenterFilter(const Call& call) {
  const Int width = std::clamp<Int>(call.Integer(0, "width", 80), 0, kUnlimited);
  return Value(Pad(ToText(call.context, call.self), width, Text(" "), Side::kBoth));
}

// One level of indentation is given as a string, or as a number of spaces.
Text Indentation(Context& context, const Value& width) {
  if (width.is_text()) return width.text();
  return Apply(context, Operator::kMultiply, Value(Text(" ")), width).text();
}

Value IndentFilter(const Call& call) {
  const Text indent = Indentation(call.context, call.Optional(0, "width", Value::Integer(4)));
  const bool indents_first = call.Flag(1, "first");
  const bool indents_blank = call.Flag(2, "blank");
  // With a line break added, a final one of the text's own leaves an empty last line.
  const std::vector<Text> lines =
      SplitLines(Text::Concatenate(call.self.text(), Text("\n")), false);
  TextBuilder out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out.Append("\n");
    if (i == 0 ? indents_first : (indents_blank || !lines[i].empty())) out.Append(indent);
    out.Append(lines[i]);
  }
  return Value(out.Build());
}

Value TruncateFilter(const Call& call) {
  const Int length = call.Integer(0, "length", 255);
  const Text end = call.OptionalText(2, "end").value_or(Text("..."));
  const Int leeway = call.Integer(3, "leeway", 5);
  const Int end_length = CountCharacters(end.view());
  if (length < end_length || leeway < 0) Fail("truncate needs room for its ending");
  if (Length(call.context, call.self) - length <= leeway) return call.self;
  const Text& text = call.self.text();
  Text kept = text.Slice(0, CharacterOffset(text.view(), length - end_length));
  if (!call.Flag(1, "killwords")) kept = Split(kept, Text(" "), 1, Side::kRight)[0];
  return Value(Text::Concatenate(kept, end));
}

Value WordCountFilter(const Call& call) {
  const Text text = ToText(call.context, call.self);
  Int count = 0;
  bool was_in_word = false;
  for (size_t offset = 0; offset < text.size();) {
    const char32_t character = NextCharacter(text.view(), offset);
    const bool is_in_word = IsAlphanumeric(character) || character == '_';
    count += is_in_word && !was_in_word;
    was_in_word = is_in_word;
  }
  return Value::Integer(count);
}

Value FormatFilter(const Call& call) {
  Dict named;
  for (const auto& [name, value] : call.keywords) named.Set(Value(name), value);
  const Value arguments =
      call.keywords.empty() ? Value(call.positional, ListKind::kTuple) : Value(std::move(named));
  return Value(FormatWithPercent(call.context, ToText(call.context, call.self), arguments));
}

Value EscapeFilter(const Call& call) { return Value(EscapeHtml(ToText(call.context, call.self))); }

Value ForceEscapeFilter(const Call& call) {
  return Value(EscapeHtml(ToText(call.context, call.self).WithMarkup(false)));
}

Value ToJsonFilter(const Call& call) {
  JsonStyle style;
  style.ensure_ascii = call.Flag(0, "ensure_ascii");
  style.sort_keys = call.Flag(3, "sort_keys");
  if (const Value indent = call.Optional(1, "indent"); !indent.is_none()) {
    style.indent = Indentation(call.context, indent);
  }
  style.item_separator = Text(style.indent ? "," : ", ");
  style.key_separator = Text(": ");
  if (const Value given = call.Optional(2, "separators"); !given.is_none()) {
    const std::vector<Value> separators = Iterate(call.context, given);
    if (separators.size() != 2) Fail("tojson takes two separators");
    style.item_separator = separators[0].text();
    style.key_separator = separators[1].text();
  }
  return Value(ToJson(call.context, call.self, style));
}

std::optional<double> ReadAsFloat(const Value& value) {
  value.RequireDefined();
  if (value.is_text()) return ParseFloat(Strip(value.text(), Side::kBoth).view());
  if (value.is_number()) return value.number();
  return std::nullopt;
}

Value FloatFilter(const Call& call) {
  const std::optional<double> number = ReadAsFloat(call.self);
  return number ? Value(*number) : call.Optional(0, "default", Value(0.0));
}

Value IntFilter(const Call& call) {
  if (call.self.is_integer()) return Value::Integer(call.self.integer());
  if (call.self.is_text()) {
    const auto base = static_cast<int>(std::clamp<Int>(call.Integer(1, "base", 10), 0, 36));
    const std::optional<Int> whole =
        ParseInteger(Strip(call.self.text(), Side::kBoth).view(), base);
    if (whole) return Value::Integer(*whole);
  }
  const std::optional<double> number = ReadAsFloat(call.self);
  if (number && std::isfinite(*number)) return Value::Integer(Truncate(*number));
  return call.Optional(0, "default", Value::Integer(0));
}

Value RoundFilter(const Call& call) {
  const double number = call.self.number();
  const auto digits = static_cast<int>(std::clamp<Int>(call.Integer(0, "precision", 0), -300, 300));
  const Text method = call.OptionalText(1, "method").value_or(Text("common"));
  const double scale = std::pow(10.0, digits);
  // Adding zero turns -0.0 into 0.0: Python's ceil and floor go through an integer.
  if (method.view() == "ceil") return Value(std::ceil(number * scale) / scale + 0.0);
  if (method.view() == "floor") return Value(std::floor(number * scale) / scale + 0.0);
  if (method.view() != "common") Fail("round's method must be common, ceil or floor");
  if (digits >= 0) {
    if (call.self.is_integer()) return Value::Integer(call.self.integer());
    // Going through decimal digits rounds the exact binary value, as Python does.
    return Value(ParseFloat(FormatFloat(number, 'f', digits)).value_or(number));
  }
  const double unit = std::pow(10.0, -digits);
  const double rounded = std::nearbyint(number / unit) * unit;
  return call.self.is_integer() ? Value::Integer(Truncate(rounded)) : Value(rounded);
}

Value AbsFilter(const Call& call) {
  const Value negated = Negate(call.self);
  return std::signbit(call.self.number()) ? negated : Negate(negated);
}

constexpr Builtin kScalarFilters[] = {
    {"default", DefaultFilter, Charging::kByItself},
    {"d", DefaultFilter, Charging::kByItself},
    {"trim", TrimFilter},
    {"tojson", ToJsonFilter},
    {"string", [](const Call& c) { return Value(ToText(c.context, c.self)); }},
    {"safe", [](const Call& c) { return Value(ToText(c.context, c.self).WithMarkup(true)); }},
    {"escape", EscapeFilter},
    {"e", EscapeFilter},
    {"forceescape", ForceEscapeFilter},
    {"lower", CaseFilter<Casing::kLower>},
    {"upper", CaseFilter<Casing::kUpper>},
    {"capitalize", CaseFilter<Casing::kCapitalized>},
    {"title", CaseFilter<Casing::kTitleFilter>},
    {"replace", ReplaceFilter},
    {"center", CenterFilter},
    {"indent", IndentFilter},
    {"truncate", TruncateFilter},
    {"wordcount", WordCountFilter},
    {"format", FormatFilter},
    {"int", IntFilter},
    {"float", FloatFilter},
    {"round", RoundFilter},
    {"abs", AbsFilter},
};

}  // namespace

std::span<const Builtin> ScalarFilters() { return kScalarFilters; }

}  // namespace nibble::jinja
