// A small file is read to its end, or the reason is named.
#include "engine/base/files.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>

#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

TEST(TextFile, IsReadWholeLessItsByteOrderMark) {
  const TemporaryFolder folder;
  for (const size_t size : {0, 1, 65535, 65536, 65537}) {
    const std::string text(size, 'a');
    EXPECT_EQ(ReadTextFile(folder.Write("plain", text)), text);
    EXPECT_EQ(ReadTextFile(folder.Write("marked", "\xEF\xBB\xBF" + text)), text);
  }
}

// A folder opens as a file does, and fails at the first read.
TEST(TextFile, SaysWhyItCannotBeOpenedOrRead) {
  const TemporaryFolder folder;
  EXPECT_TRUE(IsRefused([&] { ReadTextFile(folder.path() / "none"); }, "none: No such file"));
  EXPECT_TRUE(IsRefused([&] { ReadTextFile(folder.path()); }, "Is a directory"));
}

TEST(JsonFile, HasAtMost64Levels) {
  const TemporaryFolder folder;
  const auto nested = [](size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_EQ(ReadJsonFile(folder.Write("deep", nested(64))).dump(), nested(64));
  for (const size_t depth : {65, 100'000}) {
    EXPECT_TRUE(IsRefused([&] { ReadJsonFile(folder.Write("deep", nested(depth))); },
                          "deep nests deeper than 64 levels"));
  }
}

}  // namespace
}  // namespace nibble::test
