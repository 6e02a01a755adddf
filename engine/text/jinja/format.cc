#include "engine/text/jinja/format.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

constexpr int kMaxFieldWidth = 1 << 16;

// How one field is to be written; both syntaxes parse into it.
struct FieldSpec {
  Text fill{" "};
  char align = 0;  // '<', '>', '^', '=' (fill after the sign), or 0 for the type's default.
  char sign = 0;   // What stands before a number that is not negative.
  bool base_prefix = false;
  char grouping = 0;
  int width = 0;
  int precision = -1;
  char type = 0;
};

class PatternReader {
 public:
  explicit PatternReader(Text pattern) : pattern_(std::move(pattern)) {}

  bool done() const { return offset_ == pattern_.size(); }
  std::string_view rest() const { return pattern_.view().substr(offset_); }

  Text Take(size_t size) {
    offset_ += size;
    return pattern_.Slice(offset_ - size, offset_);
  }
  Text TakeUntil(std::string_view stops) {
    return Take(std::min(rest().find_first_of(stops), rest().size()));
  }
  // The next byte if it is one of `choices`, else 0.
  char TakeOneOf(std::string_view choices) {
    return done() || choices.find(rest()[0]) == kNotFound ? '\0' : Take(1).view()[0];
  }
  void Expect(std::string_view byte) {
    if (!TakeOneOf(byte)) Fail("a format string lacks '", byte, "'");
  }
  int TakeNumber() {
    int number = 0;
    while (const char digit = TakeOneOf("0123456789")) {
      number = number * 10 + (digit - '0');
      if (number > kMaxFieldWidth) Fail("a number in a format string is too large");
    }
    return number;
  }

 private:
  Text pattern_;
  size_t offset_ = 0;
};

std::string FloatDigits(double magnitude, const FieldSpec& spec) {
  const char type = std::tolower(spec.type);
  const int precision = spec.precision < 0 ? 6 : spec.precision;
  if (!std::isfinite(magnitude) || (type == 0 && spec.precision < 0)) {
    return FloatToString(magnitude);
  }
  if (type == '%') return FormatFloat(magnitude * 100, 'f', precision) + "%";
  if (type == 'e' || type == 'f' || type == 'g') return FormatFloat(magnitude, type, precision);
  if (type != 0) Fail("a float cannot be formatted as '", std::string(1, spec.type), "'");
  const std::string digits = FormatFloat(magnitude, 'g', precision);
  return digits.find_first_of(".e") == kNotFound ? digits + ".0" : digits;
}

void GroupDigits(char separator, std::string& digits) {
  size_t end = std::min(digits.find_first_not_of("0123456789"), digits.size());
  for (; end > 3; end -= 3) digits.insert(end - 3, 1, separator);
}

Text AlignField(const std::string& prefix, const Text& body, const FieldSpec& spec, char align) {
  const size_t size = prefix.size() + CountCharacters(body.view());
  const size_t missing = spec.width - std::min<size_t>(spec.width, size);
  const size_t before = align == '<' ? 0 : (align == '^' ? missing / 2 : missing);
  TextBuilder out;
  if (align == '=') out.Append(prefix);
  out.Repeat(spec.fill, before);
  if (align != '=') out.Append(prefix);
  out.Append(body);
  out.Repeat(spec.fill, missing - before);
  return out.Build();
}

Text FormatNumberField(const Value& value, const FieldSpec& spec) {
  const char type = std::tolower(spec.type);
  const int base = type == 'x' ? 16 : (type == 'o' ? 8 : (type == 'b' ? 2 : 10));
  std::string prefix;
  if (std::signbit(value.number())) {
    prefix += '-';
  } else if (spec.sign == '+' || spec.sign == ' ') {
    prefix += spec.sign;
  }
  std::string digits;
  if (value.is_integer() && (type == 0 || type == 'd' || base != 10)) {
    digits = IntegerToString(value.integer(), base).substr(value.integer() < 0);
    digits.insert(0, std::max<int>(spec.precision - digits.size(), 0), '0');
    if (spec.base_prefix && base != 10) prefix += {'0', spec.type};
  } else {
    digits = FloatDigits(std::abs(value.number()), spec);
  }
  if (spec.grouping) GroupDigits(spec.grouping, digits);
  const Text body = type == spec.type ? Text(digits) : ChangeCase(Text(digits), Casing::kUpper);
  return AlignField(prefix, body, spec, spec.align ? spec.align : '>');
}

