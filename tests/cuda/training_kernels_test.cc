// Attention, cross-entropy and the optimizers of training, against their oracles and recordings.
#include <cstring>

#include "kernels/cuda/training/optimizers.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/training_cases.h"
#include "tests/kernels/golden_training.h"

namespace nibble::cuda {
namespace {

class TrainingKernelsTest : public GpuTest {
 protected:
  void ExpectAttention(const AttentionShape& shape, const std::vector<int>& lengths) const {
    for (const Queue& queue : Queues()) {
      SCOPED_TRACE(testing::Message()
                   << NameOf(queue.arch) << ", heads of " << shape.head_dim << ", window "
                   << shape.window << ", causal " << shape.causal);
      const DenseAttentionCase data(shape, lengths);
      data.Forward(queue);
      data.Backward(queue);
      for (size_t i = 0; i < lengths.size(); ++i) EXPECT_TRUE(data.Matches(i, lengths[i]));
      EXPECT_TRUE(data.IsWrittenExactly());
      const std::vector<float> first_run = data.KeyGradients();
      data.Backward(queue);
      EXPECT_TRUE(test::SameBits(data.KeyGradients(), first_run));
    }
  }

  // The tensors start `lead` elements into their memory, and nothing around them may change.
  test::QpolaKernel QpolaAt(int lead) const {
    return [queue = Queues()[0], lead](const test::QpolaCase& data) {
      const size_t margin = lead * FormatOf(data.type).bytes;
      const auto framed = [&](std::vector<uint8_t> bytes) {
        bytes.insert(bytes.begin(), margin, 0x3C);
        bytes.insert(bytes.end(), 64, 0x3C);
        return bytes;
      };
      const DeviceArray<uint8_t> gradients = Upload(framed(data.gradients));
      const DeviceArray<uint8_t> values = Upload(framed(data.values));
      Qpola(queue, data.step, data.type, data.Count(), gradients.get() + margin,
            values.get() + margin);
      std::vector<uint8_t> got = Download(values.get() + margin, data.values.size());
      EXPECT_EQ(Download(values.get(), margin + got.size() + 64), framed(got));
      return got;
    };
  }
};

TEST_F(TrainingKernelsTest, AttentionMatchesTheOracleForEveryHeadAndMask) {
  for (const int dim : {64, 96, 128, 256}) {
    const float scale = 1 / std::sqrt(static_cast<float>(dim));
    for (const bool causal : {true, false}) {
      ExpectAttention({4, 2, dim, scale, 0, causal}, {65, 1, 0, 63, 64, 17, 193});
      ExpectAttention({3, 1, dim, scale, 37, causal}, {15, 200, 38});
    }
  }
}

TEST_F(TrainingKernelsTest, AttentionWindowsEndWhereTheyShould) {
  for (const int window : {1, 2, 63, 64, 65, 128, 129, 1 << 30}) {
    ExpectAttention({2, 2, 64, 0.125F, window}, {260});
  }
}

TEST_F(TrainingKernelsTest, AttentionMatchesTheOracleOnALongSequence) {
  ExpectAttention({2, 1, 128, 0.09F}, {1024});
}

TEST_F(TrainingKernelsTest, CrossEntropyMatchesTheOracleInAnyLayout) {
  constexpr int kRows = 9;  // With an odd stride, they start at every alignment.
  for (const Queue& queue : Queues()) {
    for (const int vocab : {1, 7, 8, 9, 1000, 16384, 50257, 128256}) {
      for (const LossLayout& layout : {LossLayout{kRows, vocab, false, true, 8},
                                       LossLayout{kRows, vocab, true, true, 1 - vocab % 2},
                                       LossLayout{kRows, vocab, true, false, 0},
                                       LossLayout{kRows, vocab, false, false, 2, 3}}) {
        const CrossEntropyCase data(layout);
        CrossEntropy(queue, data.params());
        for (int row = 0; row < kRows; ++row) EXPECT_TRUE(data.Matches(row)) << vocab;
        EXPECT_TRUE(data.IsWrittenExactly()) << vocab;
      }
    }
  }
}

TEST_F(TrainingKernelsTest, CrossEntropyGivesTheLossAlone) {
  const CrossEntropyCase data({.rows = 5, .vocab = 50257});
  CrossEntropyParams params = data.params();
  params.gradients = {};
  CrossEntropy(Queues()[0], params);
  for (int row = 0; row < 5; ++row) EXPECT_TRUE(data.Matches(row, false));
}

// One row, in place.
reference::RowLoss LossOnDevice(const Queue& queue, const std::vector<float>& logits, int32_t label,
                                float scale, const std::vector<float>& incoming) {
  const int vocab = logits.size();
  const GuardedMatrix row(1, vocab, 0);
  const GuardedMatrix in(1, vocab, 0);
  row.Fill(logits);
  in.Fill(incoming);
  const DeviceArray<int32_t> labels = Upload(std::vector<int32_t>{label});
  const DeviceArray<float> loss = MakeDeviceArray<float>(1);
  CrossEntropy(queue,
               {1, vocab, row.view(), labels.get(), scale, in.view(), row.view(), loss.get()});
  return {.loss = Download(loss.get(), 1)[0], .gradients = row.Read(0, 1)};
}

TEST_F(TrainingKernelsTest, CrossEntropyTakesMaskedLogitsAndShowsDivergedOnes) {
  const std::vector<float> zeros(100);
  std::vector<float> logits(100, -INFINITY);
  logits[40] = logits[99] = 1e30F;
  const reference::RowLoss masked = LossOnDevice(Queues()[0], logits, 40, 1, zeros);
  EXPECT_FLOAT_EQ(masked.loss, std::log(2.F));
  EXPECT_EQ(masked.gradients, reference::CrossEntropy(logits, 40, 1).gradients);
  for (const float logit : {NAN, INFINITY}) {
    logits[17] = logit;
    const reference::RowLoss row = LossOnDevice(Queues()[0], logits, 40, 1, zeros);
    EXPECT_TRUE(std::isnan(row.loss) && std::isnan(row.gradients[0]));
    EXPECT_EQ(LossOnDevice(Queues()[0], logits, kIgnoredLabel, 1, zeros).gradients, zeros);
  }
}

TEST_F(TrainingKernelsTest, CrossEntropyReproducesTheRecordedKernel) {
  test::ExpectGoldenCrossEntropy(
      [&](const auto&... row) { return LossOnDevice(Queues()[0], row...).gradients; });
}

TEST_F(TrainingKernelsTest, QpolaMatchesTheOracleAtAnyAlignment) {
  test::ExpectQpolaLikeTheOracle(QpolaAt(16));
  test::ExpectQpolaLikeTheOracle(QpolaAt(3));
}

TEST_F(TrainingKernelsTest, QpolaReproducesTheRecordedKernels) {
  test::ExpectGoldenQpola(QpolaAt(0));
}

TEST_F(TrainingKernelsTest, QpolaStartsItsGroupsAnewInEachTensorOfATable) {
  test::Random random(2);
  std::vector<test::QpolaCase> tensors;
  std::vector<int64_t> starts = {0};
  std::vector<uint8_t> gradients;
  std::vector<uint8_t> values;
  for (const int count : {1000, 9000, 0, 33, 4097, 1}) {
    const test::QpolaCase& data =
        tensors.emplace_back(test::QpolaCase::Typical(ParameterType::kF32, count, random));
    starts.push_back(starts.back() + count);
    gradients.insert(gradients.end(), data.gradients.begin(), data.gradients.end());
    values.insert(values.end(), data.values.begin(), data.values.end());
  }
  const DeviceArray<int64_t> device_starts = Upload(starts);
  const DeviceArray<uint8_t> device_gradients = Upload(gradients);
  const DeviceArray<uint8_t> device_values = Upload(values);
  Qpola(Queues()[0], tensors[0].step, TensorTable{6, 9000, device_starts.get()},
        reinterpret_cast<const float*>(device_gradients.get()),
        reinterpret_cast<float*>(device_values.get()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const uint8_t* tensor = device_values.get() + starts[i] * sizeof(float);
    EXPECT_TRUE(tensors[i].Matches(Download(tensor, tensors[i].values.size())));
  }
}

TEST_F(TrainingKernelsTest, AdamWMatchesTheOracle) {
  test::ExpectAdamWLikeTheOracle([&](const test::AdamWCase& data) {
    const size_t count = data.gradients.size();
    const DeviceArray<float> gradients = Upload(data.gradients);
    const DeviceArray<float> values = Upload(data.state.values);
    const DeviceArray<float> first = Upload(data.state.first_moments);
    const DeviceArray<float> second = Upload(data.state.second_moments);
    AdamW(Queues()[0], data.step, count, gradients.get(), values.get(), first.get(), second.get());
    return reference::AdamWState{Download(values.get(), count), Download(first.get(), count),
                                 Download(second.get(), count)};
  });
}

}  // namespace
}  // namespace nibble::cuda
