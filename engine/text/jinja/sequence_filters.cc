// Jinja's filters on lists, dicts and whatever else can be iterated over.
#include <algorithm>
#include <unordered_set>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/numbers.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace nibble::jinja {
namespace {

std::vector<Value> ItemsOf(const Call& call) { return Iterate(call.context, call.self); }

Value Generator(std::vector<Value> items) { return Value(std::move(items), ListKind::kGenerator); }

// Follows an `attribute` argument such as "function.name" or "calls.0"; None is the item itself.
Value FollowPath(Context& context, Value item, const Value& path, const Value& fallback = {}) {
  if (path.is_none()) return item;
  if (!path.is_text()) return GetItem(context, item, path);
  for (const Text& part : Split(path.text(), Text("."), kUnlimited, Side::kLeft)) {
    context.Charge(1 + part.size() / kBytesPerStep);
    const std::optional<Int> index = ParseInteger(part.view(), 10);
    item = GetItem(context, item, index ? Value::Integer(*index) : Value(part));
    if (item.is_undefined() && !fallback.is_none()) item = fallback;
  }
  return item;
}

// What an item is compared by.
Value SortKey(Context& context, const Value& item, const Value& path, bool is_case_sensitive,
              const Value& fallback = {}) {
  Value key = FollowPath(context, item, path, fallback);
  context.Charge(key.Cost());
  if (is_case_sensitive || !key.is_text()) return key;
  return Value(ChangeCase(key.text(), Casing::kLower));
}

std::vector<Value> SortedBy(Context& context, const std::vector<Value>& items, bool is_descending,
                            const std::function<Value(const Value&)>& key_of) {
  std::vector<Dict::Entry> keyed;
  keyed.reserve(items.size());
  for (const Value& item : items) keyed.emplace_back(key_of(item), item);
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& left, const auto& right) {
    return is_descending ? IsLess(context, right.first, left.first)
                         : IsLess(context, left.first, right.first);
  });
  std::vector<Value> sorted;
  sorted.reserve(items.size());
  for (Dict::Entry& entry : keyed) sorted.push_back(std::move(entry.second));
  return sorted;
}

Value SortFilter(const Call& call) {
  std::vector<Value> paths = {call.Optional(2, "attribute")};
  if (paths[0].is_text()) {
    paths = Value(Split(paths[0].text(), Text(","), kUnlimited, Side::kLeft)).list().items;
  }
  return Value(SortedBy(call.context, ItemsOf(call), call.Flag(0, "reverse"), [&](const Value& v) {
    std::vector<Value> keys = paths;
    for (Value& key : keys) key = SortKey(call.context, v, key, call.Flag(1, "case_sensitive"));
    return Value(std::move(keys));
  }));
}

Value DictSortFilter(const Call& call) {
  const Text by = call.OptionalText(1, "by").value_or(Text("key"));
  if (by.view() != "key" && by.view() != "value") Fail("dictsort sorts by 'key' or by 'value'");
  const Value position = Value::Integer(by.view() == "value");
  const auto key_of = [&](const Value& pair) {
    return SortKey(call.context, pair, position, call.Flag(0, "case_sensitive"));
  };
  return Value(SortedBy(call.context, Pairs(call.self.dict()), call.Flag(2, "reverse"), key_of));
}

Value GroupByFilter(const Call& call) {
  const Value& path = call.Required(0, "attribute");
  const Value fallback = call.Optional(1, "default");
  const auto key_of = [&](const Value& item) {
    return SortKey(call.context, item, path, call.Flag(2, "case_sensitive"), fallback);
  };
  const std::vector<Value> items = SortedBy(call.context, ItemsOf(call), false, key_of);
  std::vector<Value> groups;
  for (auto begin = items.begin(), end = begin; begin != items.end(); begin = end) {
    const Value key = key_of(*begin);
    end = std::find_if(begin + 1, items.end(), [&](const Value& item) {
      return !AreEqual(call.context, key_of(item), key);
    });
    groups.emplace_back(std::vector<Value>{FollowPath(call.context, *begin, path, fallback),
                                           Value(std::vector<Value>(begin, end))},
                        ListKind::kTuple);
  }
  return Value(std::move(groups));
}

