#include "engine/text/grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <compare>

namespace nibble::grammar {
namespace {

// The automaton has a state for each remainder.
constexpr int kMaxStepDigits = 1024;

struct Decimal {
  explicit Decimal(std::string_view text) {
    negative = text.starts_with('-') && text.find_first_not_of("-0.") != std::string_view::npos;
    if (text.starts_with('-')) text.remove_prefix(1);
    const size_t point = std::min(text.find('.'), text.size());
    whole = text.substr(0, point);
    fraction = text.substr(std::min(point + 1, text.size()));
    fraction.erase(fraction.find_last_not_of('0') + 1);
  }

  bool negative = false;
  std::string whole;
  std::string fraction;
};

// How the text so far compares with a bound.
struct Comparison {
  bool negative = false;
  bool in_fraction = false;
  size_t num_digits = 0;  // Of this part, as far as they matter.
  int order = 0;          // Of the first digits that differ: -1, 0 or 1.

  auto operator<=>(const Comparison&) const = default;

  Comparison AfterPoint(const Decimal& bound) const {
    const size_t size = bound.whole.size();
    return {negative, true, 0, num_digits == size ? order : num_digits < size ? -1 : 1};
  }

  Comparison AfterDigit(char digit, const Decimal& bound) const {
    if (in_fraction && order != 0) return {negative, true, 0, order};
    const std::string& digits = in_fraction ? bound.fraction : bound.whole;
    if (num_digits >= digits.size()) {
      if (in_fraction) return {negative, true, num_digits, digit == '0' ? 0 : 1};
      return {negative, false, digits.size() + 1, 1};
    }
    const int difference = std::clamp(digit - digits[num_digits], -1, 1);
    return {negative, in_fraction, num_digits + 1, order != 0 ? order : difference};
  }

  int Result(const Decimal& bound) const {
    if (negative != bound.negative) return negative ? -1 : 1;
    const Comparison end = in_fraction ? *this : AfterPoint(bound);
    const int magnitude = end.order == 0 && end.num_digits < bound.fraction.size() ? -1 : end.order;
    return negative ? -magnitude : magnitude;
  }
};

CharDfa BoundDfa(NumberRule::Kind kind, const Decimal& bound, Budget& budget) {
  using Kind = NumberRule::Kind;
  return Explore(Comparison{}, budget, [&](const Comparison& state, const auto& add) {
    if (state == Comparison{}) add({'-', '-'}, {.negative = true});
    if (!state.in_fraction) add({'.', '.'}, state.AfterPoint(bound));
    for (char32_t digit = '0'; digit <= '9'; ++digit) {
      add({digit, digit}, state.AfterDigit(static_cast<char>(digit), bound));
    }
    const int order = state.Result(bound);
    if (order == 0) return kind == Kind::kAtLeast || kind == Kind::kAtMost;
    return (order > 0) == (kind == Kind::kAtLeast || kind == Kind::kAbove);
  });
}

// With the point moved right past the step's last digit, both numbers are whole.
CharDfa MultipleDfa(const Decimal& step, Budget& budget) {
  const std::string digits = step.whole + step.fraction;
  int modulus = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), modulus);
  if (step.negative || modulus == 0 || modulus > kMaxStepDigits) {
    Refuse("`multipleOf` can be enforced only if its digits make a number from 1 to " +
           std::to_string(kMaxStepDigits));
  }
  const int scale = static_cast<int>(step.fraction.size());
  using State = std::pair<int, int>;  // The remainder, and the digits after the point or -1.
  return Explore(State(0, -1), budget, [&](State state, const auto& add) {
    auto [remainder, places] = state;
    if (places < 0) add({'-', '-'}, state);
    if (places < 0) add({'.', '.'}, {remainder, 0});
    if (places == scale) add({'0', '0'}, state);
    for (int digit = 0; digit <= 9 && places < scale; ++digit) {
      const auto code = static_cast<char32_t>('0' + digit);
      add({code, code}, {(10 * remainder + digit) % modulus, places < 0 ? -1 : places + 1});
    }
    budget.Spend(scale / 4);
    for (int i = std::max(places, 0); i < scale; ++i) remainder = 10 * remainder % modulus;
    return remainder == 0;
  });
}

}  // namespace

std::string DecimalText(double value) {
  std::array<char, 400> text{};  // The least double has 324 places.
  return {text.data(),
          std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed).ptr};
}

CharDfa NumberDfa(const NumberRule& rule, Budget& budget) {
  const Decimal number(rule.number);
  return rule.kind == NumberRule::Kind::kMultipleOf ? MultipleDfa(number, budget)
                                                    : BoundDfa(rule.kind, number, budget);
}

}  // namespace nibble::grammar
