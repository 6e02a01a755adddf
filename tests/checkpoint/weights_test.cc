// Decoding and quantizing matrices.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <random>
#include <utility>

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/compressed_tensors.h"
#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"
#include "tests/support/tensor_files.h"

namespace nibble::test {
namespace {

std::vector<float> ExpandRows(const WeightSource& weights, int begin, int end) {
  const WeightFormat& format = weights.format();
  const size_t count = (end - begin) * weights.cols();
  std::vector<uint8_t> levels(count * format.bits / 8);
  std::vector<float> scales(count / format.group_size);
  std::vector<uint8_t> zeros(scales.size());
  weights.ReadRows(begin, end, {levels.data(), scales.data(), zeros.data()});
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    const int level = format.bits == 8 ? levels[i] : (levels[i / 2] >> (i % 2 * 4)) & 15;
    values[i] = scales[i / format.group_size] * (level - zeros[i / format.group_size]);
  }
  return values;
}

std::shared_ptr<const WeightSource> LoadMatrix(const StoredTensor& tensor,
                                               Quantization quantization) {
  const TemporaryFolder folder;
  folder.Write("model.safetensors", SafetensorsBytes({{"layer.weight", tensor}}));
  Checkpoint checkpoint(folder.path(), JsonNode::Parse("{}", "config"), quantization);
  return checkpoint.TakeLinear("layer", tensor.shape[0], tensor.shape[1]);
}

// The library wrote both files: see make_packed.py.
TEST(CompressedTensors, DecodesAnyRowsAsTheLibraryDoes) {
  const std::filesystem::path folder = "tests/checkpoint/packed";
  Checkpoint checkpoint(folder, JsonNode::ReadFile(folder / "config.json"), Quantization::kInt4);
  const SafetensorsFile expected(folder / "expected.safetensors");
  ASSERT_EQ(expected.tensors().size(), 6);
  for (const auto& [layer, tensor] : expected.tensors()) {
    const int rows = tensor.shape[0];
    const int cols = tensor.shape[1];
    const std::vector<float> want = tensor.ToFloats();
    const auto weights = checkpoint.TakeLinear(layer, rows, cols);
    for (int begin = 0; begin < rows; ++begin) {
      for (int end = begin; end <= rows; ++end) {
        ASSERT_EQ(ExpandRows(*weights, begin, end),
                  std::vector(want.begin() + begin * cols, want.begin() + end * cols))
            << layer << ", rows " << begin << " to " << end;
      }
    }
  }
  checkpoint.CheckAllTaken();
}

std::string CompressionSettings(const std::string& weights, const std::string& group = "",
                                const std::string& top = "") {
  return R"({"quant_method":"compressed-tensors","format":"pack-quantized","config_groups":)"
         R"({"g":{"weights":{"num_bits":4,"group_size":32)" +
         weights + "}" + group + "}}" + top + "}";
}

TEST(CompressedTensors, RefusesOtherSchemesByName) {
  const std::pair<std::string, std::string> cases[] = {
      {CompressionSettings(R"(,"actorder":"group")"), "actorder is \"group\""},
      {CompressionSettings(R"(,"actorder":true)"), "act-order"},
      {CompressionSettings(R"(,"num_bits":3)"), "num_bits is 3"},
      {CompressionSettings(R"(,"group_size":16)"), "group_size is 16"},
      {CompressionSettings(R"(,"type":"float")"), "type is \"float\""},
      {CompressionSettings(R"(,"strategy":"block")"), "strategy is \"block\""},
      {CompressionSettings("", R"(,"input_activations":{"num_bits":8})"), "input_activations"},
      {CompressionSettings("", R"(,"format":"int-quantized")"), "int-quantized"},
      {CompressionSettings("", "", R"(,"kv_cache_scheme":{"num_bits":8})"), "kv_cache_scheme"},
      {CompressionSettings("", "", R"(,"transform_config":{"a":1})"), "transform_config"},
      {CompressionSettings("", "", R"(,"sparsity_config":{"format":"sparse"})"), "sparse"}};
  for (const auto& [text, words] : cases) {
    const JsonNode settings = JsonNode::Parse(text, "config");
    EXPECT_TRUE(IsRefused([&] { MakeCompressedTensorsLayout(settings); }, words));
  }
}

TEST(CompressedTensors, RefusesTensorsThatContradictTheScheme) {
  const TemporaryFolder folder;
  folder.Write("model.safetensors",
               SafetensorsBytes({{"l.weight_packed", {"I32", {1, 8}, std::string(32, 0)}},
                                 {"l.weight_scale", FloatTensor("F16", {1, 2}, {1, 1})},
                                 {"l.weight_shape", {"I64", {2}, std::string(16, 0)}}}));
  const std::pair<std::string, std::string> cases[] = {
      {R"(,"symmetric":false)", "l.weight_zero_point is missing"},
      {R"(,"num_bits":8)", "l.weight_packed has shape [1, 8]"},
      {R"(,"group_size":64)", "l.weight_scale has shape [1, 2]"},
      {R"(,"group_size":96)", "64 inputs in groups of 96"}};
  for (const auto& [change, words] : cases) {
    TensorStore store(folder.path());
    const auto layout =
        MakeCompressedTensorsLayout(JsonNode::Parse(CompressionSettings(change), ""));
    EXPECT_TRUE(IsRefused([&] { layout->Take(store, "l", 1, 64); }, words));
  }
}

TEST(Quantize, EveryWeightIsWithinHalfAStep) {
  // More rows than one piece holds. The values are exact in all three types.
  constexpr int kRows = 1100;
  constexpr int kCols = 64;
  std::mt19937 random(2);
  std::vector<float> values(kRows * kCols);
  for (size_t i = 0; i < values.size(); ++i) {
    const int lowest = static_cast<int>(i / 32 % 3) * -100;  // Positive, mixed and negative groups.
    values[i] = std::ldexp(lowest + static_cast<int>(random() % 200), i / 32 % 7 - 12);
  }
  for (const char* dtype : {"F32", "F16", "BF16"}) {
    for (const Quantization quantization : {Quantization::kInt4, Quantization::kInt8}) {
      const auto weights = LoadMatrix(FloatTensor(dtype, {kRows, kCols}, values), quantization);
      const std::vector<float> got = ExpandRows(*weights, 0, kRows);
      for (size_t i = 0; i < values.size(); i += 32) {
        const auto [least, most] = std::minmax_element(&values[i], &values[i] + 32);
        const float low = std::min(*least, 0.0F);
        const float high = std::max(*most, 0.0F);
        const float step =
            quantization == Quantization::kInt4 ? (high - low) / 15 : std::max(high, -low) / 127;
        // Rounding the scale to fp16 can leave the extremes a little outside the levels.
        for (size_t j = i; j < i + 32; ++j) ASSERT_NEAR(got[j], values[j], 0.51 * step) << j;
      }
      EXPECT_EQ(ExpandRows(*weights, kRows - 1, kRows), std::vector(got.end() - kCols, got.end()));
    }
  }
}

TEST(Quantize, ReadsEveryFiniteHalfAsItsFloat) {
  std::vector<float> values;
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    values.insert(values.end(), {F16ToFloat(bits), -F16ToFloat(bits)});
  }
  const int rows = values.size() / 32;
  const auto halves = LoadMatrix(FloatTensor("F16", {rows, 32}, values), Quantization::kInt8);
  const auto floats = LoadMatrix(FloatTensor("F32", {rows, 32}, values), Quantization::kInt8);
  EXPECT_EQ(ExpandRows(*halves, 0, rows), ExpandRows(*floats, 0, rows));
}

TEST(Quantize, ZeroAndVanishingGroupsGiveZero) {
  std::vector<float> values(64, 0);
  values[40] = 1e-20;
  for (const Quantization quantization : {Quantization::kInt4, Quantization::kInt8}) {
    const auto weights = LoadMatrix(FloatTensor("F32", {1, 64}, values), quantization);
    EXPECT_EQ(ExpandRows(*weights, 0, 1), std::vector<float>(64, 0));
  }
}

TEST(Quantize, RefusesWeightsThatNoScaleCanHold) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), -Limits::infinity(), 1e30F}) {
    for (const Quantization quantization : {Quantization::kInt4, Quantization::kInt8}) {
      std::vector<float> values(32, 1);
      values[5] = bad;
      for (const char* dtype : {"F16", "BF16"}) {
        const auto weights = LoadMatrix(FloatTensor(dtype, {1, 32}, values), quantization);
        EXPECT_TRUE(IsRefused([&] { ExpandRows(*weights, 0, 1); }, "cannot quantize layer"));
      }
    }
  }
}

}  // namespace
}  // namespace nibble::test
