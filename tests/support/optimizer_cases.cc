#include "tests/support/optimizer_cases.h"

#include <cmath>

#include "tests/support/compare.h"

namespace nibble::test {
namespace {

// Of a move, what floats may lose: a few roundings, which strong damping magnifies.
constexpr float kMoveRounding = 4e-6F;

std::vector<float> StoredAs(ParameterType type, const std::vector<float>& values) {
  return reference::DecodeParameters(type, reference::EncodeParameters(type, values));
}

std::vector<QpolaCase> QpolaCasesOf(ParameterType type) {
  Random random(11);
  std::vector<QpolaCase> cases;
  for (const int count : {0, 1, 31, 33, 255, 256, 257, 513, 4400}) {
    cases.push_back(QpolaCase::Typical(type, count, random));
  }
  const QpolaCase typical = QpolaCase::Typical(type, 600, random);
  for (const float epsilon : {0.F, 1.F}) cases.emplace_back(typical).step.epsilon = epsilon;
  cases.emplace_back(typical).step.learning_rate = 1e30F;
  const size_t bytes = size_t{2001} * FormatOf(type).bytes;
  cases.push_back({type, {.learning_rate = 0.5F}, random.Bytes(bytes), random.Bytes(bytes)});
  return cases;
}

}  // namespace

QpolaCase QpolaCase::Typical(ParameterType type, int count, Random& random) {
  const float spread = type == ParameterType::kInt8 ? 30 : 1;
  std::vector<float> gradients(count);
  float lean = 0;
  for (int i = 0; i < count; ++i) {
    if (i % 100 == 0) lean = 2 * random.Normal();
    const int kind = random.Int(0, 50);
    const bool is_zero = kind < 3 || i / kQpolaSmallGroup == 3;
    gradients[i] = is_zero ? 0 : (random.Normal() + lean) * spread * (kind == 3 ? 20 : 0.25F);
  }
  return {type,
          {.learning_rate = 0.125F * spread},
          reference::EncodeParameters(type, gradients),
          reference::EncodeParameters(type, random.Normals(count, spread))};
}

std::vector<float> QpolaCase::Solve() const {
  return reference::Qpola(step, type, reference::DecodeParameters(type, gradients),
                          reference::DecodeParameters(type, values));
}

testing::AssertionResult QpolaCase::Matches(const std::vector<uint8_t>& got,
                                            const std::vector<float>& want) const {
  if (got.size() != values.size()) return testing::AssertionFailure() << got.size() << " bytes";
  const std::vector<float> before = reference::DecodeParameters(type, values);
  const std::vector<float> after = reference::DecodeParameters(type, got);
  const auto bounds = [&](float side) {
    std::vector<float> result(want.size());
    for (size_t i = 0; i < want.size(); ++i) {
      const float move = want[i] - (std::isfinite(before[i]) ? before[i] : 0);
      // A move that the clamp cut short, or that the dither undid, is only as large as these.
      const float rounding = kMoveRounding * (std::abs(move) + FormatOf(type).dither) + 1e-42F;
      result[i] = std::nextafter(want[i] + side * rounding, side * INFINITY);
    }
    return StoredAs(type, result);
  };
  const std::vector<float> least = bounds(-1);
  const std::vector<float> most = bounds(1);
  for (size_t i = 0; i < after.size(); ++i) {
    if (after[i] >= least[i] && after[i] <= most[i]) continue;
    return testing::AssertionFailure() << kParameterTypeNames[static_cast<int>(type)] << " element "
                                       << i << " of " << after.size() << " went from " << before[i]
                                       << " to " << after[i] << ", want " << want[i];
  }
  return testing::AssertionSuccess();
}

void ExpectQpolaLikeTheOracle(const QpolaKernel& kernel) {
  for (int type = 0; type < std::ssize(kQpolaFormats); ++type) {
    for (const QpolaCase& data : QpolaCasesOf(static_cast<ParameterType>(type))) {
      EXPECT_TRUE(data.Matches(kernel(data)));
    }
  }
}

AdamWCase AdamWCase::Typical(int count, Random& random) {
  AdamWCase data = {
      {.learning_rate = 0.5F, .weight_decay = 0.1F, .gradient_scale = 0.75F, .number = 3},
      random.Normals(count),
      {random.Normals(count), random.Normals(count), std::vector<float>(count)}};
  for (int i = 0; i < count; ++i) {
    const float size = i % 7 == 3 ? 0 : std::ldexp(1.F, random.Int(-40, 3));
    data.gradients[i] *= size;
    data.state.first_moments[i] *= size / 4;
    data.state.second_moments[i] = size * size * (1 + random.Uniform()) / 400;
  }
  return data;
}

testing::AssertionResult AdamWCase::Matches(const reference::AdamWState& got) const {
  const reference::AdamWState want = reference::AdamW(step, gradients, state);
  using State = reference::AdamWState;
  for (const auto part : {&State::values, &State::first_moments, &State::second_moments}) {
    testing::AssertionResult same = AllClose(got.*part, want.*part, 1e-6);
    if (!same) return same;
  }
  return testing::AssertionSuccess();
}

void ExpectAdamWLikeTheOracle(const std::function<reference::AdamWState(AdamWCase)>& kernel) {
  Random random(12);
  for (const int count : {0, 1, 15, 17, 511, 513, 9001}) {
    const AdamWCase data = AdamWCase::Typical(count, random);
    EXPECT_TRUE(data.Matches(kernel(data)));
  }
}

}  // namespace nibble::test