// The key of `unique`, `min` and `max`, which take the same arguments.
Value SelectionKey(const Call& call, const Value& item) {
  return SortKey(call.context, item, call.Optional(1, "attribute"), call.Flag(0, "case_sensitive"));
}

Value UniqueFilter(const Call& call) {
  std::unordered_set<std::string> seen;
  std::vector<Value> kept;
  for (const Value& item : ItemsOf(call)) {
    const Value key = SelectionKey(call, item);
    const std::optional<std::string> hash_key = key.HashKey();
    if (!hash_key) key.FailExpected("strings or numbers for unique");
    if (seen.insert(*hash_key).second) kept.push_back(item);
  }
  return Generator(std::move(kept));
}

template <bool kIsMaximum>
Value ExtremeFilter(const Call& call) {
  const std::vector<Value> sorted = SortedBy(call.context, ItemsOf(call), kIsMaximum,
                                             [&](const Value& v) { return SelectionKey(call, v); });
  return sorted.empty() ? Value::Undefined() : sorted[0];
}

Value SumFilter(const Call& call) {
  Value total = call.Optional(1, "start", Value::Integer(0));
  for (const Value& item : ItemsOf(call)) {
    const Value term = FollowPath(call.context, item, call.Optional(0, "attribute"));
    total = Apply(call.context, Operator::kAdd, total, term);
  }
  return total;
}

Value JoinFilter(const Call& call) {
  const Text separator = ToText(call.context, call.Optional(0, "d", Value(Text())));
  const std::vector<Value> items = ItemsOf(call);
  TextBuilder out;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.Append(separator);
    out.Append(
        ToText(call.context, FollowPath(call.context, items[i], call.Optional(1, "attribute"))));
  }
  return Value(out.Build());
}

// The call that hands `item` to the filter or test which argument `name_position` names.
Call ForwardedCall(const Call& call, const Value& item, size_t name_position) {
  return {call.context,
          item,
          {call.positional.begin() + name_position + 1, call.positional.end()},
          call.keywords};
}

Value MapFilter(const Call& call) {
  if (!call.self.IsTrue()) return Generator({});
  std::vector<Value> items = ItemsOf(call);
  for (Value& item : items) {
    if (call.positional.empty()) {
      item = FollowPath(call.context, item, call.Required(0, "attribute"),
                        call.Optional(1, "default"));
    } else {
      item = InvokeFilter(call.positional[0].text().view(), ForwardedCall(call, item, 0));
    }
  }
  return Generator(std::move(items));
}

template <bool kKeepsMatches, bool kByAttribute>
Value SelectFilter(const Call& call) {
  if (!call.self.IsTrue()) return Generator({});
  constexpr size_t kTestPosition = kByAttribute ? 1 : 0;
  const Value path = kByAttribute ? call.Required(0, "attribute") : Value();
  std::vector<Value> kept;
  for (const Value& item : ItemsOf(call)) {
    const Value tested = FollowPath(call.context, item, path);
    const bool matches = call.positional.size() > kTestPosition
                             ? InvokeTest(call.positional[kTestPosition].text().view(),
                                          ForwardedCall(call, tested, kTestPosition))
                             : tested.IsTrue();
    if (matches == kKeepsMatches) kept.push_back(item);
  }
  return Generator(std::move(kept));
}

Value FirstFilter(const Call& call) {
  if (!call.self.is_list()) {
    return FirstFilter({call.context, Value(ItemsOf(call))});
  }
  const List& list = call.self.list();
  if (list.num_consumed == list.items.size()) return Value::Undefined();
  return list.items[list.kind == ListKind::kGenerator ? list.num_consumed++ : 0];
}

