#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/cuda/linear/adapted.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/linear.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/late_copy.h"
#include "tests/cuda/operands.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::cuda {
namespace {

TEST(AdapterTilesTest, EveryRowIsInOneTileOfItsSlot) {
  test::Random random(1);
  for (int round = 0; round < 200; ++round) {
    const int num_slots = random.Int(1, 12);
    std::vector<int32_t> slots(random.Int(0, 150));
    for (int32_t& slot : slots) slot = random.Int(-1, num_slots);
    const std::vector<AdapterTile> tiles = PlanAdapterTiles(slots);
    EXPECT_LE(std::ssize(tiles), MaxAdapterTiles(slots.size(), num_slots));
    EXPECT_TRUE(std::is_sorted(tiles.begin(), tiles.end(),
                               [](const auto& a, const auto& b) { return a.slot < b.slot; }));
    std::vector<int> times(slots.size());
    for (const AdapterTile& tile : tiles) {
      for (const int32_t row : std::span(tile.rows).first(tile.num_rows)) {
        EXPECT_EQ(slots.at(row), tile.slot);
        ++times[row];
      }
    }
    EXPECT_EQ(times, std::vector<int>(slots.size(), 1));
  }
}

// By slot and part: one slice, less than one, several, parts left out, and the whole layer left
// out.
constexpr int kTestRanks[][JoinedShape::kMaxParts] = {
    {16, 16, 16}, {1, 8, 5}, {64, 17, 40}, {0, 32, 0}, {0, 0, 0}};
constexpr int kTestSlots = std::size(kTestRanks);
constexpr int kTestSlices = 4;

// A seeded layer with a bias and a norm, its adapters, and the oracle's sums. The last row is in no
// tile, as the padding of a graph is.
class AdaptedCase {
 public:
  AdaptedCase(DType type, const JoinedShape& shape, int rows)
      : device(type), shape_(shape), rows_(rows), slots_(rows) {
    const test::RandomWeights weights(shape.rows, shape.cols, {4, 32, true}, 7);
    // Far from normalized, as the residual of a late layer is.
    in_ = random.Normals(static_cast<size_t>(rows + 1) * shape.cols, 4000, type);
    const std::vector<float> bias = random.Normals(shape.rows);
    std::vector<SquareSum> square_sums(rows + 1);
    layer_ = {.weights = device.Pack(weights), .in = device.Lay(in_, shape.cols)};
    for (int row = 0; row <= rows; ++row) {
      const float root = 6000.0F + row % 5 * 1000;
      square_sums[row] = root * root * shape.cols / kSquareSumUnit;
      for (int i = 0; i < shape.cols; ++i) in_[row * shape.cols + i] *= 2 / root;
    }
    layer_.num_rows = rows + 1;
    layer_.square_sums = device.Copy(square_sums);
    layer_.bias = device.Copy(bias);
    layer_.workspace = device.Workspace();
    layer_.gain_scale = 2;
    sums = reference::Linear(weights, std::span(in_).first(rows * shape.cols), bias);
    for (int row = 0; row < rows; ++row) slots_[row] = row == 0 ? 2 : random.Int(-1, kTestSlots);
    MakeSlots(type);
  }

  // The input arrives late, behind a kernel that lets these start at once.
  void Run(const Queue& queue, const LinearOutput& out) {
    std::vector<AdapterTile> tiles = PlanAdapterTiles(slots_);
    tiles.emplace_back();
    const int num_tiles = tiles.size();
    const size_t in_size = layer_.in.Size(rows_ + 1);
    LinearParams layer = layer_;
    layer.in.data = device.Filled<uint16_t>(in_size, 0xFF);
    layer.out = out;
    const AdapterParams adapters = {
        .shape = shape_,
        .in = layer.in,
        .slots = packed_,
        .slot_bytes = SlotSize() * sizeof(uint16_t),
        .entry = 1,
        .max_slices = kTestSlices,
        .tiles = device.Copy(tiles),
        .num_tiles = num_tiles,
        .workspace = {device.Filled<float>((rows_ + 1) * shape_.rows, 0xFF),
                      device.Filled<float>(
                          AdapterWorkspace::NumPartials(queue, num_tiles, kTestSlices), 0xFF),
                      device.Filled<int>(AdapterWorkspace::NumSignals(num_tiles))}};
    LateCopy(queue, static_cast<uint16_t*>(layer.in.data),
             static_cast<const uint16_t*>(layer_.in.data), in_size);
    AdaptedLinear(queue, layer, adapters);
  }

  test::Random random{1};
  Operands device;
  std::vector<float> sums;

 private:
  static constexpr size_t kEntriesSize = 2 * sizeof(AdapterEntry) / sizeof(uint16_t);

  size_t SlotSize() const { return kEntriesSize + kTestSlices * shape_.SliceSize(); }

