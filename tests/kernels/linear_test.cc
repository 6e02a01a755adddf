#include "kernels/cpu/linear.h"

#include <cmath>
#include <cstring>

#include "kernels/cpu/linear_backward.h"
#include "kernels/cpu/packed_weights.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/linear.h"
#include "tests/kernels/kernel_fixture.h"
#include "tests/support/weights.h"

namespace nibble::test {
namespace {

std::vector<WeightFormat> EveryKindOfFormat() {
  std::vector<WeightFormat> formats = {{4, 32, true, DType::kF16},
                                       {4, 32, false, DType::kBF16},
                                       {4, 96, true, DType::kF32},
                                       {4, 192, false, DType::kF16},
                                       {8, 32, false, DType::kF16},
                                       {8, 64, true, DType::kBF16},
                                       {8, 192, true, DType::kF32},
                                       {.type = DType::kF16},
                                       {.type = DType::kBF16},
                                       {.type = DType::kF32},
                                       {4, 16, true, DType::kF16},
                                       {5, 16, false, DType::kF32},
                                       {6, 64, true, DType::kF16},
                                       {8, 16, false, DType::kBF16, true},
                                       {6, 64, true, DType::kF32, false, true}};
  formats.insert(formats.end(), std::begin(kGgufFormats), std::end(kGgufFormats));
  return formats;
}

const std::vector<WeightFormat> kFormats = EveryKindOfFormat();

// More than the kernels unpack at once, and no multiple of that.
int ColsFor(const WeightFormat& format) {
  return !format.quantized() ? 293 : format.two_level ? 768 : 576;
}

// One block in which every level is the same, and every scale 1.
class ConstantWeights : public WeightSource {
 public:
  ConstantWeights(const WeightFormat& format, int level)
      : WeightSource(1, 32, format), byte_(format.bits == 4 ? 0x11 * level : level) {}

  void ReadRows(int /*begin*/, int /*end*/, const WeightRows& out) const override {
    std::memset(out.values, byte_, format().RowBytes(cols()));
    std::fill_n(out.scales, format().NumGroups(cols()), 1);
    std::fill_n(out.zeros, format().NumGroups(cols()),
                format().has_zeros ? 1 : format().FixedZero());
  }

 private:
  uint8_t byte_;
};

// One super-group in which every level and every step is the same, and both factors 1.
class ConstantSuperGroup : public WeightSource {
 public:
  ConstantSuperGroup(const WeightFormat& format, int level, int step)
      : WeightSource(1, kSuperGroupCols, format),
        byte_(format.bits == 4 ? 0x11 * level : level),
        step_(step) {}

  void ReadRows(int /*begin*/, int /*end*/, const WeightRows& out) const override {
    const int groups = format().NumGroups(cols());
    std::memset(out.values, byte_, format().RowBytes(cols()));
    std::fill_n(out.scales, groups, step_);
    std::fill_n(out.zeros, groups, format().FixedZero());
    if (format().has_offsets) std::fill_n(out.offsets, groups, step_);
    if (out.super_groups == nullptr) return;
    *out.super_groups = {.scale = 1, .offset = 1};
    std::fill_n(out.super_groups->scale_steps, groups, step_);
    if (format().has_offsets) std::fill_n(out.super_groups->offset_steps, groups, step_);
  }

 private:
  uint8_t byte_;
  int step_;
};

class LinearTest : public KernelTest {
 protected:
  std::vector<cpu::ActivationBlock> Quantize(std::span<const float> in) const {
    std::vector<cpu::ActivationBlock> blocks(in.size() / cpu::kBlockCols);
    kernels_.quantize(in.data(), static_cast<int>(blocks.size()), blocks.data());
    return blocks;
  }

  // Inputs that int8 blocks hold exactly, so that the oracle can be met as closely as floats allow.
  std::vector<float> Inputs(size_t count) {
    std::vector<float> values = random_.Normals(count);
    const std::vector<cpu::ActivationBlock> blocks = Quantize(values);
    for (size_t i = 0; i < blocks.size() * cpu::kBlockCols; ++i) {
      const cpu::ActivationBlock& block = blocks[i / cpu::kBlockCols];
      values[i] = block.scale * block.levels[i % cpu::kBlockCols];
    }
    return values;
  }

  std::vector<float> Multiply(const cpu::Context& context, const WeightSource& source,
                              std::span<const float> in, const float* bias = nullptr) const {
    const WeightSource* sources[] = {&source};
    const cpu::PackedWeights packed(context.pool, sources);
    const int tokens = static_cast<int>(in.size()) / source.cols();
    std::vector<float> out(tokens * source.rows(), NAN);
    const cpu::Projection projection[] = {{{&packed.Of(source), bias}, out.data()}};
    cpu::Linear(context, projection, {in.data(), Quantize(in).data(), tokens});
    return out;
  }

