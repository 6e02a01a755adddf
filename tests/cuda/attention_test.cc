#include "kernels/cuda/attention/attention.h"

#include <gmock/gmock.h>

#include <set>
#include <stdexcept>

#include "tests/cuda/attention_case.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/late_copy.h"

namespace nibble::cuda {
namespace {

class KvCacheTest : public testing::TestWithParam<bool> {};

TEST_P(KvCacheTest, EveryElementHasItsOwnPlaceAndRunsOfEightAreContiguous) {
  for (const int head_dim : {64, 96, 128, 256}) {
    std::set<int> places;
    for (int token = 0; token < kPageSize; ++token) {
      for (int dim = 0; dim < head_dim; ++dim) {
        const int place = KvTileIndex(head_dim, token, dim, GetParam());
        ASSERT_EQ(place, KvTileIndex(head_dim, token, dim / 8 * 8, GetParam()) + dim % 8);
        ASSERT_EQ(place / (8 * head_dim), token / 8);
        places.insert(place);
      }
    }
    EXPECT_EQ(std::ssize(places), kPageSize * head_dim);
  }
}

TEST(AttentionPlanTest, CoversEveryQueryWithTheCostliestTilesFirst) {
  const AttentionShape shape = ShapeOf(7, 1, 64);
  const std::vector<AttentionChunk> chunks = {{0, 40, 40, 0}, {40, 0, 0, 1}, {40, 19, 900, 1}};
  std::vector<std::pair<int, int>> got;
  for (const PrefillTile& tile : PlanPrefill(shape, chunks)) {
    got.emplace_back(tile.chunk.first_row, tile.first_query);
  }
  const decltype(got) want = {{40, 128}, {40, 0}, {0, 256}, {0, 128}, {0, 0}};
  EXPECT_EQ(got, want);
  EXPECT_GE(MaxPrefillTiles(shape, 59, 2), std::ssize(want));
}

TEST(AttentionPlanTest, NamesWhatItCannotServe) {
  const auto refusal = [](const char* text) {
    return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(text));
  };
  EXPECT_THAT([] { CheckAttentionShape(ShapeOf(8, 8, 80)); }, refusal("not 80"));
  EXPECT_THAT([] { CheckAttentionShape(ShapeOf(8, 3, 64)); }, refusal("3 KV heads"));
  EXPECT_THAT([] { CheckAttentionShape({8, 8, 64, 0.F}); }, refusal("positive scale"));
}

// The parameter says whether the cache is of fp8.
class GpuAttentionTest : public GpuTest, public testing::WithParamInterface<bool> {
 protected:
  // Also with few SMs, which gives each block many strips or tiles.
  std::vector<Queue> QueuesOfTwoSizes() const {
    std::vector<Queue> queues = Queues();
    for (const Queue& queue : Queues()) queues.push_back({queue.stream, queue.arch, 5});
    return queues;
  }

  void CheckBothLaunches(const AttentionShape& shape, DType dtype,
                         const std::vector<ChunkSize>& sizes, bool alibi = false) const {
    AttentionCase data(shape, dtype, sizes, GetParam(), alibi);
    const AttentionCase::Answer answer = data.Solve(data.chunks());
    const std::vector<PrefillTile> plan = PlanPrefill(shape, data.chunks());
    const DeviceArray<PrefillTile> tiles = Upload(plan);
    for (const Queue& queue : QueuesOfTwoSizes()) {
      SCOPED_TRACE(testing::Message()
                   << NameOf(queue.arch) << " on " << queue.num_sms << " SMs, " << shape.num_heads
                   << " / " << shape.num_kv_heads << " heads of " << shape.head_dim << ", window "
                   << shape.window);
      const auto workspace = MakeDeviceArray<char>(DecodeWorkspaceBytes(queue));
      DecodeAttention(queue, data.params(), data.device_chunks(), sizes.size(), workspace.get());
      const std::vector<uint16_t> decoded = data.TakeOutput();
      EXPECT_TRUE(data.Matches(decoded, answer)) << "decode";
      DecodeAttention(queue, data.params(), data.device_chunks(), sizes.size(), workspace.get());
      EXPECT_TRUE(data.TakeOutput() == decoded) << "decode differs the second time";

      PrefillAttention(queue, data.params(), tiles.get(), plan.size());
      EXPECT_TRUE(data.Matches(data.TakeOutput(), answer)) << "prefill";
    }
  }
};

TEST_P(GpuAttentionTest, EveryHeadSizeAndType) {
  for (const int head_dim : {64, 96, 128, 256}) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      CheckBothLaunches(ShapeOf(4, 2, head_dim), dtype, {{1, 700}, {5, 66}, {70, 270}});
    }
  }
}

TEST_P(GpuAttentionTest, EveryGroupSize) {
  for (const int group : {1, 3, 4, 7, 8, 16, 20}) {
    CheckBothLaunches(ShapeOf(2 * group, 2, group % 2 == 0 ? 64 : 128), DType::kF16,
                      {{1, 333}, {2, 2}, {8, 131}, {37, 37}});
  }
}

TEST_P(GpuAttentionTest, LengthsAroundEveryTile) {
  std::vector<ChunkSize> sizes;
  for (const int tile : {1, 16, 32, 64, 128, 256}) {
    for (const int length : {tile - 1, tile, tile + 1}) {
      sizes.push_back({std::min(length, 1), length});
      sizes.push_back({length, length});
    }
  }
  CheckBothLaunches(ShapeOf(1, 1, 64), DType::kF16, sizes);
  CheckBothLaunches(ShapeOf(2, 1, 128), DType::kF16, sizes);
}

