// The registry's stored adapters, which only fine-tuning adds. test_adapters.py has the loaded
// ones.
#include "server/service/adapter_registry.h"

#include <gtest/gtest.h>

#include "engine/adapters/peft.h"
#include "engine/base/error.h"
#include "engine/served_adapter.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

class StoredAdapters : public testing::Test {
 protected:
  void WriteFolder(const std::string& name, float value) const {
    Adapter adapter = LayOutAdapter(registry_.sites(), {{.rank = 1}});
    adapter.values[0] = value;
    std::filesystem::remove_all(PathOf(name));
    std::filesystem::create_directory(PathOf(name));
    WritePeftFolder(PathOf(name), adapter, registry_.sites(), "base");
  }

  std::filesystem::path PathOf(const std::string& name) const { return folder_.path() / name; }
  float ValueOf(const std::string& name) { return registry_.Acquire(name)->weights.values[0]; }

  TemporaryFolder folder_;
  AdapterRegistry registry_{{.sites = {{"model.layers.0.mlp.up_proj", 2, 2}},
                             .base_names = {"base"},
                             .max_rank = 1,
                             .max_resident = 1}};
};

TEST_F(StoredAdapters, AreReadOnDemandAndKeptWhileUsedOrRecent) {
  for (const char* name : {"a", "b"}) registry_.AddStored(name, PathOf(name), 7);
  EXPECT_EQ(registry_.Describe("a").value().created, 7);
  EXPECT_THROW(registry_.Acquire("a"), Error);
  WriteFolder("a", 1);
  WriteFolder("b", 2);
  EXPECT_TRUE(registry_.MustRead("a"));
  EXPECT_EQ(ValueOf("a"), 1);
  EXPECT_FALSE(registry_.MustRead("a"));
  WriteFolder("a", 3);
  auto held = registry_.Acquire("a");
  EXPECT_EQ(ValueOf("b"), 2);
  EXPECT_EQ(ValueOf("a"), 1);
  held.reset();
  EXPECT_EQ(ValueOf("b"), 2);
  EXPECT_TRUE(registry_.MustRead("a"));
  EXPECT_EQ(ValueOf("a"), 3);
}

TEST_F(StoredAdapters, AndLoadedOnesDoNotRemoveEachOther) {
  WriteFolder("a", 1);
  registry_.AddStored("stored", PathOf("a"), 0);
  registry_.Load("loaded", PathOf("a"), /*replace=*/false);
  EXPECT_THROW(registry_.Load("stored", PathOf("a"), /*replace=*/true), Error);
  EXPECT_THROW(registry_.Unload("stored"), Error);
  EXPECT_FALSE(registry_.RemoveStored("loaded"));
  EXPECT_EQ(registry_.List().size(), 2);
  EXPECT_FALSE(registry_.MustRead("loaded"));
  const std::weak_ptr<const ServedAdapter> weights = registry_.Acquire("stored");
  EXPECT_TRUE(registry_.RemoveStored("stored"));
  EXPECT_TRUE(weights.expired());
  EXPECT_EQ(registry_.Acquire("stored"), nullptr);
}

}  // namespace
}  // namespace nibble::test