  // Adds to `in_gradients`.
  static std::vector<float> Backward(const cpu::Context& context, const WeightSource& source,
                                     std::span<const float> out_gradients,
                                     std::vector<float> in_gradients) {
    const WeightSource* sources[] = {&source};
    const cpu::PackedWeights packed(context.pool, sources);
    const int tokens = static_cast<int>(out_gradients.size()) / source.rows();
    in_gradients.resize(tokens * source.cols());
    cpu::LinearBackward(context, {&packed.Of(source), source.input_order(), tokens,
                                  out_gradients.data(), in_gradients.data()});
    return in_gradients;
  }
};
NIBBLE_KERNEL_SUITE(LinearTest);

TEST_P(LinearTest, RoundsActivationsToTheNearestLevel) {
  for (const float spread : {0.F, 1e-20F, 1.F, 1e30F}) {
    const std::vector<float> in = random_.Normals(cpu::kBlockCols, spread);
    const cpu::ActivationBlock block = Quantize(in)[0];
    int sum = 0;
    int largest = 0;
    for (int i = 0; i < cpu::kBlockCols; ++i) {
      EXPECT_NEAR(block.scale * block.levels[i], in[i], 0.5001 * block.scale);
      sum += block.levels[i];
      largest = std::max(largest, std::abs(block.levels[i]));
    }
    EXPECT_EQ(largest, spread > 0 ? 127 : 0);
    EXPECT_EQ(block.centering, -block.scale * sum * cpu::kMiddleLevel);
  }
}

TEST_P(LinearTest, RoundsABlockTheSameAnywhereInARow) {
  const std::vector<float> in = random_.Normals(35 * cpu::kBlockCols);
  const std::vector<cpu::ActivationBlock> row = Quantize(in);
  for (size_t i = 0; i < row.size(); ++i) {
    const cpu::ActivationBlock alone = Quantize({&in[i * cpu::kBlockCols], cpu::kBlockCols})[0];
    EXPECT_TRUE(std::ranges::equal(row[i].levels, alone.levels)) << "block " << i;
    EXPECT_EQ(row[i].scale, alone.scale) << "block " << i;
    EXPECT_EQ(row[i].centering, alone.centering) << "block " << i;
  }
}

TEST_P(LinearTest, MatchesTheOracleAroundEveryTileSize) {
  const std::pair<int, int> sizes[] = {{1, 0},  {1, 1},  {65, 1}, {15, 2}, {16, 3},  {17, 4},
                                       {63, 5}, {5, 6},  {3, 7},  {3, 8},  {33, 9},  {2, 16},
                                       {2, 31}, {2, 63}, {2, 64}, {2, 97}, {2, 144}, {17, 145}};
  for (const WeightFormat& format : kFormats) {
    for (const auto& [rows, tokens] : sizes) {
      const int cols = ColsFor(format);
      const RandomWeights weights(rows, cols, format, random_.Bits());
      const std::vector<float> in = Inputs(tokens * cols);
      const std::vector<float> bias = random_.Normals(tokens % 2 * rows);
      EXPECT_TRUE(AllClose(Multiply(context_, weights, in, bias.data()),
                           reference::Linear(weights, in, bias), 2e-6))
          << FormatName(format) << ", " << rows << " rows, " << tokens << " tokens";
    }
  }
}

TEST_P(LinearTest, ExtremeLevelsDoNotOverflow) {
  for (const int bits : {4, 5, 6, 8}) {
    for (const WeightFormat& format :
         {WeightFormat{bits, 32, true}, {bits, 32, false}, {bits, 16, false}}) {
      for (const int level : {0, (1 << bits) - 1}) {
        const ConstantWeights weights(format, level);
        std::vector<float> in(32, 127);
        for (const int tokens : {1, 21, 79}) {
          in.resize(tokens * 32, -127);
          EXPECT_EQ(Multiply(context_, weights, in), reference::Linear(weights, in));
        }
      }
    }
  }
}

TEST_P(LinearTest, ExtremeStepsDoNotOverflow) {
  std::vector<float> in(kSuperGroupCols, 127);
  in.resize(79 * kSuperGroupCols, -127);  // Whole tiles and a rest.
  for (const WeightFormat& format : kGgufFormats) {
    if (!format.two_level) continue;
    for (const int level : {0, (1 << format.bits) - 1}) {
      for (const int step : {format.has_offsets ? 1 : -128, format.has_offsets ? 63 : 127}) {
        const ConstantSuperGroup weights(format, level, step);
        EXPECT_TRUE(AllClose(Multiply(context_, weights, in), reference::Linear(weights, in), 2e-6))
            << FormatName(format) << ", level " << level << ", step " << step;
      }
    }
  }
}

TEST_P(LinearTest, AnInputThatIsNotFiniteSpoilsItsOwnTokenAlone) {
  for (const WeightFormat& format : kFormats) {
    for (const float bad : {NAN, INFINITY}) {
      const int cols = ColsFor(format);
      std::vector<float> in = Inputs(2 * cols);
      in[random_.Int(0, cols)] = bad;
      const std::vector<float> out = Multiply(context_, RandomWeights(1, cols, format, 1), in);
      EXPECT_FALSE(std::isfinite(out[0])) << FormatName(format);
      EXPECT_TRUE(std::isfinite(out[1])) << FormatName(format);
    }
  }
}

TEST_P(LinearTest, ATokenGetsTheSameBitsInAnyBatch) {
  constexpr size_t kRows = 38;
  const std::vector<float> in = random_.Normals(105 * 768);
  for (const WeightFormat& format : kFormats) {
    const size_t cols = ColsFor(format);
    const RandomWeights weights(kRows, cols, format, 1);
    const std::vector<float> whole = Multiply(context_, weights, {in.data(), 105 * cols});
    for (size_t first = 0, count = 1; first < 105; first += count++) {
      EXPECT_TRUE(SameBits(Multiply(lone_context_, weights, {&in[first * cols], count * cols}),
                           {&whole[first * kRows], count * kRows}))
          << FormatName(format) << ", " << count << " tokens";
    }
  }
}

TEST_P(LinearTest, ExpandsQuantizedWeightsForInputsThatAreNotRounded) {
  for (const WeightFormat& format : kFormats) {
    const RandomWeights source(19, ColsFor(format), format, 1);
    const WeightSource* sources[] = {&source};
    const cpu::PackedWeights packed(pool_, sources);
    const std::vector<float> in = random_.Normals(3 * source.cols());
    std::vector<float> out(3 * source.rows(), NAN);
    const cpu::Projection projection[] = {{{&packed.Of(source)}, out.data()}};
    cpu::Linear(context_, projection, {in.data(), nullptr, 3});
    EXPECT_TRUE(AllClose(out, reference::Linear(source, in), 1e-5)) << FormatName(format);
  }
}

std::vector<float> TransposedProduct(const WeightSource& source, std::span<const float> gradients) {
  const size_t rows = source.rows();
  const size_t cols = source.cols();
  std::vector<float> sums(gradients.size() / rows * cols);
  for (size_t row = 0; row < rows; ++row) {
    const std::vector<float> weights = reference::WeightRow(source, row);
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] += gradients[i / cols * rows + row] * weights[i % cols];
    }
  }
  return sums;
}

