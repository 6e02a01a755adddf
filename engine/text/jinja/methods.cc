// The methods of Python's str, list and dict.
#include <algorithm>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/format.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

template <Side kSide>
Value StripMethod(const Call& call) {
  return Value(Strip(call.self.text(), kSide, call.OptionalText(0, "chars")));
}

template <Side kSide>
Value SplitMethod(const Call& call) {
  return Value(
      Split(call.self.text(), call.OptionalText(0, "sep"), call.Limit(1, "maxsplit"), kSide));
}

template <Side kSide>
Value PartitionMethod(const Call& call) {
  const Text& text = call.self.text();
  const Text& separator = call.Required(0, "sep").text();
  std::vector<Text> parts = Split(text, separator, 1, kSide);
  if (parts.size() == 1) {
    parts.insert(kSide == Side::kLeft ? parts.end() : parts.begin(), 2, Text());
  } else {
    // The separator is cut from the text, whose origin it has.
    const Text middle = text.Slice(parts[0].size(), parts[0].size() + separator.size());
    parts.insert(parts.begin() + 1, middle);
  }
  return Value(parts, ListKind::kTuple);
}

template <Side kSide>
Value PadMethod(const Call& call) {
  const Text fill = call.OptionalText(1, "fillchar").value_or(Text(" "));
  const Int width = std::clamp<Int>(call.Required(0, "width").integer(), 0, kUnlimited);
  return Value(Pad(call.self.text(), width, fill, kSide));
}

Value ZfillMethod(const Call& call) {
  const Text& text = call.self.text();
  const size_t sign_size = text.view().starts_with('-') || text.view().starts_with('+');
  const Int width = std::clamp<Int>(call.Required(0, "width").integer(), 1, kUnlimited) - sign_size;
  const Text digits = Pad(text.Slice(sign_size, text.size()), width, Text("0"), Side::kLeft);
  return Value(Text::Concatenate(text.Slice(0, sign_size), digits));
}

template <Casing kCasing>
Value CaseMethod(const Call& call) {
  return Value(ChangeCase(call.self.text(), kCasing));
}

template <bool (*kIsOfClass)(char32_t)>
Value ClassMethod(const Call& call) {
  const std::string_view bytes = call.self.text().view();
  for (size_t offset = 0; offset < bytes.size();) {
    if (!kIsOfClass(NextCharacter(bytes, offset))) return Value(false);
  }
  return Value(!bytes.empty());
}

// The part of the string that the optional `start` and `end` after the first argument select.
Text SearchWindow(const Call& call) {
  if (call.positional.size() <= 1) return call.self.text();
  return GetSlice(call.context, call.self, call.Optional(1, ""), call.Optional(2, ""), {}).text();
}

bool HasAffix(const Text& text, const Text& affix, Side side) {
  return side == Side::kLeft ? text.view().starts_with(affix.view())
                             : text.view().ends_with(affix.view());
}

template <Side kSide>
Value AffixMethod(const Call& call) {
  const Text window = SearchWindow(call);
  const Value& affixes = call.Required(0, "prefix");
  const auto matches = [&](const Value& affix) {
    call.context.Charge(affix.Cost());
    return HasAffix(window, affix.text(), kSide);
  };
  if (!affixes.is_list(ListKind::kTuple)) return Value(matches(affixes));
  return Value(std::any_of(affixes.list().items.begin(), affixes.list().items.end(), matches));
}

template <Side kSide>
Value RemoveAffixMethod(const Call& call) {
  const Text& text = call.self.text();
  const Text& affix = call.Required(0, "prefix").text();
  if (!HasAffix(text, affix, kSide)) return call.self;
  const size_t begin = kSide == Side::kLeft ? affix.size() : 0;
  return Value(text.Slice(begin, begin + text.size() - affix.size()));
}

template <Side kSide, bool kMustFind>
Value FindSubstringMethod(const Call& call) {
  const Text window = SearchWindow(call);
  const std::string_view needle = call.Required(0, "sub").text().view();
  const size_t match =
      kSide == Side::kLeft ? Find(window.view(), needle) : FindLast(window.view(), needle);
  if (match == kNotFound && kMustFind) Fail("substring not found");
  if (match == kNotFound) return Value::Integer(-1);
  const Value before_window =
      GetSlice(call.context, call.self, {}, Value::Integer(call.Integer(1, "", 0)), {});
  return Value::Integer(Length(call.context, before_window) +
                        CountCharacters(window.view().substr(0, match)));
}

Value CountSubstringMethod(const Call& call) {
  const Text window = SearchWindow(call);
  const Text& needle = call.Required(0, "sub").text();
  if (needle.empty()) return Value::Integer(CountCharacters(window.view()) + 1);
  return Value::Integer(Split(window, needle, kUnlimited, Side::kLeft).size() - 1);
}

Value ReplaceMethod(const Call& call) {
  return Value(Replace(call.self.text(), call.Required(0, "old").text(),
                       call.Required(1, "new").text(), call.Limit(2, "count")));
}

