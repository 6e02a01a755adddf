// The `loop` variable, which also walks the items of its `for`.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "engine/text/jinja/context.h"

namespace nibble::jinja {

class Loop : public Object {
 public:
  // Either function may be empty. As in Jinja, the filter sees an item only when that item is
  // needed, so it can depend on what earlier iterations put in a namespace.
  struct Hooks {
    std::function<bool(const Value& item)> filter;
    std::function<Value(const Value& iterable)> recurse;
  };

  Loop(Context& context, std::vector<Value> items, int depth, Hooks hooks);

  // Moves to the next item. Returns nothing after the last.
  std::optional<Value> Next();
  // Lets go of the items and the hooks: this object lives on until the render ends.
  void Close();

  std::string_view TypeName() const override { return "LoopContext"; }
  Value Attribute(const Text& name) override;
  bool IsCallable() const override { return true; }
  Value Invoke(const Call& call) override;

 private:
  // Whether at least `count` items pass the filter.
  bool Has(size_t count);
  Value Cycle(const Call& call) const;
  Value Changed(const Call& call);

  Context& context_;
  std::vector<Value> candidates_;
  size_t num_examined_ = 0;
  std::vector<Value> items_;
  size_t index_ = 0;  // Counts from 1.
  int depth_;
  Hooks hooks_;
  Value last_changed_;
};

}  // namespace nibble::jinja
