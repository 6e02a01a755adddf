// Tilings are chosen by arithmetic alone, so these tests need no GPU.
#include <gtest/gtest.h>

#include <set>

#include "kernels/cuda/linear/kernels.h"
#include "tests/support/random.h"

namespace nibble::cuda {
namespace {

TEST(LinearTilingTest, EveryChoiceFitsItsKernel) {
  const BlockLayout layouts[] = {{4, 1}, {4, 4}, {8, 4}, {16, 0}};
  test::Random random(11);
  for (int trial = 0; trial < 20000; ++trial) {
    const auto spread = [&](int bits) { return random.Int(1, 1 + (2 << random.Int(0, bits))); };
    const PackedMatrix weights = {nullptr, 8 * spread(15), 8 * spread(12), layouts[trial % 4]};
    const int rows = spread(13);
    const int num_sms = random.Int(16, 150);
    SCOPED_TRACE(trial);

    const LinearTiling hopper = ChooseLinearTiling(Arch::kHopper, num_sms, weights, rows);
    ASSERT_LE(HopperSharedBytes(weights.layout, hopper), kHopperSharedBytes);
    ASSERT_TRUE(hopper.stages >= 2 && hopper.stages <= kMaxHopperStages);
    ASSERT_TRUE(hopper.splits >= 1 && hopper.splits <= std::min(8, weights.BlocksPerTile()));
    if (hopper.tokens <= kMaxFewRows) {
      ASSERT_TRUE(hopper.tokens == rows && hopper.tiles == kFewRowsTiles);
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

TEST(BlockLayoutTest, GivesEachWeightAndGroupItsOwnPlace) {
  for (const BlockLayout layout : {BlockLayout{4, 1}, {4, 4}, {8, 4}, {16, 0}}) {
    std::set<unsigned> places;
    std::set<unsigned> groups;
    for (int row = 0; row < kTileRows; ++row) {
      for (int col = 0; col < kBlockCols; ++col)
        places.insert(layout.BitOffset(row, col) / layout.bits);
      for (int group = 0; group < layout.groups; ++group)
        groups.insert(layout.GroupIndex(row, group));
    }
    EXPECT_EQ(places.size(), kTileRows * kBlockCols);
    EXPECT_EQ(*places.rbegin(), places.size() - 1);
    EXPECT_EQ(groups.size(), kTileRows * layout.groups);
    EXPECT_TRUE(groups.empty() || *groups.rbegin() == groups.size() - 1);
    EXPECT_EQ(layout.Bytes() % 16, 0) << "bulk copies move multiples of 16 bytes";
  }
}

}  // namespace
}  // namespace nibble::cuda
