// Random operands of attention and cross-entropy for training, with NaN wherever the kernels must
// neither look nor write.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/cuda/training/attention.h"
#include "kernels/cuda/training/cross_entropy.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/cross_entropy.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::cuda {

// Rows of bf16 on the device. They start `lead` elements into their memory, `gap` elements follow
// each, and a spare row follows the last.
class GuardedMatrix {
 public:
  GuardedMatrix(int rows, int cols, int gap, int lead = 0)
      : rows_(rows),
        cols_(cols),
        size_(lead + static_cast<size_t>(rows + 1) * (cols + gap)),
        memory_(MakeDeviceArray<uint16_t>(size_, 0xFF)),
        view_{memory_.get() + lead, cols + gap} {}

  const Matrix& view() const { return view_; }

  // Writes as many rows as `values` has, and repeats them down to the last.
  void Fill(const std::vector<float>& values) const {
    std::vector<uint16_t> bits(values.size());
    std::transform(values.begin(), values.end(), bits.begin(), FloatToBF16);
    int filled = values.size() / cols_;
    CopyRows({bits.data(), cols_}, filled, view_);
    for (; filled < rows_; filled *= 2) {
      CopyRows(view_, std::min(filled, rows_ - filled), view_.From(filled, 0));
    }
  }

  // The rows repeat with a prime period, longer than any test's matrix.
  void Randomize(test::Random& random, float spread) const {
    const int period = std::min(rows_, cols_ > 8192 ? 13 : 1031);
    Fill(random.Normals(static_cast<size_t>(period) * cols_, spread));
  }

  std::vector<float> Read(int first_row, int rows) const {
    std::vector<uint16_t> bits(static_cast<size_t>(rows) * cols_);
    CopyRows(view_.From(first_row, 0), rows, {bits.data(), cols_});
    std::vector<float> values(bits.size());
    std::transform(bits.begin(), bits.end(), values.begin(), BF16ToFloat);
    return values;
  }

  // Whether the rows, and nothing else, have been written.
  bool IsWrittenExactly() const {
    const std::vector<uint16_t> bits = Download(memory_.get(), size_);
    const size_t num_untouched = std::count(bits.begin(), bits.end(), 0xFFFF);
    const std::vector<float> values = Read(0, rows_);
    return num_untouched + values.size() == size_ &&
           std::none_of(values.begin(), values.end(), [](float x) { return std::isnan(x); });
  }

 private:
  void CopyRows(const Matrix& from, int rows, const Matrix& to) const {
    Check(cudaMemcpy2D(to.data, to.row_stride * sizeof(uint16_t), from.data,
                       from.row_stride * sizeof(uint16_t), cols_ * sizeof(uint16_t), rows,
                       cudaMemcpyDefault),
          "copying rows");
  }

  int rows_;
  int cols_;
  size_t size_;
  DeviceArray<uint16_t> memory_;
  Matrix view_;
};

class DenseAttentionCase {
 public:
  DenseAttentionCase(const AttentionShape& shape, const std::vector<int>& lengths)
      : shape_(shape), starts_(lengths.size() + 1) {
    std::partial_sum(lengths.begin(), lengths.end(), starts_.begin() + 1);
    const int rows = starts_.back();
    for (int part = 0; part < kNumParts; ++part) {
      const int heads = part < kKeys ? shape.num_heads : shape.num_kv_heads;
      parts_.emplace_back(rows, heads * shape.head_dim, 64 * (part % 3));
    }
    test::Random random(rows);
    // Scores that spread this widely make a lost key, or one too many, show in the result.
    parts_[kQueries].Randomize(random, 2);
    for (const Part part : {kKeys, kValues, kOfOut}) parts_[part].Randomize(random, 1);
    device_starts_ = Upload(starts_);
    log_sums_ = MakeDeviceArray<float>(static_cast<size_t>(rows) * shape.num_heads, 0xFF);
    workspace_ = MakeDeviceArray<char>(AttentionWorkspaceBytes(shape, rows), 0xFF);
    attention_ = {shape,
                  rows,
                  static_cast<int>(lengths.size()),
                  *std::max_element(lengths.begin(), lengths.end()),
                  device_starts_.get(),
                  parts_[kQueries].view(),
                  parts_[kKeys].view(),
                  parts_[kValues].view(),
                  parts_[kOut].view(),
                  log_sums_.get()};
  }

  void Forward(const Queue& queue) const { AttendForward(queue, attention_); }

  void Backward(const Queue& queue) const {
    AttendBackward(queue, attention_,
                   {parts_[kOfOut].view(), parts_[kOfQueries].view(), parts_[kOfKeys].view(),
                    parts_[kOfValues].view(), workspace_.get()});
  }

  bool IsWrittenExactly() const {
    return std::all_of(parts_.begin(), parts_.end(),
                       [](const GuardedMatrix& part) { return part.IsWrittenExactly(); });
  }

  std::vector<float> KeyGradients() const { return parts_[kOfKeys].Read(0, starts_.back()); }

