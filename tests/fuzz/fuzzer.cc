// libFuzzer's way in. NIBBLE_FUZZ_TARGET names the parser.
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "engine/base/error.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const name = std::getenv("NIBBLE_FUZZ_TARGET");
  static const nibble::fuzz::Target target = nibble::fuzz::FindTarget(name != nullptr ? name : "");
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const nibble::Error&) {
    return 0;  // A refusal is a right answer.
  }
  return 0;
}