  void MakeSlots(DType type) {
    // Every part has as many rows as the matrix, of which the matrix takes some in any order.
    source_rows_ = random.Permutation(shape_.rows);
    std::vector<uint16_t> packed(kTestSlots * SlotSize(), 0xFFFF);
    for (int slot = 0; slot < kTestSlots; ++slot) {
      AdapterEntry entry = {.offset_bytes = kEntriesSize * sizeof(uint16_t)};
      std::vector<float> a[JoinedShape::kMaxParts];
      std::vector<float> b[JoinedShape::kMaxParts];
      std::vector<LoraFactors> parts;
      for (int part = 0; part < shape_.num_parts; ++part) {
        const int rank = kTestRanks[slot][part];
        a[part] = random.Normals(rank * shape_.cols, 8 / std::sqrt(shape_.cols), type);
        b[part] = random.Normals(rank * shape_.rows, 0.1F / std::sqrt(rank + 1), type);
        parts.push_back({rank, a[part].data(), b[part].data()});
        entry.num_slices = std::max(entry.num_slices, NumSlices(rank));
        entry.scales[part] = 0.5F + (slot + part) % 3;
        AddOracle(slot, part, parts.back(), entry.scales[part]);
      }
      uint16_t* start = &packed[slot * SlotSize()];
      std::memcpy(start + kEntriesSize / 2, &entry, sizeof entry);
      PackAdapter(shape_, source_rows_, parts, type, start + kEntriesSize);
    }
    packed_ = reinterpret_cast<const uint8_t*>(device.Copy(packed));
  }

  void AddOracle(int slot, int part, const LoraFactors& factors, double scale) {
    for (int row = 0; row < rows_; ++row) {
      if (slots_[row] != slot) continue;
      const float* in = &in_[row * shape_.cols];
      for (int rank = 0; rank < factors.rank; ++rank) {
        const double shrunk =
            std::inner_product(in, in + shape_.cols, factors.a + rank * shape_.cols, 0.0);
        for (int i = 0; i < shape_.rows; ++i) {
          if (shape_.PartOf(i) != part) continue;
          sums[row * shape_.rows + i] +=
              scale * shrunk * factors.b[source_rows_[i] * factors.rank + rank];
        }
      }
    }
  }

  JoinedShape shape_;
  int rows_;
  std::vector<int32_t> slots_;
  std::vector<float> in_;
  std::vector<int32_t> source_rows_;
  LinearParams layer_;
  const uint8_t* packed_ = nullptr;
};

class AdapterTest : public GpuTest, public testing::WithParamInterface<DType> {
 protected:
  static testing::AssertionResult Near(std::span<const float> got, std::span<const float> want) {
    return test::AllClose(got, want, GetParam() == DType::kF16 ? 1.5e-3 : 1e-2);
  }
};

TEST_P(AdapterTest, EveryJoiningAtEveryHeight) {
  // Parts meet inside a warp's outputs; inputs are too few to split, and split unevenly.
  const JoinedShape shapes[] = {{8, 32},
                                {136, 4640},
                                {328, 1056, 3, false, {136, 152}},
                                {264, 96, 2, false, {128, INT_MAX}},
                                {400, 608, 2, true}};
  for (const JoinedShape& shape : shapes) {
    for (const int rows : {1, 7, 15, 31, 63, 300}) {
      AdaptedCase layer(GetParam(), shape, rows);
      for (const Queue& queue : Queues()) {
        auto* out = layer.device.Filled<float>((rows + 1) * shape.rows, 0xFF);
        layer.Run(queue, FloatOutput{out, shape.rows});
        EXPECT_TRUE(Near(Download(out, layer.sums.size()), layer.sums))
            << NameOf(queue.arch) << ", " << rows << " rows, " << shape.rows << " outputs";
        EXPECT_TRUE(std::isnan(Download(out + layer.sums.size(), 1)[0]));
      }
    }
  }
}

// So wide that a block takes several runs of outputs, and not all blocks run at once.
TEST_P(AdapterTest, ResidualOutputStartsTheNextNorm) {
  constexpr int kWidth = 12328;
  for (const int rows : {3, 12, 30, 100}) {
    AdaptedCase layer(GetParam(), {kWidth, 64}, rows);
    const std::vector<float> before = layer.random.Normals(layer.sums.size());
    const std::vector<float> gain = layer.random.Normals(kWidth);
    std::vector<float> after = before;
    std::vector<float> scaled = before;
    std::vector<float> squares(rows);
    for (size_t i = 0; i < after.size(); ++i) {
      after[i] += layer.sums[i];
      scaled[i] = after[i] * gain[i % kWidth];
      squares[i / kWidth] += after[i] * after[i];
    }
    for (const Queue& queue : Queues()) {
      const ResidualOutput out = {layer.device.Copy(before),
                                  {layer.device.Copy(gain), layer.device.Poisoned(rows, kWidth),
                                   layer.device.Filled<SquareSum>(rows)}};
      layer.Run(queue, out);
      EXPECT_TRUE(Near(Download(out.residual, after.size()), after));
      EXPECT_TRUE(Near(layer.device.Read(out.norm.scaled, rows), scaled));
      std::vector<float> got;
      for (const SquareSum sum : Download(out.norm.square_sums, rows))
        got.push_back(sum * kSquareSumUnit);
      EXPECT_TRUE(Near(got, squares));
    }
  }
}

TEST_P(AdapterTest, GatedOutput) {
  constexpr int kRows = 40;
  AdaptedCase layer(GetParam(), {400, 256, 2, true}, kRows);
  std::vector<float> halves[2];
  for (size_t i = 0; i < layer.sums.size(); ++i) halves[i % 2].push_back(layer.sums[i]);
  for (const Queue& queue : Queues()) {
    const GatedOutput out = {layer.device.Poisoned(kRows, 200)};
    layer.Run(queue, out);
    EXPECT_TRUE(Near(layer.device.Read(out.out, kRows),
                     reference::GatedActivation(out.activation, halves[0], halves[1])));
  }
}

INSTANTIATE_TEST_SUITE_P(Types, AdapterTest, testing::Values(DType::kF16, DType::kBF16),
                         [](const auto& each) {
                           return each.param == DType::kF16 ? "fp16" : "bf16";
                         });

}  // namespace
}  // namespace nibble::cuda