Text FormatTextField(Text text, const FieldSpec& spec) {
  if (spec.precision >= 0) text = text.Slice(0, CharacterOffset(text.view(), spec.precision));
  return AlignField("", text, spec, spec.align ? spec.align : '<');
}

FieldSpec ReadPercentSpec(PatternReader& reader) {
  std::string flags;
  while (const char flag = reader.TakeOneOf("-+ #0")) flags += flag;
  const auto has = [&](char flag) { return flags.find(flag) != kNotFound; };
  FieldSpec spec;
  spec.width = reader.TakeNumber();
  if (reader.TakeOneOf(".")) spec.precision = reader.TakeNumber();
  spec.type = reader.TakeOneOf("srdiuxXoeEfFgG");
  if (spec.type == 0) Fail("a format string has an unknown conversion after '%'");
  if (spec.type == 'i' || spec.type == 'u') spec.type = 'd';
  spec.sign = has('+') ? '+' : (has(' ') ? ' ' : '\0');
  spec.base_prefix = has('#');
  spec.align = has('-') ? '<' : '>';
  if (has('0') && !has('-') && spec.type != 's' && spec.type != 'r') {
    spec.fill = Text("0");
    spec.align = '=';
  }
  return spec;
}

Text FormatPercentField(Context& context, const Value& value, const FieldSpec& spec) {
  if (spec.type == 's') return FormatTextField(ToText(context, value), spec);
  if (spec.type == 'r') return FormatTextField(ToRepr(context, value), spec);
  const bool truncates = spec.type == 'd' && value.is_float();
  return FormatNumberField(truncates ? Value::Integer(Truncate(value.number())) : value, spec);
}

FieldSpec ReadBraceSpec(const Text& text) {
  constexpr std::string_view kAlignments = "<>^=";
  PatternReader reader(text);
  FieldSpec spec;
  const size_t second = CharacterOffset(text.view(), 1);
  const bool has_fill = second < text.size() && kAlignments.find(text.view()[second]) != kNotFound;
  if (has_fill) spec.fill = reader.Take(second);
  spec.align = reader.TakeOneOf(kAlignments);
  spec.sign = reader.TakeOneOf("+- ");
  spec.base_prefix = reader.TakeOneOf("#");
  if (reader.TakeOneOf("0") && !has_fill) {
    spec.fill = Text("0");
    if (spec.align == 0) spec.align = '=';
  }
  spec.width = reader.TakeNumber();
  spec.grouping = reader.TakeOneOf(",_");
  if (reader.TakeOneOf(".")) spec.precision = reader.TakeNumber();
  spec.type = reader.TakeOneOf("sdbxXoeEfFgG%");
  if (!reader.done()) Fail("'", text.view(), "' is no format specification");
  return spec;
}

// A field's name is a position if it is all digits.
Value FieldKey(const Text& name) {
  if (name.view().find_first_not_of("0123456789") != kNotFound) return Value(name);
  return Value::Integer(PatternReader(name).TakeNumber());
}

class BraceFormatter {
 public:
  explicit BraceFormatter(const Call& call) : call_(call) {}

  Text Format(const Text& pattern) {
    const DepthGuard guard = call_.context.Descend();
    PatternReader reader(pattern);
    TextBuilder out;
    while (true) {
      out.Append(reader.TakeUntil("{}"));
      if (reader.done()) return out.Build();
      call_.context.Charge(1);
      if (reader.rest().starts_with("{{") || reader.rest().starts_with("}}")) {
        out.Append(reader.Take(2).Slice(0, 1));
      } else {
        reader.Expect("{");
        out.Append(FormatField(reader));
      }
    }
  }

