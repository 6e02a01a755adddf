// What the AWQ and GPTQ layouts share: a layer's `qweight`, `qzeros` and `scales` all have the
// outputs along their last axis, so each of our rows is a column of theirs.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "engine/checkpoint/packed_layout.h"
#include "kernels/weights.h"

namespace nibble {

struct TransposedScheme {
  int bits = 4;
  int group_size = 0;  // 0: the whole row.
  bool symmetric = false;
  // Which field of a word of `qzeros`, from the low bits up, holds each of its outputs.
  std::array<int, 8> zero_fields = {0, 1, 2, 3, 4, 5, 6, 7};
  uint32_t zeros_addend = 0;  // Added to each word of `qzeros`.

  WeightFormat Format(int cols) const {
    return {bits, group_size > 0 ? group_size : cols, !symmetric};
  }
};

class TransposedWeights : public WeightSource {
 public:
  // Throws Error(kBadModel) if a symmetric layer has a zero point off the middle level.
  void ReadRows(int begin, int end, const WeightRows& out) const final;

 protected:
  static constexpr int kStripRows = 64;
  using Strip = std::array<uint32_t, kStripRows>;

  // Takes the layer's three tensors out of the store.
  TransposedWeights(TensorStore& store, const std::string& layer, int rows, int cols,
                    const TransposedScheme& scheme, const TensorShape& levels_shape);

  // Word number `word` of our values, for `count` rows from `first_row` on. Both are multiples of
  // the levels in a word.
  virtual void ReadStrip(int word, int first_row, int count, Strip& strip) const = 0;

  const uint8_t* levels() const { return levels_.get(); }

 private:
  void ReadLevels(int begin, int end, uint8_t* out) const;
  void ReadScales(int begin, int end, float* out) const;
  void ReadZeros(int begin, int end, uint8_t* out) const;

  TransposedScheme scheme_;
  Tensor zeros_tensor_;
  // Mapped, since a range of rows is thousands of short runs of bytes.
  std::shared_ptr<const uint8_t> levels_;
  std::shared_ptr<const uint8_t> scales_;
  std::shared_ptr<const uint8_t> zeros_;
};

}  // namespace nibble
