// Random seeds and names. They are unique, not secret.
#pragma once

#include <cstdint>
#include <string>

namespace nibble {

uint64_t RandomBits();
std::string RandomId();      // 24 hexadecimal digits.
std::string RandomCallId();  // 9 letters and digits.

}  // namespace nibble
