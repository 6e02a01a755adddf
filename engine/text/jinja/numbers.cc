#include "engine/text/jinja/numbers.h"

#include <cctype>
#include <cstdlib>
#include <string>

namespace nibble::jinja {
namespace {

// In lower case, and without the underscores that may stand between digits.
std::string NormalizeNumber(std::string_view bytes) {
  std::string normal;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const bool separates = bytes[i] == '_' && i > 0 && i + 1 < bytes.size() && bytes[i - 1] != '_';
    if (!separates) normal += static_cast<char>(std::tolower(static_cast<unsigned char>(bytes[i])));
  }
  return normal;
}

}  // namespace

std::optional<Int> ParseInteger(std::string_view bytes, int base) {
  const std::string normal = NormalizeNumber(bytes);
  std::string_view digits = normal;
  const bool is_negative = digits.starts_with('-');
  if (is_negative || digits.starts_with('+')) digits.remove_prefix(1);
  for (const auto& [prefix, implied] : {std::pair{"0x", 16}, {"0o", 8}, {"0b", 2}}) {
    if (!digits.starts_with(prefix) || (base != 0 && base != implied)) continue;
    digits.remove_prefix(2);
    base = implied;
  }
  if (base == 0) base = 10;
  if (digits.empty()) return std::nullopt;
  Int number = 0;
  for (const char digit : digits) {
    const size_t value = std::string_view("0123456789abcdefghijklmnopqrstuvwxyz").find(digit);
    if (value >= static_cast<size_t>(base) || __builtin_mul_overflow(number, base, &number) ||
        __builtin_add_overflow(number, value, &number)) {
      return std::nullopt;
    }
  }
  return is_negative ? -number : number;
}

std::optional<double> ParseFloat(std::string_view bytes) {
  const std::string normal = NormalizeNumber(bytes);
  // strtod also reads hexadecimal and "nan(...)", which Python does not.
  if (normal.empty() || normal.find_first_of("x(") != std::string::npos) return std::nullopt;
  char* end = nullptr;
  const double number = std::strtod(normal.c_str(), &end);
  if (end != normal.c_str() + normal.size()) return std::nullopt;
  return number;
}

}  // namespace nibble::jinja
