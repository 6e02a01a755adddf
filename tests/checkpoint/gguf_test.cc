// What test_gguf.py cannot see from outside: ranges of rows, two-level scales and damaged files.
#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "engine/base/gguf_names.h"
#include "engine/checkpoint/gguf/file.h"
#include "engine/model/open_model.h"
#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

constexpr const char* kEveryTypeFile = "tests/checkpoint/gguf/every_type.gguf";

std::vector<Weights> MatricesOf(const Program& program) {
  std::vector<Weights> matrices;
  for (const Op& op : program.ops) {
    if (const auto* embed = std::get_if<EmbedOp>(&op)) matrices.push_back(embed->table);
    if (const auto* linear = std::get_if<LinearOp>(&op)) matrices.push_back(linear->weights);
  }
  return matrices;
}

// Each row's levels, scales, zeros and offsets, as bytes.
std::vector<std::string> RowImages(const WeightSource& weights, int begin, int end) {
  const WeightFormat& format = weights.format();
  WeightRowBuffer buffer(format, end - begin, weights.cols());
  const WeightRows read = buffer.rows();
  weights.ReadRows(begin, end, read);
  std::vector<std::string> images(end - begin);
  const auto append = [&](const auto* data, size_t row_size) {
    for (size_t row = 0; row < images.size() && data != nullptr; ++row) {
      images[row].append(reinterpret_cast<const char*>(data + row * row_size),
                         row_size * sizeof(*data));
    }
  };
  append(read.values, format.RowBytes(weights.cols()));
  append(read.scales, format.NumGroups(weights.cols()));
  append(read.zeros, format.NumGroups(weights.cols()));
  append(read.offsets, format.NumGroups(weights.cols()));
  return images;
}

TEST(Gguf, ARangeOfRowsIsItsRowsOneByOne) {
  for (const Weights& matrix : MatricesOf(LoadModel(kEveryTypeFile, Quantization::kNone).program)) {
    for (const auto& [begin, end] : {std::pair{0, matrix->rows()}, {5, 37}, {31, 33}, {7, 7}}) {
      const std::vector<std::string> images = RowImages(*matrix, begin, end);
      for (int row = begin; row < end; ++row) {
        ASSERT_EQ(images[row - begin], RowImages(*matrix, row, row + 1)[0]) << row;
      }
    }
  }
}

TEST(Gguf, SuperGroupsAreTheFactorsOfScalesAndOffsets) {
  int num_checked = 0;
  for (const Weights& matrix : MatricesOf(LoadModel(kEveryTypeFile, Quantization::kNone).program)) {
    const WeightFormat& format = matrix->format();
    if (!format.two_level) continue;
    ++num_checked;
    WeightRowBuffer buffer(format, matrix->rows(), matrix->cols());
    const WeightRows read = buffer.rows();
    matrix->ReadRows(0, matrix->rows(), read);
    const int steps = kSuperGroupCols / format.group_size;
    for (int i = 0; i < matrix->rows() * format.NumGroups(matrix->cols()); ++i) {
      const SuperGroup& group = read.super_groups[i / steps];
      ASSERT_EQ(read.scales[i], group.scale * group.scale_steps[i % steps]);
      if (!format.has_offsets) continue;
      ASSERT_EQ(read.offsets[i], group.offset * group.offset_steps[i % steps]);
    }
  }
  EXPECT_EQ(num_checked, 6);
}

class DamagedGguf : public testing::Test {
 protected:
  // Overwrites the field that starts `skip` bytes after `text`.
  template <typename T>
  std::string With(const std::string& text, size_t skip, T value) const {
    std::string bytes = sound_;
    std::memcpy(&bytes[bytes.find(text) + text.size() + skip], &value, sizeof(value));
    return bytes;
  }

  void Load(const std::string& bytes) const {
    const OpenedModel opened = OpenModel(folder_.Write("model.gguf", bytes));
    opened.tokenizer.Decode(opened.tokenizer.Encode("a test 12<|im_end|>", true), false);
    for (const Weights& matrix : MatricesOf(opened.model.program)) {
      RowImages(*matrix, matrix->rows() - 1, matrix->rows());
    }
  }

