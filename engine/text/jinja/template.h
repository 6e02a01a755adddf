// A Jinja template, run as transformers runs chat templates: in the immutable sandbox, with
// trim_blocks, lstrip_blocks, loop controls, and its `tojson`, `raise_exception` and
// `strftime_now`.
#pragma once

#include <cstddef>
#include <string_view>

#include "engine/text/jinja/interpreter.h"
#include "engine/text/jinja/limits.h"
#include "engine/text/jinja/parser.h"

namespace nibble::jinja {

// Both functions throw Error(kInvalidArgument), with the line at fault. Any number of threads may
// render at once.
class Template {
 public:
  explicit Template(std::string_view source) : body_(ParseTemplate(source)) {}

  Text Render(const Dict& variables, size_t max_steps = kMaxSteps) const {
    return Interpreter(variables, max_steps).Run(body_);
  }

 private:
  Body body_;
};

}  // namespace nibble::jinja
