// The functions that every template sees: Jinja's, and the two that transformers adds.
#include <array>
#include <ctime>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/print.h"

namespace nibble::jinja {
namespace {

// The limit of Jinja's sandbox.
constexpr size_t kMaxRangeItems = 100'000;

Value RangeFunction(const Call& call) {
  const bool has_start = call.positional.size() > 1;
  const Int start = has_start ? call.positional[0].integer() : 0;
  const Int stop = call.Required(has_start, "stop").integer();
  const Int step = call.Integer(2, "step", 1);
  if (step == 0) Fail("a range's step cannot be zero");
  std::vector<Value> items;
  for (Int i = start; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxRangeItems) {
      Fail("a range has more than ", std::to_string(kMaxRangeItems), " items");
    }
    items.push_back(Value::Integer(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(items), ListKind::kRange);
}

// The arguments of Python's dict(): a dict or a list of pairs, then keywords.
Dict DictOfArguments(const Call& call) {
  Dict dict;
  if (!call.positional.empty()) {
    const Value& source = call.positional[0];
    for (const Value& pair :
         source.is_dict() ? Pairs(source.dict()) : Iterate(call.context, source)) {
      const std::vector<Value> parts = Iterate(call.context, pair);
      if (parts.size() != 2) Fail("a dict is made of pairs");
      call.context.Charge(parts[0].Cost());
      dict.Set(parts[0], parts[1]);
    }
  }
  for (const auto& [name, value] : call.keywords) dict.Set(Value(name), value);
  return dict;
}

class Namespace : public Object {
 public:
  explicit Namespace(Dict attributes) : attributes_(std::move(attributes)) {}

  std::string_view TypeName() const override { return "Namespace"; }

  Value Attribute(const Text& name) override {
    const Value* value = attributes_.Find(Value(name));
    return value ? *value : Value::Undefined(name);
  }

  void SetAttribute(const Text& name, const Value& value) override {
    attributes_.Set(Value(name), value);
  }

 private:
  Dict attributes_;
};

Value NamespaceFunction(const Call& call) {
  return Value(call.context.Make<Namespace>(DictOfArguments(call)));
}

// A namespace whose `next()` returns `current` and moves it on.
Value CyclerFunction(const Call& call) {
  if (call.positional.empty()) Fail("a cycler needs at least one item");
  Object* cycler = call.context.Make<Namespace>(Dict());
  cycler->SetAttribute(Text("current"), call.positional[0]);
  auto next = [cycler, items = call.positional, index = size_t{0}](const Call&) mutable {
    Value item = cycler->Attribute(Text("current"));
    cycler->SetAttribute(Text("current"), items[++index % items.size()]);
    return item;
  };
  cycler->SetAttribute(Text("next"), call.context.MakeFunction(std::move(next)));
  return Value(cycler);
}

// A function that returns nothing the first time, and the separator ever after.
Value JoinerFunction(const Call& call) {
  const Value separator = call.Optional(0, "sep", Value(Text(", ")));
  return call.context.MakeFunction([separator, next = Value(Text())](const Call&) mutable {
    return std::exchange(next, separator);
  });
}

Value RaiseExceptionFunction(const Call& call) {
  Fail(ToText(call.context, call.Required(0, "message")).view());
}

Value StrftimeNowFunction(const Call& call) {
  const Text& format = call.Required(0, "format").text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 4096> buffer{};
  const size_t size =
      std::strftime(buffer.data(), buffer.size(), std::string(format.view()).c_str(), &local);
  if (size == 0 && !format.empty()) Fail("strftime_now's result is too long");
  return Value(Text({buffer.data(), size}, format.OverallOrigin()));
}

constexpr Builtin kGlobals[] = {
    {"range", RangeFunction},
    {"dict", [](const Call& c) { return Value(DictOfArguments(c)); }},
    {"namespace", NamespaceFunction},
    {"cycler", CyclerFunction},
    {"joiner", JoinerFunction},
    {"raise_exception", RaiseExceptionFunction},
    {"strftime_now", StrftimeNowFunction},
};

}  // namespace

std::span<const Builtin> Globals() { return kGlobals; }

}  // namespace nibble::jinja
