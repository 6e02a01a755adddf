// Tilings are chosen by arithmetic alone, so these tests need no GPU.
#include <gtest/gtest.h>

#include <vector>

#include "kernels/cuda/linear/kernels.h"
#include "tests/support/random.h"

namespace nibble::cuda {
namespace {

constexpr BlockLayout kLayouts[] = {
    {4, Scaling::kWide}, {4, Scaling::kZeros}, {4, Scaling::kOffsets}, {5, Scaling::kOffsets},
    {6, Scaling::kFine}, {8, Scaling::kZeros}, {16, Scaling::kPlain}};

TEST(LinearTilingTest, EveryChoiceFitsItsKernel) {
  test::Random random(11);
  for (int trial = 0; trial < 20000; ++trial) {
    const auto spread = [&](int bits) { return random.Int(1, 1 + (2 << random.Int(0, bits))); };
    const PackedMatrix weights = {nullptr, 8 * spread(15), 8 * spread(12),
                                  kLayouts[trial % std::size(kLayouts)]};
    const int rows = spread(13);
    const int num_sms = random.Int(16, 150);
    SCOPED_TRACE(trial);

    const LinearTiling hopper = ChooseLinearTiling(Arch::kHopper, num_sms, weights, rows);
    ASSERT_LE(HopperSharedBytes(weights.layout, hopper), kHopperSharedBytes);
    ASSERT_TRUE(hopper.stages >= 2 && hopper.stages <= kMaxHopperStages);
    ASSERT_TRUE(hopper.splits >= 1 && hopper.splits <= std::min(8, weights.BlocksPerTile()));
    if (hopper.tokens <= kMaxFewRows) {
      ASSERT_TRUE(rows <= 8 ? hopper.tokens == rows : hopper.tokens % 16 == 0);
      ASSERT_TRUE(rows <= hopper.tokens && hopper.tokens <= MaxFewRows(weights.layout));
      ASSERT_TRUE(hopper.tiles == 1 || hopper.tiles == 2);
    } else {
      ASSERT_TRUE(HasManyRowsKernel(weights.layout.bits, hopper.tokens));
      ASSERT_TRUE(hopper.tiles == 1 || hopper.tiles == 2 ||
                  (hopper.tiles == 4 && hopper.tokens < 256));
    }

    const LinearTiling portable = ChooseLinearTiling(Arch::kPortable, num_sms, weights, rows);
    ASSERT_LE(PipelineBytes(weights.layout, portable), 99 * 1024);
    ASSERT_TRUE(portable.splits >= 1 && portable.splits <= weights.BlocksPerTile());
    const int blocks =
        (weights.NumTiles() + 1) / 2 * ((rows - 1) / portable.tokens + 1) * portable.splits;
    ASSERT_TRUE(portable.splits == 1 || blocks <= LinearWorkspace::kMaxBlocks);
  }
}

// For each bit of a block, how many weights, factors and zero points lie there.
std::vector<int> CountUses(const BlockLayout& layout) {
  std::vector<int> uses(layout.Bytes() * 8);
  const auto use = [&](unsigned first, int bits) {
    for (int i = 0; i < bits; ++i) ++uses.at(first + i);
  };
  for (int row = 0; row < kTileRows; ++row) {
    for (int col = 0; col < kBlockCols; ++col) {
      use(layout.BitOffset(row, col), layout.LowBits());
      use(layout.HighBitOffset(row, col), layout.bits - layout.LowBits());
    }
    for (int group = 0; group < layout.NumGroups(); ++group) {
      const unsigned index = layout.GroupIndex(row, group);
      const unsigned scale = layout.FactorsOffset() * 8 + index * 16;
      use(scale, 16);
      if (layout.scaling == Scaling::kOffsets) use(scale + 32, 16);
      if (layout.HasZeros()) use((layout.ZerosOffset() + index) * 8, 8);
    }
  }
  return uses;
}

TEST(BlockLayoutTest, UsesEveryBitOnce) {
  for (const BlockLayout& layout : kLayouts) {
    const std::vector<int> uses = CountUses(layout);
    EXPECT_EQ(std::count(uses.begin(), uses.end(), 1), uses.size()) << layout.bits << " bits";
    EXPECT_EQ(layout.Bytes() % 16, 0) << "bulk copies move multiples of 16 bytes";
  }
}

}  // namespace
}  // namespace nibble::cuda
