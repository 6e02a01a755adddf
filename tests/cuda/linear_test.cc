#include "kernels/cuda/linear/kernels.h"

#include <cmath>

#include "kernels/cuda/rows.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/linear.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/operands.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::cuda {
namespace {

using test::AllClose;

constexpr WeightFormat kInt4Wide = {4, 128, true, DType::kBF16};
constexpr float kNormEpsilon = 1e-5F;

double LinearTolerance(DType type) { return type == DType::kF16 ? 1.5e-3 : 1e-2; }

std::span<const float> RowOf(const std::vector<float>& values, int row, int cols) {
  return std::span(values).subspan(static_cast<size_t>(row) * cols, cols);
}

// A seeded layer and input on the device, with the oracle's sums.
struct LinearCase {
  LinearCase(DType type, const WeightFormat& format, int outputs, int inputs, int rows, bool normed)
      : device(type), weights(outputs, inputs, format, 7) {
    std::vector<float> in = random.Normals(static_cast<size_t>(rows) * inputs, 1, type);
    params = {.weights = device.Pack(weights),
              .in = device.Lay(in, inputs),
              .num_rows = rows,
              .workspace = device.Workspace()};
    std::vector<float> bias;
    if (normed) {
      bias = random.Normals(outputs);
      std::vector<SquareSum> square_sums;
      for (int row = 0; row < rows; ++row) {
        const float mean = 2.0F + row % 5 * 4;
        square_sums.push_back(mean * inputs / kSquareSumUnit);
        for (int i = 0; i < inputs; ++i) in[row * inputs + i] *= 2 / std::sqrt(mean + kNormEpsilon);
      }
      params.square_sums = device.Copy(square_sums);
      params.epsilon = kNormEpsilon;
      std::vector<float> padded = bias;
      padded.resize((outputs + 7) / 8 * 8);
      params.bias = device.Copy(padded);
      params.gain_scale = 2;
    }
    sums = reference::Linear(weights, in, bias);
  }

  // Checks the first `rows` rows, and that the next one is left alone.
  void CheckFloats(const Queue& queue, int rows, const LinearTiling& tiling) {
    const int stride = (weights.rows() + 7) / 8 * 8;
    const DeviceArray<float> out =
        MakeDeviceArray<float>(static_cast<size_t>(rows + 1) * stride, 0xFF);
    params.num_rows = rows;
    params.out = FloatOutput{out.get(), stride};
    Linear(queue, params, tiling);
    const std::vector<float> padded = Download(out.get(), static_cast<size_t>(rows + 1) * stride);
    std::vector<float> got;
    for (int row = 0; row < rows; ++row)
      got.insert(got.end(), &padded[row * stride], &padded[row * stride] + weights.rows());
    EXPECT_TRUE(
        AllClose(got, std::span(sums).first(got.size()), LinearTolerance(params.weights.type)))
        << NameOf(queue.arch) << ", " << rows << " rows, " << tiling.tokens << " tokens x "
        << tiling.tiles << " tiles, " << tiling.splits << " splits, " << tiling.stages << " stages";
    EXPECT_TRUE(std::isnan(padded[rows * stride]));
  }

  test::Random random{1};
  Operands device;
  test::RandomWeights weights;
  LinearParams params;
  std::vector<float> sums;
};

class LinearTest : public GpuTest, public testing::WithParamInterface<DType> {};

TEST_P(LinearTest, EveryFormatAtEveryHeight) {
  std::vector<std::pair<WeightFormat, int>> formats_and_inputs = {
      {kInt4Wide, 640},
      {{4, 32, true, DType::kF16}, 608},
      {{4, 64, false, DType::kF16}, 576},
      {{4, 416, false, DType::kF32}, 416},
      {{8, 32, false, DType::kF16}, 352},
      {{8, 128, true, DType::kBF16}, 384},
      {{0, 0, false, DType::kBF16}, 328},
      {{0, 0, false, DType::kF32}, 72}};
  for (const WeightFormat& format : test::kGgufFormats)
    formats_and_inputs.emplace_back(format, format.two_level ? 512 : 416);
  for (const auto& [format, inputs] : formats_and_inputs) {
    SCOPED_TRACE(test::FormatName(format));
    LinearCase layer(GetParam(), format, 321, inputs, 300, /*normed=*/true);
    for (const Queue& queue : Queues()) {
      for (const int rows : {1, 7, 8, 9, 16, 17, 32, 33, 63, 64, 65, 128, 129, 256, 257, 300}) {
        layer.CheckFloats(
            queue, rows, ChooseLinearTiling(queue.arch, queue.num_sms, layer.params.weights, rows));
      }
    }
  }
}

TEST_P(LinearTest, EveryHopperTiling) {
  const Queue queue = Queues()[0];
  if (queue.arch != Arch::kHopper) GTEST_SKIP() << "not a Hopper GPU";
  for (const WeightFormat& format : {kInt4Wide, WeightFormat{4, 32, true}, WeightFormat{}}) {
    LinearCase layer(GetParam(), format, 328, 1408, 270, true);
    for (const int tokens : {1, 5, 8, 16, 32, 64, 128, 256}) {
      const bool few = tokens <= MaxFewRows(layer.params.weights.layout);
      if (!few && !HasManyRowsKernel(layer.params.weights.layout.bits, tokens)) continue;
      for (int tiles = 1; tiles <= (few || tokens == 256 ? 2 : 4); ++tiles) {
        for (const int splits : {1, 2, 3, 8}) {
          const LinearTiling tiling = {tokens, tiles, splits, 2, splits % 3};
          if (HopperSharedBytes(layer.params.weights.layout, tiling) > kHopperSharedBytes) continue;
          layer.CheckFloats(queue, tokens <= 8 ? tokens : (few ? tokens - 3 : tokens + 3), tiling);
        }
      }
    }
  }
}

TEST_P(LinearTest, ResidualOutputStartsTheNextNorm) {
  constexpr int kWidth = 328;
  for (const int rows : {1, 6, 15, 29, 270}) {
    LinearCase layer(GetParam(), kInt4Wide, kWidth, rows < 30 ? 2560 : 512, rows, false);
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
      layer.params.out = out;
      Linear(queue, layer.params);
      const double tolerance = LinearTolerance(GetParam());
      EXPECT_TRUE(AllClose(Download(out.residual, after.size()), after, tolerance));
      EXPECT_TRUE(AllClose(layer.device.Read(out.norm.scaled, rows), scaled, tolerance));
      std::vector<float> got;
      for (const SquareSum sum : Download(out.norm.square_sums, rows))
        got.push_back(sum * kSquareSumUnit);
      EXPECT_TRUE(AllClose(got, squares, tolerance));
    }
  }
}

