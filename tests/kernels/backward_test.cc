#include <algorithm>
#include <numeric>

#include "kernels/cpu/dense_attention.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/elementwise.h"
#include "tests/kernels/kernel_fixture.h"

namespace nibble::test {
namespace {

using FloatArray = std::vector<float>;

// Queries, keys, values and the output, or their gradients.
struct AttentionData {
  AttentionData(const AttentionShape& shape, int rows, Random& random, float spread)
      : queries(random.Normals(rows * shape.num_heads * shape.head_dim, spread)),
        keys(random.Normals(rows * shape.num_kv_heads * shape.head_dim, spread)),
        values(random.Normals(keys.size(), spread)),
        out(random.Normals(queries.size())) {}

  cpu::AttentionArrays arrays() { return {queries.data(), keys.data(), values.data(), out.data()}; }

  FloatArray queries;
  FloatArray keys;
  FloatArray values;
  FloatArray out;
};

class BackwardTest : public KernelTest {
 protected:
  // Runs the sequences in pieces, and compares each with the oracle.
  void CheckAttention(const AttentionShape& shape, const std::vector<int>& lengths) {
    std::vector<cpu::SequenceRuns> sequences;
    int rows = 0;
    for (const int length : lengths) {
      sequences.push_back({{rows, rows + length}});
      rows += length;
    }
    AttentionData data(shape, rows, random_, 1);
    AttentionData gradients(shape, rows, random_, 0);
    cpu::DenseAttention attention(context_, shape.num_heads, std::ranges::max(lengths));
    for (const cpu::RowRange piece : {cpu::RowRange{0, 21}, {21, rows}}) {
      attention.Forward({shape, sequences, data.arrays(), piece});
      attention.Backward({shape, sequences, data.arrays(), piece}, gradients.arrays());
    }
    for (const cpu::SequenceRuns& sequence : sequences) {
      const auto own = [&](std::span<const float> array) {
        const size_t width = array.size() / rows;
        return array.subspan(sequence[0].begin * width, sequence[0].size() * width);
      };
      const reference::AttentionGradients want = reference::AttentionBackward(
          shape, own(data.queries), own(data.keys), own(data.values), own(gradients.out));
      EXPECT_TRUE(AllClose(
          own(data.out),
          reference::Attention(shape, own(data.queries), own(data.keys), own(data.values)), 1e-5));
      EXPECT_TRUE(AllClose(own(gradients.queries), want.queries, 1e-5));
      EXPECT_TRUE(AllClose(own(gradients.keys), want.keys, 1e-5));
      EXPECT_TRUE(AllClose(own(gradients.values), want.values, 1e-5));
    }
  }

  // The gradient of dot(oracle(), weights) by `in`, from central differences.
  template <typename Oracle>
  static FloatArray Differences(FloatArray& in, const FloatArray& weights, const Oracle& oracle) {
    constexpr float kStep = 0x1p-7F;
    FloatArray gradient;
    for (float& value : in) {
      const float middle = value;
      const auto at = [&](float offset) {
        value = middle + offset;
        const FloatArray out = oracle();
        value = middle;
        return std::inner_product(out.begin(), out.end(), weights.begin(), 0.0);
      };
      gradient.push_back((at(kStep) - at(-kStep)) / (2 * kStep));
    }
    return gradient;
  }
};
NIBBLE_KERNEL_SUITE(BackwardTest);

TEST_P(BackwardTest, AttentionMatchesTheOracleWithEveryMask) {
  for (const bool causal : {true, false}) {
    for (const int window : {0, 1, 19}) {
      SCOPED_TRACE(testing::Message() << "causal " << causal << ", window " << window);
      CheckAttention({4, 2, 32, 0.2F, window, causal}, {1, 15, 16, 17, 50});
    }
  }
}

TEST_P(BackwardTest, AttentionTakesAnyHeadSizeAndMoreKeysThanABatchHolds) {
  CheckAttention({3, 1, 21, 0.3F}, {150});
  CheckAttention({1, 1, 256, 0.06F}, {23});
}

TEST_P(BackwardTest, NormMatchesDifferencesAlsoInPlace) {
  constexpr int kCount = 37;
  FloatArray in = random_.Normals(kCount);
  const FloatArray gain = random_.Normals(kCount);
  FloatArray out_gradient = random_.Normals(kCount);
  const FloatArray want =
      Differences(in, out_gradient, [&] { return reference::RmsNorm(in, gain, 0.1F); });
  FloatArray both = out_gradient;
  kernels_.rms_norm_backward(in.data(), gain.data(), 0.1F, kCount, both.data(), both.data());
  EXPECT_TRUE(AllClose(both, want, 1e-3));

  kernels_.rms_norm_backward(in.data(), gain.data(), 0.1F, kCount, out_gradient.data(),
                             both.data());
  kernels_.scale(both.data(), 0.5F, kCount, both.data());
  EXPECT_TRUE(AllClose(both, want, 1e-3));
  EXPECT_EQ(out_gradient, FloatArray(kCount));
}

TEST_P(BackwardTest, GatedActivationsMatchDifferences) {
  constexpr int kCount = 37;
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    FloatArray gate = random_.Normals(kCount, 2);
    gate[0] = -200;
    gate[1] = 200;
    FloatArray up = random_.Normals(kCount);
    FloatArray out_gradient = random_.Normals(kCount);
    const auto oracle = [&] { return reference::GatedActivation(activation, gate, up); };
    const FloatArray want_gate = Differences(gate, out_gradient, oracle);
    const FloatArray want_up = Differences(up, out_gradient, oracle);
    FloatArray gate_gradient(kCount);
    FloatArray up_gradient(kCount);
    kernels_.gated_activation_backward(activation, gate.data(), up.data(), kCount,
                                       out_gradient.data(), gate_gradient.data(),
                                       up_gradient.data());
    EXPECT_TRUE(AllClose(gate_gradient, want_gate, 2e-3));
    EXPECT_TRUE(AllClose(up_gradient, want_up, 1e-3));
    EXPECT_EQ(out_gradient, FloatArray(kCount));
  }
}

}  // namespace
}  // namespace nibble::test