Value LastFilter(const Call& call) {
  const Value all = call.self.is_list() ? call.self : Value(ItemsOf(call));
  return all.list().items.empty() ? Value::Undefined() : all.list().items.back();
}

Value ReverseFilter(const Call& call) {
  if (call.self.is_text()) return GetSlice(call.context, call.self, {}, {}, Value::Integer(-1));
  std::vector<Value> items = ItemsOf(call);
  std::reverse(items.begin(), items.end());
  // Python reverses lazily what has a length, and lists the rest.
  return call.self.is_list(ListKind::kGenerator) ? Value(std::move(items))
                                                 : Generator(std::move(items));
}

Value ItemsFilter(const Call& call) {
  return Generator(call.self.is_undefined() ? std::vector<Value>() : Pairs(call.self.dict()));
}

size_t CountArgument(const Call& call, std::string_view keyword) {
  const Int count = call.Required(0, keyword).integer();
  if (count < 1 || count > Int{kMaxListItems}) Fail("'", keyword, "' is out of range");
  call.context.Charge(count);
  return count;
}

Value BatchFilter(const Call& call) {
  const size_t size = CountArgument(call, "linecount");
  const Value fill = call.Optional(1, "fill_with");
  const std::vector<Value> items = ItemsOf(call);
  std::vector<Value> batches;
  for (size_t begin = 0; begin < items.size(); begin += size) {
    std::vector<Value> batch(items.begin() + begin,
                             items.begin() + std::min(begin + size, items.size()));
    if (!fill.is_none()) batch.resize(size, fill);
    batches.emplace_back(std::move(batch));
  }
  return Generator(std::move(batches));
}

Value SliceFilter(const Call& call) {
  const size_t count = CountArgument(call, "slices");
  const Value fill = call.Optional(1, "fill_with");
  const std::vector<Value> items = ItemsOf(call);
  std::vector<Value> slices;
  auto next = items.begin();
  for (size_t i = 0; i < count; ++i) {
    const bool is_long = i < items.size() % count;
    std::vector<Value> slice(next, next + items.size() / count + is_long);
    next += slice.size();
    if (!fill.is_none() && !is_long) slice.push_back(fill);
    slices.emplace_back(std::move(slice));
  }
  return Generator(std::move(slices));
}

Value AttrFilter(const Call& call) {
  const Text& name = call.Required(0, "name").text();
  const bool is_item = call.self.is_dict() && FindMethod(call.self, name.view()) == nullptr;
  return is_item ? Value::Undefined(name) : GetAttribute(call.context, call.self, name);
}

Value LengthFilter(const Call& call) { return Value::Integer(Length(call.context, call.self)); }

constexpr Builtin kSequenceFilters[] = {
    {"length", LengthFilter, Charging::kByItself},
    {"count", LengthFilter, Charging::kByItself},
    {"first", FirstFilter, Charging::kByItself},
    {"last", LastFilter, Charging::kByItself},
    {"list", [](const Call& c) { return Value(ItemsOf(c)); }},
    {"items", ItemsFilter},
    {"join", JoinFilter},
    {"map", MapFilter},
    {"select", SelectFilter<true, false>},
    {"reject", SelectFilter<false, false>},
    {"selectattr", SelectFilter<true, true>},
    {"rejectattr", SelectFilter<false, true>},
    {"sort", SortFilter},
    {"dictsort", DictSortFilter},
    {"groupby", GroupByFilter},
    {"unique", UniqueFilter},
    {"reverse", ReverseFilter},
    {"min", ExtremeFilter<false>},
    {"max", ExtremeFilter<true>},
    {"sum", SumFilter},
    {"batch", BatchFilter},
    {"slice", SliceFilter},
    {"attr", AttrFilter},
};

}  // namespace

std::span<const Builtin> SequenceFilters() { return kSequenceFilters; }

}  // namespace nibble::jinja