TEST_P(LinearTest, GatedOutput) {
  // The longer inputs are split among blocks.
  for (const auto& [rows, inputs] :
       {std::pair{3, 256}, {12, 256}, {27, 256}, {12, 1536}, {140, 256}}) {
    LinearCase layer(GetParam(), kInt4Wide, 400, inputs, rows, true);
    std::vector<float> halves[2];
    for (size_t i = 0; i < layer.sums.size(); ++i) halves[i % 2].push_back(layer.sums[i]);
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
      for (const Queue& queue : Queues()) {
        const GatedOutput out = {layer.device.Poisoned(rows, 200), activation};
        layer.params.out = out;
        Linear(queue, layer.params);
        EXPECT_TRUE(AllClose(layer.device.Read(out.out, rows),
                             reference::GatedActivation(activation, halves[0], halves[1]),
                             LinearTolerance(GetParam())));
      }
    }
  }
}

// Two query heads, a key head and a value head for each row, the last of which is
// padding.
struct HeadsCase {
  HeadsCase(const Queue& queue, DType type, int dims, int num_rows)
      : layer(type, kInt4Wide, 4 * dims, 256, num_rows, true), rows(num_rows), head_dim(dims) {
    for (int i = 0; i < dims / 2; ++i) frequencies.push_back(std::pow(1e4F, -2.0F * i / dims));
    for (int row = 0; row < rows; ++row) positions.push_back(row * row * 100);
    slots = layer.random.Permutation(2 * kPageSize);
    slots[rows - 1] = -1;
    Operands& device = layer.device;
    auto* turns = device.Filled<float2>(rows * dims / 2, 0xFF);
    ComputeTurns(queue, {device.Copy(positions), rows, device.Copy(frequencies), dims / 2, turns});
    KvCache cache = {nullptr, 1, dims};
    cache.data = device.Filled<uint16_t>(2 * cache.PageElements(), 0xFF);
    out = {device.Filled<uint16_t>(rows * 2 * dims, 0xFF), 2, cache, device.Copy(slots), turns};
  }

  // The oracle turns dims i and i + head_dim / 2, where the kernels turn neighbours.
  std::vector<float> Turned(const std::vector<float>& head, int row) const {
    std::vector<float> apart(head_dim);
    for (int i = 0; i < head_dim; ++i) apart[i / 2 + i % 2 * head_dim / 2] = head[i];
    apart = reference::Rotary(apart, positions[row], frequencies);
    std::vector<float> together(head_dim);
    for (int i = 0; i < head_dim; ++i) together[i] = apart[i / 2 + i % 2 * head_dim / 2];
    return together;
  }