  // Checks up to `max_rows` at the end of a sequence. The oracle sees only those queries, so for
  // keys and values that needs a causal mask or the whole sequence.
  testing::AssertionResult Matches(int sequence, int max_rows) const {
    const int end = starts_[sequence + 1];
    const int length = end - starts_[sequence];
    const int rows = std::min(max_rows, length);
    if (rows == 0) return testing::AssertionSuccess();
    const auto last = [&](Part part, int count) { return parts_[part].Read(end - count, count); };
    const std::vector<float> queries = last(kQueries, rows);
    const std::vector<float> keys = last(kKeys, length);
    const std::vector<float> values = last(kValues, length);
    const std::vector<float> out = reference::Attention(shape_, queries, keys, values);
    const reference::AttentionGradients want =
        reference::AttentionBackward(shape_, queries, keys, values, last(kOfOut, rows));
    const std::pair<Part, std::span<const float>> answers[] = {
        {kOut, out}, {kOfQueries, want.queries}, {kOfKeys, want.keys}, {kOfValues, want.values}};
    for (const auto& [part, answer] : answers) {
      if (part >= kKeys && !shape_.causal && rows < length) continue;
      const std::vector<float> got = last(part, rows);
      testing::AssertionResult same = IsNear(got, answer.last(got.size()));
      if (!same) return same << " in part " << part << " of a sequence of " << length;
    }
    return testing::AssertionSuccess();
  }

 private:
  enum Part { kQueries, kOut, kOfOut, kOfQueries, kKeys, kValues, kOfKeys, kOfValues, kNumParts };

  // Results, and the factors of the second products, are rounded to 8 bits.
  static testing::AssertionResult IsNear(std::span<const float> got, std::span<const float> want) {
    double errors = 0;
    double squares = 1e-6 * want.size();  // For gradients that cancel to zero.
    for (size_t i = 0; i < want.size(); ++i) {
      errors += (got[i] - want[i]) * (got[i] - want[i]);
      squares += want[i] * want[i];
    }
    const double relative_error = std::sqrt(errors / squares);
    if (relative_error < 1e-2) return test::AllClose(got, want, 2e-2);
    return testing::AssertionFailure() << "a relative error of " << relative_error;
  }

  AttentionShape shape_;
  std::vector<int32_t> starts_;
  std::vector<GuardedMatrix> parts_;
  DeviceArray<int32_t> device_starts_;
  DeviceArray<float> log_sums_;
  DeviceArray<char> workspace_;
  DenseAttention attention_;
};

struct LossLayout {
  int rows = 0;
  int vocab = 0;
  bool has_incoming = false;
  bool in_place = false;
  int gap = 0;
  int gradients_lead = 0;  // Unless a multiple of 8, it puts them out of step with the logits.
};

class CrossEntropyCase {
 public:
  explicit CrossEntropyCase(const LossLayout& layout)
      : logits_(layout.rows, layout.vocab, layout.gap),
        incoming_(layout.has_incoming ? layout.rows : 0, layout.vocab, layout.gap),
        gradients_(layout.rows, layout.vocab, layout.gap, layout.gradients_lead),
        losses_(MakeDeviceArray<float>(layout.rows, 0xFF)),
        correct_(MakeDeviceArray<int32_t>(layout.rows, 0xFF)) {
    test::Random random(layout.vocab);
    for (int row = 0; row < layout.rows; ++row) labels_.push_back(random.Int(0, layout.vocab));
    const auto randomize = [&](const GuardedMatrix& matrix) {
      test::Random same(1);
      matrix.Randomize(same, 3);
    };
    randomize(logits_);
    if (layout.in_place) randomize(gradients_);
    if (layout.has_incoming) incoming_.Randomize(random, 1e-5F);
    const std::vector<float> first = logits_.Read(0, 1);
    labels_[0] = std::max_element(first.begin(), first.end()) - first.begin();
    labels_[1] = 0;
    labels_[2] = layout.vocab - 1;
    labels_[3] = kIgnoredLabel;
    device_labels_ = Upload(labels_);
    params_ = {
        layout.rows,          layout.vocab,  (layout.in_place ? gradients_ : logits_).view(),
        device_labels_.get(), 0.25F,         layout.has_incoming ? incoming_.view() : Matrix{},
        gradients_.view(),    losses_.get(), correct_.get()};
  }

  const CrossEntropyParams& params() const { return params_; }
  bool IsWrittenExactly() const { return gradients_.IsWrittenExactly(); }

  testing::AssertionResult Matches(int row, bool with_gradients = true) const {
    const std::vector<float> incoming = params_.incoming.data != nullptr
                                            ? incoming_.Read(row, 1)
                                            : std::vector<float>(params_.vocab_size);
    const reference::RowLoss want =
        reference::CrossEntropy(logits_.Read(row, 1), labels_[row], params_.scale, incoming);
    const float loss = Download(losses_.get() + row, 1)[0];
    const int32_t correct = Download(correct_.get() + row, 1)[0];
    if (!(std::abs(loss - want.loss) <= 2e-5) || correct != (want.correct ? 1 : 0)) {
      return testing::AssertionFailure() << "row " << row << " has loss " << loss << ", want "
                                         << want.loss << "; correct is " << correct;
    }
    const std::vector<float> got = gradients_.Read(row, 1);
    for (int col = 0; with_gradients && col < params_.vocab_size; ++col) {
      // The rounding to bf16, and that of the floats that were added.
      const float limit = std::abs(want.gradients[col]) / 250 + 1e-5F * std::abs(incoming[col]) +
                          (col == labels_[row] ? 1e-6F : 0);
      if (std::abs(got[col] - want.gradients[col]) <= limit) continue;
      return testing::AssertionFailure() << "row " << row << " column " << col << " is " << got[col]
                                         << ", want " << want.gradients[col];
    }
    return testing::AssertionSuccess();
  }

 private:
  GuardedMatrix logits_;
  GuardedMatrix incoming_;
  GuardedMatrix gradients_;
  DeviceArray<float> losses_;
  DeviceArray<int32_t> correct_;
  std::vector<int32_t> labels_;
  DeviceArray<int32_t> device_labels_;
  CrossEntropyParams params_;
};

}  // namespace nibble::cuda