TEST_P(LinearTest, GoesBackwardThroughEveryFormat) {
  for (const WeightFormat& format : kFormats) {
    RandomWeights source(format.group_size == 16 ? 277 : 85, ColsFor(format), format, 1);
    if (format.has_zeros) source.ShuffleInputs(2);
    const std::vector<float> gradients = random_.Normals(9 * source.rows());
    std::vector<float> want = TransposedProduct(source, gradients);
    const std::vector<float> start = random_.Normals(want.size());
    for (size_t i = 0; i < want.size(); ++i) want[i] += start[i];
    EXPECT_TRUE(AllClose(Backward(context_, source, gradients, start), want, 1e-5))
        << FormatName(format);
  }
}

TEST_P(LinearTest, ATokenGoesBackwardAloneAndWithTheSameBits) {
  const RandomWeights source(70, 96, {4, 32, true}, 1);
  std::vector<float> gradients = random_.Normals(cpu::kMaxBackwardTokens * source.rows());
  gradients[source.rows()] = NAN;
  const std::vector<float> all = Backward(context_, source, gradients, {});
  const std::span<const float> first = std::span(gradients).first(source.rows());
  EXPECT_TRUE(
      SameBits(Backward(lone_context_, source, first, {}), std::span(all).first(source.cols())));
  EXPECT_TRUE(std::isnan(all[source.cols()]));
}