  TemporaryFolder folder_;
  const std::string sound_ = ReadMaybeGzipped(kEveryTypeFile);
};

TEST_F(DamagedGguf, IsRefusedByWhatIsWrong) {
  constexpr uint64_t kHuge = uint64_t{1} << 62;
  // After its name, this tensor's entry has a count of axes, two extents, a type and an offset.
  const std::string matrix = "blk.1.attn_q.weight";
  const std::pair<std::string, std::string> cases[] = {
      {"", "ends within its header"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {sound_.substr(0, 3000), "ends within its header"},
      {sound_.substr(0, sound_.size() - 40), "truncated; download it again"},
      {With("GGUF", 0, 1), "version 1"},
      {With("GGUF", 0, 3 << 24), "big-endian"},
      {With("GGUF", 4, kHuge), "tensors, but at most"},
      {With("GGUF", 12, kHuge), "keys, but at most"},
      {With("general.architecture", 0, 13), "unknown type 13"},
      {With("general.architecture", 4, kHuge), "ends within its header"},
      {With("tokenizer.ggml.tokens", 4, 9), "array of type 9"},
      {With("tokenizer.ggml.tokens", 8, kHuge), "elements, but at most"},
      {With("llama.block_count", 4, 3), "tensor blk.2.attn_norm.weight is missing"},
      {With("llama.block_count", 4, 1), "is no part of the model that its metadata describes"},
      {With("llama.attention.head_count", 4, 0), "llama.attention.head_count must be"},
      {With(matrix, 0, 5), "axes in a tensor"},
      {With(matrix, 4, uint64_t{48}), "not whole blocks of Q4_0"},
      {With(matrix, 12, kHuge), matrix + " has a size that overflows"},
      {With(matrix, 12, uint64_t{64}), matrix + " has shape [64, 256], but its metadata implies"},
      {With(matrix, 20, 20), matrix + " is IQ4_NL, which is not supported"},
      {With(matrix, 20, 999), matrix + " is of type 999"},
      {With(matrix, 24, uint64_t{32}), "overlaps another"},
      {With(matrix, 24, uint64_t{1}), "is not aligned"},
      {With(matrix, 24, ~uint64_t{31}), "ends past the end"},
      {With("blk.1.attn_", 0, 'v'), "is there twice"}};
  for (const auto& refused : cases) {
    EXPECT_TRUE(IsRefused([&] { Load(refused.first); }, refused.second));
  }
}

TEST_F(DamagedGguf, IsRefusedOrWhollyUsable) {
  size_t header_bytes = sound_.size();
  const GgufFile file(kEveryTypeFile);
  for (const auto& [name, tensor] : file.tensors()) {
    header_bytes = std::min(header_bytes, tensor.file_offset);
  }
  std::mt19937 random(1);
  int num_refused = 0;
  constexpr int kTrials = 400;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string bytes = sound_;
    bytes[random() % header_bytes] = static_cast<char>(trial % 2 == 0 ? random() : trial % 5);
    try {
      Load(bytes);
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), ErrorKind::kBadModel) << error.what();
      ++num_refused;
    }
  }
  EXPECT_GT(num_refused, 0);
  EXPECT_LT(num_refused, kTrials);
}

TEST(GgufNames, ATagIsAWholeWordInEitherCase) {
  using Names = std::vector<std::string>;
  const Names models =
      GgufModelsAmong({"README.md", "mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m.q4_0.gguf",
                       "m-Q4_0_4_4.gguf", "m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf",
                       "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"});
  const std::pair<std::string, Names> cases[] = {{"F16", {"m-F16.gguf"}},
                                                 {"Q4_0", {"m.q4_0.gguf"}},
                                                 {"q4_k_m", {"m-Q4_K_M.gguf"}},
                                                 {"Q4_K", {}},
                                                 {"Q8_0", {"Q8_0/m-Q8_0-00001-of-00002.gguf"}},
                                                 {"m-BF16.gguf", {"m-BF16.gguf"}},
                                                 {std::string(100, 'm'), {}}};
  for (const auto& [tag, tagged] : cases) EXPECT_EQ(GgufModelsTagged(models, tag), tagged) << tag;
}

}  // namespace
}  // namespace nibble::test
