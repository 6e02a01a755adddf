#include "engine/text/jinja/loop.h"

#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/strings.h"

namespace nibble::jinja {

Loop::Loop(Context& context, std::vector<Value> items, int depth, Hooks hooks)
    : context_(context), candidates_(std::move(items)), depth_(depth), hooks_(std::move(hooks)) {}

bool Loop::Has(size_t count) {
  while (items_.size() < count && num_examined_ < candidates_.size()) {
    Value item = std::move(candidates_[num_examined_++]);
    if (!hooks_.filter || hooks_.filter(item)) items_.push_back(std::move(item));
  }
  return items_.size() >= count;
}

std::optional<Value> Loop::Next() {
  if (!Has(index_ + 1)) return std::nullopt;
  return items_[index_++];
}

void Loop::Close() {
  candidates_ = std::vector<Value>();
  items_ = std::vector<Value>();
  hooks_ = {};
}

Value Loop::Attribute(const Text& name) {
  if (items_.empty()) Fail("'loop' is used after its loop has ended");
  // A copy, since `Has` runs template code, which may move the name's bytes.
  const std::string key(name.view());
  if (key == "index") return Value::Integer(index_);
  if (key == "index0") return Value::Integer(index_ - 1);
  if (key == "first") return Value(index_ == 1);
  if (key == "last") return Value(!Has(index_ + 1));
  if (key == "previtem" && index_ > 1) return items_[index_ - 2];
  if (key == "nextitem" && Has(index_ + 1)) return items_[index_];
  if (key == "depth") return Value::Integer(depth_ + 1);
  if (key == "depth0") return Value::Integer(depth_);
  if (key == "cycle") return context_.MakeFunction([this](const Call& c) { return Cycle(c); });
  if (key == "changed") return context_.MakeFunction([this](const Call& c) { return Changed(c); });
  if (key != "length" && key != "revindex" && key != "revindex0") return Value::Undefined(name);
  Has(kUnlimited);
  if (key == "length") return Value::Integer(items_.size());
  return Value::Integer(items_.size() - index_ + (key == "revindex"));
}

Value Loop::Invoke(const Call& call) {
  if (!hooks_.recurse) Fail("only a running loop that is marked 'recursive' can be called");
  return hooks_.recurse(call.Required(0, "iterable"));
}

Value Loop::Cycle(const Call& call) const {
  if (call.positional.empty()) Fail("loop.cycle needs at least one item");
  return call.positional[(index_ - 1) % call.positional.size()];
}

Value Loop::Changed(const Call& call) {
  const Value previous = std::exchange(last_changed_, Value(call.positional));
  return Value(!AreEqual(context_, previous, last_changed_));
}

}  // namespace nibble::jinja
