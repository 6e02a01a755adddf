// Python's two kinds of string formatting: `"%s" % x` and `"{}".format(x)`.
#pragma once

#include <string>

#include "engine/text/jinja/context.h"
#include "engine/text/jinja/value.h"

namespace nibble::jinja {

// `arguments` is a tuple, a dict for `%(name)s`, or the one argument.
Text FormatWithPercent(Context& context, const Text& pattern, const Value& arguments);

// The pattern is `call.self`.
Text FormatWithBraces(const Call& call);

// A finite number as printf writes it; `type` is 'e', 'f' or 'g'.
std::string FormatFloat(double number, char type, int precision);

}  // namespace nibble::jinja