TEST_P(LinearTest, RunsGatedAndAddingProjectionsOfMixedFormatsTogether) {
  constexpr int kTokens = 341;  // Four passes for three threads, whose ranges then cross passes.
  const RandomWeights gate(41, 192, kFormats[0], 1);
  const RandomWeights up(41, 192, kFormats[7], 2);
  const RandomWeights other(20, 192, kFormats[4], 3);
  const WeightSource* sources[] = {&gate, &up, &other, &gate};
  const cpu::PackedWeights packed(pool_, sources, {{&gate, &up}});
  const std::vector<float> in = Inputs(kTokens * 192);
  const std::vector<float> bias = random_.Normals(41);
  std::vector<float> gated(kTokens * 41, NAN);
  std::vector<float> sums = random_.Normals(kTokens * 20);
  std::vector<float> want = reference::Linear(other, in);
  for (size_t i = 0; i < want.size(); ++i) want[i] += sums[i];

  const cpu::Projection projections[] = {{{&packed.Of(up)},
                                          gated.data(),
                                          false,
                                          {&packed.Of(gate), bias.data()},
                                          Activation::kGeluTanh},
                                         {{&packed.Of(other)}, sums.data(), true}};
  cpu::Linear(context_, projections, {in.data(), Quantize(in).data(), kTokens});
  EXPECT_TRUE(AllClose(sums, want, 2e-6));
  want = reference::GatedActivation(Activation::kGeluTanh, reference::Linear(gate, in, bias),
                                    reference::Linear(up, in));
  EXPECT_TRUE(AllClose(gated, want, 2e-6));
}

// Has every fp16 that is a number as a scale, and weights that equal their scales.
class EveryScale : public WeightSource {
 public:
  EveryScale() : WeightSource(2, 32 * 0x7C01, {4, 32}) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    const int groups = format().NumGroups(cols());
    std::memset(out.values, 0x99, (end - begin) * format().RowBytes(cols()));
    std::memset(out.zeros, 8, (end - begin) * groups);
    for (int i = 0; i < (end - begin) * groups; ++i) {
      out.scales[i] = F16ToFloat((begin + i / groups) << 15 | i % groups);
    }
  }
};

TEST(PackedWeights, KeepEveryScaleExactly) {
  cpu::ThreadPool pool(1);
  const EveryScale weights;
  const WeightSource* sources[] = {&weights};
  const cpu::PackedWeights packed(pool, sources);
  std::vector<float> got(weights.cols());
  for (int row = 0; row < weights.rows(); ++row) {
    cpu::UnpackRow(packed.Of(weights), row, got.data());
    EXPECT_TRUE(SameBits(got, reference::WeightRow(weights, row)));
  }
}

TEST(PackedWeights, TakeAboutTheirSizeInAGgufFile) {
  const int bytes_of_256_weights[] = {160, 176, 192, 144, 176, 210};
  for (size_t i = 0; i < std::size(kGgufFormats); ++i) {
    const RandomWeights weights(16, 256, kGgufFormats[i], 1);
    const WeightSource* sources[] = {&weights};
    EXPECT_LE(cpu::PackedWeights::SizeBytes(sources), 1.03 * 16 * bytes_of_256_weights[i])
        << FormatName(kGgufFormats[i]);
  }
}

TEST(PackedWeights, OfPartnersAlternateAndLeaveTheirNeighboursWhole) {
  cpu::ThreadPool pool(2);
  for (const WeightFormat& format : kFormats) {
    const RandomWeights first(70, ColsFor(format), format, 1);
    const RandomWeights between(5, 64, {4, 32}, 2);
    const RandomWeights second(70, 96, {8, 32}, 3);
    const WeightSource* sources[] = {&first, &between, &second};
    const cpu::PackedWeights packed(pool, sources, {{&first, &second}});
    EXPECT_LT(packed.Of(second).data, packed.Of(first).data + packed.Of(first).panel_stride);
    for (const WeightSource* source : sources) {
      for (int row = 0; row < source->rows(); ++row) {
        std::vector<float> got(source->cols(), NAN);
        cpu::UnpackRow(packed.Of(*source), row, got.data());
        ASSERT_TRUE(SameBits(got, reference::WeightRow(*source, row))) << FormatName(format);
      }
    }
  }
}

TEST(PackedWeights, GiveBackEveryRowExactly) {
  cpu::ThreadPool pool(2);
  for (const WeightFormat& format : kFormats) {
    const RandomWeights weights(70, ColsFor(format), format, 1);
    const WeightSource* sources[] = {&weights};
    const cpu::PackedWeights packed(pool, sources);
    for (int row = 0; row < weights.rows(); ++row) {
      std::vector<float> got(weights.cols(), NAN);
      cpu::UnpackRow(packed.Of(weights), row, got.data());
      ASSERT_TRUE(SameBits(got, reference::WeightRow(weights, row))) << FormatName(format);
    }
  }
}

}  // namespace
}  // namespace nibble::test