Value JoinMethod(const Call& call) {
  std::vector<Text> pieces;
  for (const Value& item : Iterate(call.context, call.Required(0, "iterable"))) {
    pieces.push_back(item.text());
  }
  return Value(Join(pieces, call.self.text()));
}

Value SplitLinesMethod(const Call& call) {
  return Value(SplitLines(call.self.text(), call.Flag(0, "keepends")));
}

constexpr Builtin kStringMethods[] = {
    {"strip", StripMethod<Side::kBoth>},
    {"lstrip", StripMethod<Side::kLeft>},
    {"rstrip", StripMethod<Side::kRight>},
    {"split", SplitMethod<Side::kLeft>},
    {"rsplit", SplitMethod<Side::kRight>},
    {"splitlines", SplitLinesMethod},
    {"partition", PartitionMethod<Side::kLeft>},
    {"rpartition", PartitionMethod<Side::kRight>},
    {"startswith", AffixMethod<Side::kLeft>},
    {"endswith", AffixMethod<Side::kRight>},
    {"removeprefix", RemoveAffixMethod<Side::kLeft>},
    {"removesuffix", RemoveAffixMethod<Side::kRight>},
    {"find", FindSubstringMethod<Side::kLeft, false>},
    {"rfind", FindSubstringMethod<Side::kRight, false>},
    {"index", FindSubstringMethod<Side::kLeft, true>},
    {"rindex", FindSubstringMethod<Side::kRight, true>},
    {"count", CountSubstringMethod},
    {"replace", ReplaceMethod},
    {"join", JoinMethod},
    {"format", [](const Call& c) { return Value(FormatWithBraces(c)); }},
    {"lower", CaseMethod<Casing::kLower>},
    {"upper", CaseMethod<Casing::kUpper>},
    {"capitalize", CaseMethod<Casing::kCapitalized>},
    {"title", CaseMethod<Casing::kTitleMethod>},
    {"ljust", PadMethod<Side::kRight>},
    {"rjust", PadMethod<Side::kLeft>},
    {"center", PadMethod<Side::kBoth>},
    {"zfill", ZfillMethod},
    {"isspace", ClassMethod<IsSpace>},
    {"isalpha", ClassMethod<IsLetter>},
    {"isalnum", ClassMethod<IsAlphanumeric>},
    {"isdigit", ClassMethod<IsDigit>},
    {"isdecimal", ClassMethod<IsDigit>},
    {"isnumeric", ClassMethod<IsNumeric>},
    {"islower", [](const Call& c) { return Value(IsLowerCase(c.self.text().view())); }},
    {"isupper", [](const Call& c) { return Value(IsUpperCase(c.self.text().view())); }},
};

Value CopyMethod(const Call& call) { return call.self; }

Value MutatingMethod(const Call& call) {
  Fail("a template cannot change a ", call.self.TypeName(), " in place; use a namespace");
}

Value IndexOfItemMethod(const Call& call) {
  const std::vector<Value>& items = call.self.list().items;
  for (size_t i = 0; i < items.size(); ++i) {
    if (AreEqual(call.context, items[i], call.Required(0, "value"))) return Value::Integer(i);
  }
  Fail("the item is not in the list");
}

Value CountItemsMethod(const Call& call) {
  const std::vector<Value>& items = call.self.list().items;
  return Value::Integer(std::count_if(items.begin(), items.end(), [&](const Value& item) {
    return AreEqual(call.context, item, call.Required(0, "value"));
  }));
}

constexpr Builtin kListMethods[] = {
    {"index", IndexOfItemMethod}, {"count", CountItemsMethod}, {"copy", CopyMethod},
    {"append", MutatingMethod},   {"extend", MutatingMethod},  {"insert", MutatingMethod},
    {"pop", MutatingMethod},      {"remove", MutatingMethod},
};

Value GetMethod(const Call& call) {
  const Value& key = call.Required(0, "key");
  call.context.Charge(key.Cost());
  const Value* item = call.self.dict().Find(key);
  return item ? *item : call.Optional(1, "default");
}

Value ValuesMethod(const Call& call) {
  std::vector<Value> values;
  for (const Dict::Entry& entry : call.self.dict().entries()) values.push_back(entry.second);
  return Value(std::move(values), ListKind::kValues);
}

constexpr Builtin kDictMethods[] = {
    {"get", GetMethod, Charging::kByItself},
    {"items", [](const Call& c) { return Value(Pairs(c.self.dict()), ListKind::kItems); }},
    {"keys", [](const Call& c) { return Value(Iterate(c.context, c.self), ListKind::kKeys); }},
    {"values", ValuesMethod},
    {"copy", CopyMethod},
    {"update", MutatingMethod},
    {"pop", MutatingMethod},
    {"setdefault", MutatingMethod},
};

}  // namespace

std::span<const Builtin> StringMethods() { return kStringMethods; }

std::span<const Builtin> ListMethods() { return kListMethods; }

std::span<const Builtin> DictMethods() { return kDictMethods; }

}  // namespace nibble::jinja
