// Decoding and quantizing matrices.
#include <gmock/gmock.h>
#include <zlib.h>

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
    const size_t col = i % weights.cols();
    const size_t input = weights.input_order().empty() ? col : weights.input_order()[col];
    values[i - col + input] =
        scales[i / format.group_size] * (level - zeros[i / format.group_size]);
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
  ASSERT_EQ(expected.tensors().size(), 10);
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
      {CompressionSettings(R"(,"actorder":"other")"), "actorder is \"other\""},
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
      {R"(,"actorder":true)", "l.weight_g_idx is missing"},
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

// The packers wrote these files: see make_transposed.py. 96 rows are a strip and a half.
TEST(Transposed, DecodesAnyRowsAsThePackersDo) {
  const std::filesystem::path root = "tests/checkpoint/transposed";
  const SafetensorsFile expected(root / "expected.safetensors");
  ASSERT_EQ(expected.tensors().size(), 13);
  for (const auto& [name, checksums] : expected.tensors()) {
    const std::vector<int64_t> want = checksums.ReadAll<int64_t>();
    const int cols = std::stoi(expected.metadata().at(name));
    Checkpoint checkpoint(root / name, JsonNode::ReadOptionalFile(root / name / "config.json"),
                          Quantization::kNone);
    const auto weights = checkpoint.TakeLinear("layer", 96, cols);
    checkpoint.CheckAllTaken();
    for (const auto& [begin, end] : {std::pair{0, 96}, {0, 1}, {3, 70}, {31, 96}, {95, 96}}) {
      const std::vector<float> got = ExpandRows(*weights, begin, end);
      for (int row = begin; row < end; ++row) {
        const auto* bytes = reinterpret_cast<const Bytef*>(&got[(row - begin) * cols]);
        ASSERT_EQ(crc32(0, bytes, cols * sizeof(float)), want[row]) << name << ", row " << row;
      }
    }
  }
}

// A symmetric GPTQ layer of 8 outputs by 64 inputs, which each test changes before it reads it.
class GptqLayer : public testing::Test {
 protected:
  static StoredTensor Words(const std::vector<int64_t>& shape, uint32_t word) {
    return {"I32", shape, BytesOf(std::vector(shape[0] * shape[1], word))};
  }

  std::vector<float> Read(const std::string& changes = "", int rows = 8) const {
    folder_.Write("model.safetensors", SafetensorsBytes(tensors_));
    const std::string config =
        R"({"quantization_config":{"quant_method":"gptq","bits":4,"group_size":32)" + changes +
        "}}";
    Checkpoint checkpoint(folder_.path(), JsonNode::Parse(config, "config"), Quantization::kNone);
    const auto weights = checkpoint.TakeLinear("l", rows, 64);
    checkpoint.CheckAllTaken();
    return ExpandRows(*weights, 0, rows);
  }

  TemporaryFolder folder_;
  StoredTensors tensors_ = {{"l.qweight", Words({8, 8}, 0x99999999)},
                            {"l.qzeros", Words({2, 1}, 0x77777777)},
                            {"l.scales", FloatTensor("BF16", {2, 8}, std::vector<float>(16, 2))}};
};

TEST_F(GptqLayer, SettingsComeFromBothFiles) {
  folder_.Write("quantize_config.json", R"({"bits":8,"sym":false,"checkpoint_format":"gptq_v2"})");
  EXPECT_THAT(Read(), testing::Each(2 * (9 - 7)));
  EXPECT_THAT(Read(R"(,"checkpoint_format":"gptq")"), testing::Each(2 * (9 - 8)));
}

TEST_F(GptqLayer, AZeroPointOfZeroBorrowsInVersionOne) {
  tensors_["l.qzeros"] = Words({2, 1}, 0U - 0x11111111);
  EXPECT_THAT(Read(R"(,"sym":false)"), testing::Each(2 * 9));
}

TEST_F(GptqLayer, GroupsMustBeWhole) {
  std::vector<int32_t> groups(32, 0);
  groups.resize(64, 1);
  tensors_["l.g_idx"] = {"I32", {64}, BytesOf(groups)};
  EXPECT_THAT(Read(R"(,"desc_act":true,"static_groups":true)"), testing::Each(2));
  for (const auto& [group, words] : {std::pair{1, "l.g_idx puts more than 32 inputs in group 1"},
                                     {2, "l.g_idx names group 2"},
                                     {-1, "l.g_idx names group -1"}}) {
    groups[5] = group;
    tensors_["l.g_idx"].bytes = BytesOf(groups);
    EXPECT_TRUE(IsRefused([&] { Read(); }, words));
  }
}

TEST_F(GptqLayer, AnUnwantedBiasMustBeZero) {
  tensors_["l.bias"] = FloatTensor("F16", {8}, std::vector<float>(8, 0));
  EXPECT_THAT(Read(), testing::Each(2));
  tensors_["l.bias"] = FloatTensor("F16", {8}, {0, 0, 0, 1, 0, 0, 0, 0});
  EXPECT_TRUE(IsRefused([&] { Read(); }, "l.bias is no part of the model"));
}

TEST_F(GptqLayer, OtherSettingsAndTensorsThatContradictThemAreRefused) {
  const std::string awq = R"(,"quant_method":"awq")";
  const std::pair<std::string, std::string> cases[] = {
      {R"(,"desc_act":true)", "l.g_idx is missing"},
      {R"(,"bits":3)", "bits is 3"},
      {R"(,"bits":null)", "quantization_config.bits must be"},
      {R"(,"group_size":16)", "group_size is 16"},
      {R"(,"checkpoint_format":"marlin")", "checkpoint_format is \"marlin\""},
      {R"(,"is_marlin_format":true)", "is_marlin_format"},
      {R"(,"dynamic":{"+:.*":{"bits":8}})", "dynamic gives some layers other settings"},
      {R"(,"checkpoint_format":"gptq_v2")", "l.qzeros holds the zero point 7"},
      {R"(,"bits":8)", "l.qweight has shape [8, 8]"},
      {R"(,"group_size":-1)", "l.scales has shape [2, 8]"},
      {R"(,"group_size":128)", "64 inputs in groups of 128"},
      {awq, "l.qweight has shape [8, 8], but config.json implies [64, 1]"},
      {awq + R"(,"version":"gemv")", "version is \"gemv\""},
      {awq + R"(,"bits":8)", "bits must be 4"},
      {awq + R"(,"zero_point":false)", "zero_point is false"}};
  for (const auto& refused : cases) {
    EXPECT_TRUE(IsRefused([&] { Read(refused.first); }, refused.second));
  }
  EXPECT_TRUE(IsRefused([&] { Read("", 12); }, "12 outputs, which do not fill whole words"));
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
