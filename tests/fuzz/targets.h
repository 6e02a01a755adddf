// One function for each parser that we wrote. It gives the parser any bytes, and uses the result.
#pragma once

#include <string_view>

namespace nibble::fuzz {

// It may throw Error, which is a refusal. Any other exception, like any crash, is a finding.
using Target = void (*)(std::string_view input);

// Ends the program, listing the names, if there is none of this one.
Target FindTarget(std::string_view name);

}  // namespace nibble::fuzz