 private:
  Value ReadArgument(PatternReader& reader) {
    constexpr std::string_view kNameEnds = ".[!:}";
    const Text name = reader.TakeUntil(kNameEnds);
    const Value key = name.empty() ? Value::Integer(next_position_++) : FieldKey(name);
    Value value = key.is_text() ? call_.Required(kUnlimited, name.view())
                                : call_.Required(key.integer(), IntegerToString(key.integer()));
    while (const char accessor = reader.TakeOneOf(".[")) {
      if (accessor == '.') {
        value = GetAttribute(call_.context, value, reader.TakeUntil(kNameEnds));
      } else {
        value = GetItem(call_.context, value, FieldKey(reader.TakeUntil("]")));
        reader.Expect("]");
      }
    }
    return value;
  }

  // A specification may hold fields of its own, as in "{:>{width}}".
  Text ReadSpecification(PatternReader& reader) {
    const std::string_view rest = reader.rest();
    size_t size = 0;
    for (int open = 0; size < rest.size() && (open > 0 || rest[size] != '}'); ++size) {
      open += (rest[size] == '{') - (rest[size] == '}');
    }
    return Format(reader.Take(size));
  }

  Text FormatField(PatternReader& reader) {
    Value value = ReadArgument(reader);
    if (reader.TakeOneOf("!")) {
      const auto convert = reader.TakeOneOf("rs") == 'r' ? ToRepr : ToText;
      value = Value(convert(call_.context, value));
    }
    const Text specification = reader.TakeOneOf(":") ? ReadSpecification(reader) : Text();
    reader.Expect("}");
    call_.context.Charge(value.Cost());
    if (specification.empty()) return ToText(call_.context, value);
    const FieldSpec spec = ReadBraceSpec(specification);
    if (value.is_text() && (spec.type == 0 || spec.type == 's')) {
      return FormatTextField(value.text(), spec);
    }
    return FormatNumberField(value, spec);
  }

  const Call& call_;
  size_t next_position_ = 0;
};

}  // namespace

Text FormatWithPercent(Context& context, const Text& pattern, const Value& arguments) {
  const std::vector<Value> items =
      arguments.is_list(ListKind::kTuple) ? arguments.list().items : std::vector<Value>{arguments};
  size_t num_used = 0;
  PatternReader reader(pattern);
  TextBuilder out;
  for (out.Append(reader.TakeUntil("%")); !reader.done(); out.Append(reader.TakeUntil("%"))) {
    const Text percent = reader.Take(1);
    if (reader.TakeOneOf("%")) {
      out.Append(percent);
      continue;
    }
    const Value* value = nullptr;
    if (reader.TakeOneOf("(")) {
      value = arguments.dict().Find(Value(reader.TakeUntil(")")));
      reader.Expect(")");
    } else if (num_used < items.size()) {
      value = &items[num_used++];
    }
    if (value == nullptr) Fail("a format string has a field without an argument");
    context.Charge(1 + value->Cost());
    out.Append(FormatPercentField(context, *value, ReadPercentSpec(reader)));
  }
  if (num_used < items.size() && !arguments.is_dict()) {
    Fail("a format string has fewer fields than arguments");
  }
  return out.Build();
}

Text FormatWithBraces(const Call& call) { return BraceFormatter(call).Format(call.self.text()); }

std::string FormatFloat(double number, char type, int precision) {
  constexpr int kLongestWholePart = 320;
  std::chars_format format = std::chars_format::general;
  if (type != 'g') format = type == 'e' ? std::chars_format::scientific : std::chars_format::fixed;
  std::string digits(kLongestWholePart + precision, '\0');
  char* const begin = digits.data();
  digits.resize(std::to_chars(begin, begin + digits.size(), number, format, precision).ptr - begin);
  return digits;
}

}  // namespace nibble::jinja
