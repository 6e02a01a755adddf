// Checks of any device's cross-entropy and QPOLA, and of their oracles, against recorded kernels.
// Each is a whole test's body, which it skips without the recordings.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/reference/cross_entropy.h"
#include "tests/kernels/golden.h"
#include "tests/support/optimizer_cases.h"

namespace nibble::test {

inline void ExpectGoldenQpola(const QpolaKernel& kernel) {
  for (int type = 0; type < std::ssize(kQpolaFormats); ++type) {
    const std::vector<GoldenCase> cases = TrainingGoldenCases("qpola", kParameterTypeNames[type]);
    if (cases.empty()) GTEST_SKIP() << kNoTrainingGolden;
    for (const GoldenCase& golden : cases) {
      const auto bytes = [&](const char* name) {
        return golden.tensors.at(name).ReadAll<uint8_t>();
      };
      const QpolaCase data = {static_cast<ParameterType>(type),
                              {.learning_rate = static_cast<float>(golden.arguments.at("lr")),
                               .epsilon = static_cast<float>(golden.arguments.at("eps"))},
                              bytes("g"),
                              bytes("p")};
      const std::vector<uint8_t> got = kernel(data);
      const std::vector<float> want = reference::DecodeParameters(data.type, bytes("p_out"));
      if (data.type == ParameterType::kF32) {
        EXPECT_TRUE(data.Matches(got, want)) << golden.name;
      } else {
        EXPECT_EQ(reference::DecodeParameters(data.type, got), want) << golden.name;
      }
    }
  }
}

// One row of a recording, whose stored columns repeat.
inline std::vector<float> GoldenLossRow(const GoldenCase& golden, const char* tensor, size_t row) {
  const size_t period = golden.tensors.at(tensor).shape[1];
  std::vector<float> values(golden.Int("vocab"));
  golden.tensors.at(tensor).ReadFloats(row * period, period, values.data());
  for (size_t i = period; i < values.size(); ++i) values[i] = values[i - period];
  return values;
}

// kernel(logits, label, scale, incoming) returns one row's gradients.
//
// The recorded kernel takes rounded log-probabilities, whose probabilities sum to a little more or
// less than 1, and uses them as they are. Ours divide by that sum, so it goes into the scale.
template <typename Kernel>
void ExpectGoldenCrossEntropy(Kernel kernel) {
  const std::vector<GoldenCase> cases = TrainingGoldenCases("cross_entropy_backward");
  if (cases.empty()) GTEST_SKIP() << kNoTrainingGolden;
  for (const GoldenCase& golden : cases) {
    const double scale = golden.arguments.at("grad_loss") / golden.arguments.at("count");
    const std::vector<int64_t> labels = golden.tensors.at("labels").ReadAll<int64_t>();
    for (size_t row = 0; row < labels.size(); ++row) {
      const int label = labels[row];
      const std::vector<float> logits = GoldenLossRow(golden, "log_probs", row);
      std::vector<float> want = GoldenLossRow(golden, "out", row);
      want[std::max(label, 0)] = golden.Floats("out_at_label")[row];
      double total = 0;
      for (const float logit : logits) total += std::exp(logit);
      std::vector<float> got =
          kernel(logits, label, scale * total, GoldenLossRow(golden, "grad_in", row));
      if (label != kIgnoredLabel) got[label] += scale * (total - 1);

      // All are within a rounding, and hardly any rounds the other way.
      size_t num_different = 0;
      for (size_t i = 0; i < want.size(); ++i) {
        if (RoundTo(DType::kBF16, got[i]) == want[i]) continue;
        ++num_different;
        ASSERT_NEAR(got[i], want[i], std::abs(want[i]) / 128 + 1e-5 * scale * std::exp(logits[i]))
            << golden.name << " row " << row << " column " << i;
      }
      EXPECT_LT(num_different, want.size() / 200) << golden.name << " row " << row;
    }
  }
}

}  // namespace nibble::test
