#include "engine/text/jinja/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

void AppendHexEscape(char letter, char32_t code, size_t num_digits, std::string& out) {
  const std::string digits = IntegerToString(code, 16);
  out += {'\\', letter};
  out.append(num_digits - digits.size(), '0').append(digits);
}

// Writes a backslash and a letter if the character is one of `characters`.
bool AppendShortEscape(char32_t character, std::u32string_view characters, std::string_view letters,
                       std::string& out) {
  const size_t index = characters.find(character);
  if (index != kNotFound) out += {'\\', letters[index]};
  return index != kNotFound;
}

void WriteStringRepr(const Text& text, TextBuilder& out) {
  const bool needs_double =
      text.view().find('\'') != kNotFound && text.view().find('"') == kNotFound;
  const std::string_view quote = needs_double ? "\"" : "'";
  out.Append(quote);
  out.Append(MapCharacters(text, [&](char32_t character, std::string& escaped) {
    if (AppendShortEscape(character, U"\\\n\r\t", "\\nrt", escaped)) return;
    if (character == '\'' && !needs_double) escaped += '\\';
    if (IsPrintable(character)) return AppendCharacter(character, escaped);
    if (character < 0x100) return AppendHexEscape('x', character, 2, escaped);
    if (character < 0x10000) return AppendHexEscape('u', character, 4, escaped);
    AppendHexEscape('U', character, 8, escaped);
  }));
  out.Append(quote);
}

void WriteRepr(Context& context, const Value& value, TextBuilder& out);

void WriteListRepr(Context& context, const Value& value, TextBuilder& out) {
  const std::vector<Value>& items = value.list().items;
  const bool is_tuple = value.is_list(ListKind::kTuple);
  const bool is_named = !is_tuple && !value.is_list(ListKind::kList);
  if (is_named) out.Append(std::string(value.TypeName()) + "(");
  out.Append(is_tuple ? "(" : "[");
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.Append(", ");
    WriteRepr(context, items[i], out);
  }
  if (is_tuple && items.size() == 1) out.Append(",");
  out.Append(is_tuple ? ")" : "]");
  if (is_named) out.Append(")");
}

void WriteDictRepr(Context& context, const Dict& dict, TextBuilder& out) {
  out.Append("{");
  std::string_view separator = "";
  for (const auto& [key, item] : dict.entries()) {
    out.Append(std::exchange(separator, ", "));
    WriteRepr(context, key, out);
    out.Append(": ");
    WriteRepr(context, item, out);
  }
  out.Append("}");
}

void WriteRepr(Context& context, const Value& value, TextBuilder& out) {
  context.Charge(1 + value.Cost());
  if (value.is_text()) return WriteStringRepr(value.text(), out);
  if (value.is_list()) return WriteListRepr(context, value, out);
  if (value.is_dict()) return WriteDictRepr(context, value.dict(), out);
  if (value.is_none()) return out.Append("None");
  if (value.is_undefined()) return out.Append("Undefined");
  if (value.is_bool()) return out.Append(value.IsTrue() ? "True" : "False");
  if (value.is_integer()) return out.Append(IntegerToString(value.integer()));
  if (value.is_float()) return out.Append(FloatToString(value.number()));
  out.Append(std::string("<").append(value.TypeName()).append(">"));
}

std::string ScalarToJson(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is_bool()) return value.IsTrue() ? "true" : "false";
  if (value.is_integer()) return IntegerToString(value.integer());
  if (!value.is_float()) value.FailExpected("a value that JSON can hold");
  if (std::isnan(value.number())) return "NaN";
  if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
  return FloatToString(value.number());
}

class JsonWriter {
 public:
  JsonWriter(Context& context, const JsonStyle& style) : context_(context), style_(style) {}

  void Write(const Value& value, size_t depth) {
    context_.Charge(1);
    if (value.is_text()) return WriteString(value.text());
    if (value.is_dict()) return WriteObject(value.dict().entries(), depth);
    if (value.is_list(ListKind::kList) || value.is_list(ListKind::kTuple)) {
      return WriteArray(value.list().items, depth);
    }
    out_.Append(ScalarToJson(value));
  }

  Text Build() { return out_.Build(); }

 private:
  void WriteString(const Text& text) {
    out_.Append("\"");
    out_.Append(MapCharacters(text, [this](char32_t character, std::string& escaped) {
      if (AppendShortEscape(character, U"\"\\\n\r\t\b\f", "\"\\nrtbf", escaped)) return;
      if (character >= ' ' && (character <= '~' || !style_.ensure_ascii)) {
        return AppendCharacter(character, escaped);
      }
      if (character < 0x10000) return AppendHexEscape('u', character, 4, escaped);
      AppendHexEscape('u', 0xD800 + ((character - 0x10000) >> 10), 4, escaped);
      AppendHexEscape('u', 0xDC00 + (character & 0x3FF), 4, escaped);
    }));
    out_.Append("\"");
  }

  void WriteArray(const std::vector<Value>& items, size_t depth) {
    out_.Append("[");
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out_.Append(style_.item_separator);
      BreakLine(depth + 1);
      Write(items[i], depth + 1);
    }
    if (!items.empty()) BreakLine(depth);
    out_.Append("]");
  }

  void WriteObject(std::vector<Dict::Entry> entries, size_t depth) {
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(), [this](const auto& left, const auto& right) {
        return IsLess(context_, left.first, right.first);
      });
    }
    out_.Append("{");
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i > 0) out_.Append(style_.item_separator);
      BreakLine(depth + 1);
      const Value& key = entries[i].first;
      WriteString(key.is_text() ? key.text() : Text(ScalarToJson(key)));
      out_.Append(style_.key_separator);
      Write(entries[i].second, depth + 1);
    }
    if (!entries.empty()) BreakLine(depth);
    out_.Append("}");
  }

  void BreakLine(size_t depth) {
    if (!style_.indent) return;
    out_.Append("\n");
    out_.Repeat(*style_.indent, depth);
  }

  Context& context_;
  const JsonStyle& style_;
  TextBuilder out_;
};

}  // namespace

std::string IntegerToString(Int number, int base) {
  std::string digits;
  for (Int rest = number; rest != 0 || digits.empty(); rest /= base) {
    digits += "0123456789abcdef"[std::abs(static_cast<int>(rest % base))];
  }
  if (number < 0) digits += '-';
  return {digits.rbegin(), digits.rend()};
}

std::string FloatToString(double number) {
  if (std::isnan(number)) return "nan";
  if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
  // The shortest digits that read back exactly, with an exponent where Python has one.
  const bool is_fixed = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
  const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::array<char, 32> buffer{};
  std::string digits(buffer.data(),
                     std::to_chars(buffer.begin(), buffer.end(), number, format).ptr);
  if (is_fixed && digits.find('.') == kNotFound) digits += ".0";
  return digits;
}

Text ToText(Context& context, const Value& value) {
  if (value.is_text()) return value.text();
  return value.is_undefined() ? Text() : ToRepr(context, value);
}

Text ToRepr(Context& context, const Value& value) {
  TextBuilder out;
  WriteRepr(context, value, out);
  return out.Build();
}

Text ToJson(Context& context, const Value& value, const JsonStyle& style) {
  JsonWriter writer(context, style);
  writer.Write(value, 0);
  return writer.Build();
}

}  // namespace nibble::jinja
