#include "engine/checkpoint/awq.h"

#include <cstring>

#include "engine/checkpoint/transposed_weights.h"

namespace nibble {
namespace {

// A word holds one input's levels for eight outputs, in these nibbles.
constexpr std::array<int, 8> kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

// Eight squares of 8 by 8 nibbles, side by side so that the compiler works on them as vectors:
// squares[i][s] is line i of square s.
using NibbleSquares = std::array<std::array<uint32_t, 8>, 8>;

// Cuts each square into blocks of kSize by kSize nibbles, and in each 2 by 2 of those swaps the two
// that are off the diagonal. Doing so for 4, 2 and 1 transposes the square.
template <int kSize, uint32_t kLowBlocks>
void SwapNibbleBlocks(NibbleSquares& squares) {
#pragma GCC unroll 8
  for (int line = 0; line < 8; ++line) {
    if ((line & kSize) != 0) continue;
    for (int s = 0; s < 8; ++s) {
      const uint32_t change =
          ((squares[line][s] >> (4 * kSize)) ^ squares[line + kSize][s]) & kLowBlocks;
      squares[line][s] ^= change << (4 * kSize);
      squares[line + kSize][s] ^= change;
    }
  }
}

class AwqWeights final : public TransposedWeights {
 public:
  AwqWeights(TensorStore& store, const std::string& layer, int rows, int cols,
             const TransposedScheme& scheme)
      : TransposedWeights(store, layer, rows, cols, scheme, {cols, rows / 8}) {}

 private:
  void ReadStrip(int word, int first_row, int count, Strip& strip) const override {
    static_assert(sizeof(NibbleSquares) == sizeof(Strip));
    NibbleSquares squares{};
    const size_t input_bytes = rows() / 2;
    const uint8_t* from = levels() + input_bytes * word * 8 + first_row / 2;
    for (auto& line : squares) {
      // With a constant size the copy is two instructions, not a call.
      if (count == kStripRows) {
        std::memcpy(line.data(), from, kStripRows / 2);
      } else {
        std::memcpy(line.data(), from, count / 2);
      }
      from += input_bytes;
    }
    SwapNibbleBlocks<4, 0x0000FFFF>(squares);
    SwapNibbleBlocks<2, 0x00FF00FF>(squares);
    SwapNibbleBlocks<1, 0x0F0F0F0F>(squares);
    for (int s = 0; s < 8; ++s) {
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row) strip[s * 8 + row] = squares[kAwqNibbles[row]][s];
    }
  }
};

class AwqLayout final : public PackedLayout {
 public:
  explicit AwqLayout(int group_size)
      : scheme_{.group_size = group_size, .zero_fields = kAwqNibbles} {}

  // A layer's tensors show whether it is packed, so `modules_to_not_convert` need not be read.
  std::shared_ptr<const WeightSource> Take(TensorStore& store, const std::string& layer, int rows,
                                           int cols) const override {
    if (!store.Has(layer + ".qweight")) return nullptr;
    return std::make_shared<AwqWeights>(store, layer, rows, cols, scheme_);
  }

  WeightFormat PromisedFormat(int cols) const override { return scheme_.Format(cols); }

 private:
  TransposedScheme scheme_;
};

}  // namespace

std::unique_ptr<PackedLayout> MakeAwqLayout(const JsonNode& settings) {
  const JsonNode version = settings["version"].Or(settings["format"]);
  if (version.StringOr("gemm") != "gemm" && version.String() != "GEMM") {
    version.RefuseChoice("gemm");
  }
  if (ReadPackedBits(settings["bits"]) != 4) settings["bits"].Refuse("must be 4 for AWQ");
  if (!settings["zero_point"].BoolOr(true)) {
    settings["zero_point"].Refuse("is false, but AWQ without zero points is not supported");
  }
  return std::make_unique<AwqLayout>(ReadGroupSize(settings["group_size"]));
}

}  // namespace nibble