  // `gains` has one for each of the first three heads, or none.
  void Check(const std::vector<std::vector<float>>& gains) const {
    const DType type = layer.params.weights.type;
    const auto queries = Download(static_cast<uint16_t*>(out.queries), rows * 2 * head_dim);
    const auto cache =
        Download(static_cast<uint16_t*>(out.cache.data), 2 * out.cache.PageElements());
    std::vector<float> got;
    std::vector<float> want;
    for (int i = 0; i < (rows - 1) * 4; ++i) {
      const int row = i / 4;
      const int head = i % 4;
      const std::span<const float> sums = RowOf(layer.sums, i, head_dim);
      std::vector<float> values(sums.begin(), sums.end());
      if (head < std::ssize(gains)) values = reference::RmsNorm(values, gains[head], kNormEpsilon);
      if (head < 3) values = Turned(values, row);
      want.insert(want.end(), values.begin(), values.end());
      const KvPart part = head == 2 ? KvPart::kKeys : KvPart::kValues;
      for (int dim = 0; dim < head_dim; ++dim) {
        const size_t cached =
            out.cache.Index(slots[row] / kPageSize, 0, part, slots[row] % kPageSize, dim);
        got.push_back(head < 2 ? LoadAs(type, queries.data(), (row * 2 + head) * head_dim + dim)
                               : LoadAs(type, cache.data(), cached));
      }
    }
    EXPECT_TRUE(AllClose(got, want, LinearTolerance(type)));
    EXPECT_EQ(cache.size() - std::count(cache.begin(), cache.end(), 0xFFFF),
              (rows - 1) * 2 * head_dim);
  }

  LinearCase layer;
  int rows;
  int head_dim;
  std::vector<float> frequencies;
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;
  AttentionInput out;
};

TEST_P(LinearTest, AttentionInputTurnsAndCaches) {
  for (const Queue& queue : Queues()) {
    for (const int head_dim : {64, 96, 128, 256}) {
      for (const int rows : {4, 13, 21}) {
        HeadsCase heads(queue, GetParam(), head_dim, rows);
        heads.layer.params.out = heads.out;
        Linear(queue, heads.layer.params);
        heads.Check({});
      }
    }
  }
}

TEST_P(LinearTest, NormalizeHeads) {
  for (const int head_dim : {64, 96, 128, 256}) {
    HeadsCase heads(Queues()[0], GetParam(), head_dim, 21);
    Operands& device = heads.layer.device;
    const std::vector<float> query_gain = heads.layer.random.Normals(head_dim);
    const std::vector<float> key_gain = heads.layer.random.Normals(head_dim);
    NormalizeHeads(Queues()[0], {device.Copy(heads.layer.sums), heads.rows, device.Copy(query_gain),
                                 device.Copy(key_gain), kNormEpsilon, GetParam(), heads.out});
    heads.Check({query_gain, query_gain, key_gain});
  }
}

TEST_P(LinearTest, EmbedThenKeepRows) {
  constexpr int kWidth = 512;
  const Queue queue = Queues()[0];
  std::vector<WeightFormat> formats = {kInt4Wide, {4, 32, true}, {8, 32}, {}};
  formats.insert(formats.end(), std::begin(test::kGgufFormats), std::end(test::kGgufFormats));
  for (const WeightFormat& format : formats) {
    const test::RandomWeights table(100, kWidth, format, 3);
    Operands device(GetParam());
    const std::vector<float> gain = test::Random(2).Normals(kWidth);
    const ResidualOutput out = {
        device.Filled<float>(4 * kWidth, 0xFF),
        {device.Copy(gain), device.Poisoned(4, kWidth), device.Filled<SquareSum>(8, 0xFF)}};
    Embed(queue, {device.Pack(table), 4, device.Copy<int32_t>({99, -2, -1, 8}),
                  device.Copy<int32_t>({-1, 71}), out, 2, 4});
    const std::vector<float> residual = Download(out.residual, 4 * kWidth);
    const int tokens[] = {99, 71, 0, 8};
    const double tolerance = LinearTolerance(GetParam()) / 10;  // The weights are about 0.05.
    for (int row = 0; row < 4; ++row) {
      EXPECT_TRUE(AllClose(RowOf(residual, row, kWidth), reference::WeightRow(table, tokens[row]),
                           tolerance));
    }
    KeepRows(queue, {device.Copy<int32_t>({0, 2, 3}), 3, out.norm.scaled, out.residual, kWidth});
    std::vector<float> kept = residual;
    kept.erase(kept.begin() + kWidth, kept.begin() + 2 * kWidth);
    EXPECT_EQ(Download(out.residual, kept.size()), kept);

    std::vector<float> normed = device.Read(out.norm.scaled, 3);
    normed.erase(normed.begin(), normed.end() - kWidth);
    const float mean = Download(out.norm.square_sums + 3, 1)[0] * kSquareSumUnit / kWidth;
    for (float& value : normed) value /= std::sqrt(mean + kNormEpsilon);
    EXPECT_TRUE(AllClose(normed,
                         reference::RmsNorm(reference::WeightRow(table, 8), gain, kNormEpsilon),
                         LinearTolerance(GetParam())));
    EXPECT_EQ(Download(out.norm.square_sums + 4, 4), std::vector<SquareSum>(4));
  }
}

INSTANTIATE_TEST_SUITE_P(Types, LinearTest, testing::Values(DType::kF16, DType::kBF16),
                         [](const auto& each) {
                           return each.param == DType::kF16 ? "fp16" : "bf16";
                         });

}  // namespace
}  // namespace nibble::cuda
