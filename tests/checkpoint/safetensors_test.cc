#include "engine/checkpoint/safetensors.h"

#include <gmock/gmock.h>

#include <random>
#include <utility>

#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"
#include "tests/support/tensor_files.h"

namespace nibble::test {
namespace {

std::string HeaderEntry(const std::string& name, const std::string& dtype, const std::string& shape,
                        const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

StoredTensors MixedTensors() {
  return {{"a", {"U8", {3}, "xyz"}},
          {"b", FloatTensor("F32", {2}, {1.5, -2})},
          {"c", FloatTensor("F16", {1, 2}, {0.25, 3})},
          {"d", FloatTensor("BF16", {}, {-8})},
          {"e", {"I64", {0, 4}, ""}}};
}

TEST(Safetensors, ReadsUnalignedTensorsAndMetadata) {
  const TemporaryFolder folder;
  const SafetensorsFile file(folder.Write("f", SafetensorsBytes(MixedTensors())));
  EXPECT_EQ(file.metadata().at("format"), "pt");
  EXPECT_EQ(file.Get("a").ReadAll<char>(), (std::vector{'x', 'y', 'z'}));
  EXPECT_EQ(file.Get("b").ToFloats(), (std::vector{1.5F, -2.0F}));
  EXPECT_EQ(file.Get("c").ToFloats(), (std::vector{0.25F, 3.0F}));
  EXPECT_EQ(file.Get("d").ToFloats(), std::vector{-8.0F});
  EXPECT_EQ(file.Get("e").shape, (TensorShape{0, 4}));
  EXPECT_TRUE(IsRefused([&] { file.Get("z"); }, "tensor z is missing"));
  EXPECT_TRUE(IsRefused([&] { file.Get("a").ToFloats(); }, "tensor a is U8"));
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const std::pair<std::string, std::string> cases[] = {
      {HeaderEntry("w", "F32", "[3]", "[0,8]"), "tensor w has 8 bytes, but F32 [3] takes 12"},
      {HeaderEntry("w", "F32", "[3]", "[0,12]"), "tensor w ends past the end of the file"},
      {HeaderEntry("w", "F32", "[4611686018427387906]", "[0,8]"), "w has a size that overflows"},
      {HeaderEntry("w", "F32", "[18446744073709551615]", "[0,8]"), "w.shape[0] must be an integer"},
      {HeaderEntry("w", "F32", "[-2]", "[0,8]"), "w.shape[0] must be an integer"},
      {HeaderEntry("w", "F32", "[2]", "[8,0]"), "w.data_offsets[1] must be an integer from 8"},
      {HeaderEntry("w", "F32", "[2]", "[0]"), "w.data_offsets must be a pair"},
      {HeaderEntry("w", "Q4", "[2]", "[0,8]"), "w.dtype is \"Q4\""},
      {HeaderEntry("w", "F32", "[1]", "[4,8]"), "tensor w follows a gap"},
      {HeaderEntry("w", "F32", "[1]", "[0,4]"), "has bytes after its last tensor"},
      {HeaderEntry("v", "F32", "[2]", "[0,8]") + "," + HeaderEntry("w", "F32", "[1]", "[4,8]"),
       "tensor w overlaps another"},
      {HeaderEntry("w", "F64", "null", "[0,8]"), "w.shape must be a list"},
      {HeaderEntry(std::string(199, 'w') + "éw", "F32", "[-2]", "[0,8]"),
       std::string(199, 'w') + "....shape[0] must be an integer"},
      {R"("w":7)", "w must be an object"},
      {"w", "is not valid JSON"}};
  const TemporaryFolder folder;
  for (const auto& [entries, words] : cases) {
    const auto path = folder.Write("f", SafetensorsBytes("{" + entries + "}", "12345678"));
    EXPECT_TRUE(IsRefused([&] { SafetensorsFile{path}; }, words));
  }
}

TEST(Safetensors, RecognizesAGitLfsPointer) {
  const TemporaryFolder folder;
  const auto path = folder.Write("f", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_TRUE(IsRefused([&] { SafetensorsFile{path}; }, "git lfs pull"));
}

TEST(Safetensors, RefusesEveryTruncation) {
  const TemporaryFolder folder;
  const std::string bytes = SafetensorsBytes(MixedTensors());
  for (size_t size = 0; size < bytes.size(); ++size) {
    const auto path = folder.Write("f", bytes.substr(0, size));
    ASSERT_TRUE(IsRefused([&] { SafetensorsFile{path}; }, "truncated")) << size;
  }
}

TEST(Safetensors, ReportsAFileThatShrinksWhileOpen) {
  const TemporaryFolder folder;
  const auto path = folder.Write("f", SafetensorsBytes(MixedTensors()));
  const SafetensorsFile file(path);
  std::filesystem::resize_file(path, 8);
  EXPECT_TRUE(IsRefused([&] { file.Get("b").ToFloats(); }, "truncated"));
}

TEST(Safetensors, ADamagedFileIsRefusedOrWhollyReadable) {
  const TemporaryFolder folder;
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = SafetensorsBytes(MixedTensors());
    bytes[8 + random() % (bytes.size() - 8)] = "0123456789-,[]\"\xFF"[random() % 16];
    const auto path = folder.Write("f", bytes);
    if (IsRefused([&] { SafetensorsFile{path}; }, "")) {
      ++refused;
      continue;
    }
    const SafetensorsFile file(path);
    for (const auto& [name, tensor] : file.tensors()) EXPECT_NO_THROW(tensor.ReadAll<char>());
  }
  EXPECT_GT(refused, 200);
}

}  // namespace
}  // namespace nibble::test