TEST_P(GpuAttentionTest, OneLongSequenceAmongShortOnesAndPadding) {
  std::vector<ChunkSize> sizes(100);
  for (int i = 0; i < 90; i += 2) sizes[i] = {1, 1 + 3 * i};
  sizes[71] = {3, 20000};
  CheckBothLaunches(ShapeOf(4, 1, 128), DType::kF16, sizes);
  CheckBothLaunches(ShapeOf(3, 1, 96), DType::kF16, {{1, 132 * kPageSize}});
}

TEST_P(GpuAttentionTest, SlidingWindows) {
  for (const int window : {1, 17, 64, 65, 300}) {
    for (const int head_dim : {64, 128}) {
      CheckBothLaunches(ShapeOf(2, 1, head_dim, window), DType::kF16,
                        {{1, 10}, {1, 1000}, {8, 516}, {200, 200}, {140, 777}});
    }
  }
  CheckBothLaunches(ShapeOf(2, 1, 256, 100), DType::kBF16, {{1, 1000}, {70, 500}});
}

TEST_P(GpuAttentionTest, NotCausal) {
  for (const int window : {0, 50}) {
    CheckBothLaunches(ShapeOf(2, 2, 64, window, false), DType::kF16, {{4, 90}, {290, 290}});
  }
}

TEST_P(GpuAttentionTest, Alibi) {
  const std::vector<ChunkSize> sizes = {{1, 2000}, {6, 130}, {50, 400}};
  CheckBothLaunches(ShapeOf(6, 2, 128), DType::kF16, sizes, true);
  CheckBothLaunches(ShapeOf(6, 6, 64, 100, false), DType::kF16, sizes, true);
}

TEST_P(GpuAttentionTest, RandomBatches) {
  test::Random random(7);
  for (int round = 0; round < 20; ++round) {
    std::vector<ChunkSize> sizes(random.Int(1, round % 2 == 0 ? 5 : 80));
    for (ChunkSize& size : sizes) {
      size.rows = random.Int(0, 4) == 0 ? random.Int(1, 12) : 1;
      size.keys = size.rows + random.Int(0, 12000 / std::ssize(sizes));
    }
    CheckBothLaunches(ShapeOf(6, 2, 64, round % 3 == 0 ? random.Int(1, 500) : 0), DType::kF16,
                      sizes);
  }
}

TEST_P(GpuAttentionTest, WaitsForWhatThePrecedingKernelWrites) {
  AttentionCase data(ShapeOf(4, 1, 128), DType::kF16, {{1, 300}, {8, 132}, {1, 1}, {40, 70}},
                     GetParam());
  const AttentionCase::Answer answer = data.Solve(data.chunks());
  const std::vector<PrefillTile> plan = PlanPrefill(data.params().shape, data.chunks());
  const DeviceArray<PrefillTile> tiles = Upload(plan);
  const size_t query_elements = 50 * 4 * 128;
  for (const Queue& queue : QueuesOfTwoSizes()) {
    const auto workspace = MakeDeviceArray<char>(DecodeWorkspaceBytes(queue));
    for (const bool decode : {true, false}) {
      const DeviceArray<uint16_t> cache = Upload(data.CacheBeforeTheStep());
      const auto queries = MakeDeviceArray<uint16_t>(query_elements, 0xFF);
      AttentionParams params = data.params();
      LateCopy(queue, cache.get(), static_cast<const uint16_t*>(params.cache), data.CacheWords());
      LateCopy(queue, queries.get(), static_cast<const uint16_t*>(params.queries), query_elements);
      params.cache = cache.get();
      params.queries = queries.get();
      if (decode) {
        DecodeAttention(queue, params, data.device_chunks(), 4, workspace.get());
      } else {
        PrefillAttention(queue, params, tiles.get(), plan.size());
      }
      EXPECT_TRUE(data.Matches(data.TakeOutput(), answer)) << NameOf(queue.arch) << ", " << decode;
    }
  }
}

TEST_P(GpuAttentionTest, ACapturedDecodeServesOtherChunks) {
  AttentionCase data(ShapeOf(8, 2, 128), DType::kF16, {{1, 5}, {1, 3000}, {8, 700}, {2, 64}},
                     GetParam());
  const std::vector<AttentionChunk>& all = data.chunks();
  const std::vector<std::vector<AttentionChunk>> steps = {
      {all[0], {}, {}}, {all[1], all[2], all[3]}, {{}, {}, {}}, {all[2], {}, all[0]}};
  for (const Queue& queue : Queues()) {
    const auto workspace = MakeDeviceArray<char>(DecodeWorkspaceBytes(queue));
    const DeviceArray<AttentionChunk> chunks = Upload(steps[0]);
    const GraphExec graph = Capture(queue.stream, [&] {
      for (int layer = 0; layer < 3; ++layer) {
        DecodeAttention(queue, data.params(), chunks.get(), 3, workspace.get());
      }
    });
    for (const std::vector<AttentionChunk>& step : steps) {
      Check(cudaMemcpy(chunks.get(), step.data(), 3 * sizeof(step[0]), cudaMemcpyDefault),
            "a copy");
      Check(cudaGraphLaunch(graph.get(), queue.stream), "a replay");
      EXPECT_TRUE(data.Matches(data.TakeOutput(), data.Solve(step))) << NameOf(queue.arch);
    }
    const std::vector<char> left = Download(workspace.get(), DecodeWorkspaceBytes(queue));
    EXPECT_EQ(std::count(left.begin(), left.end(), 0), std::ssize(left));
  }
}

const char* CacheName(const testing::TestParamInfo<bool>& info) {
  return info.param ? "fp8" : "plain";
}

INSTANTIATE_TEST_SUITE_P(, KvCacheTest, testing::Bool(), CacheName);
INSTANTIATE_TEST_SUITE_P(, GpuAttentionTest, testing::Bool(), CacheName);

}  // namespace
}  // namespace nibble::cuda
