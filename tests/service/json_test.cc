// The JSON that we read and write, against nlohmann's own parser.
#include "server/service/json.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "server/http/json_text.h"
#include "tests/service/rig.h"
#include "tests/support/random.h"

namespace nibble::test {
namespace {

std::string RandomJson(Random& random, int depth) {
  const char* const scalars[] = {"null", "true", "-1", "18446744073709551615", "2.5e3", "\"é\\n\""};
  const int kind = depth == 0 ? 0 : random.Int(0, 3);
  if (kind == 0) return scalars[random.Int(0, 6)];
  std::string text;
  for (int left = random.Int(0, 5); left > 0; --left) {
    if (kind == 2) text += "\"" + std::to_string(random.Int(0, 4)) + "\":";  // Keys repeat.
    text += RandomJson(random, depth - 1) + (left > 1 ? "," : "");
  }
  return kind == 1 ? "[" + text + "]" : "{" + text + "}";
}

TEST(ClientJson, IsWhatTheLibraryBuilds) {
  Random random(2);
  for (int trial = 0; trial < 500; ++trial) {
    const std::string text = RandomJson(random, 4);
    ASSERT_EQ(ParseClientJson(text, "").dump(), nlohmann::ordered_json::parse(text).dump());
  }
  EXPECT_TRUE(ParseClientJson("\xEF\xBB\xBF{}\r\n", "").is_object());
}

TEST(ClientJson, RefusesWhatIsBrokenOrTooDeep) {
  const auto nested = [](size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_TRUE(ParseClientJson(nested(kMaxJsonDepth), "tools").is_array());
  const std::string texts[] = {
      nested(kMaxJsonDepth + 1), "", "{", "1 2", "1e999", "NaN", "\"\xff\""};
  for (const std::string& text : texts) {
    EXPECT_EQ(ErrorOf([&] { ParseClientJson(text, "tools"); }).field(), "tools") << text;
  }
}

TEST(JsonText, WritesAnyBytesAsAValidString) {
  Random random(3);
  for (int trial = 0; trial < 3000; ++trial) {
    const std::vector<uint8_t> bytes = random.Bytes(random.Int(0, 5));
    const std::string text = "😀" + std::string(bytes.begin(), bytes.end());
    std::string json;
    http::JsonText(json).String(text);
    const auto read = nlohmann::ordered_json::parse(json).get<std::string>();
    ASSERT_EQ(read == text, http::IsUtf8(text)) << json;
  }
}

TEST(JsonText, WritesFloatsThatReadBackExactly) {
  for (const float value : {0.0F, -0.0F, -9999.0F, -1.1920929e-7F, -3.4028235e38F, -0.1F}) {
    std::string json;
    http::JsonText(json).Float(value);
    EXPECT_TRUE(nlohmann::ordered_json::parse(json).is_number_float()) << json;
    EXPECT_EQ(nlohmann::ordered_json::parse(json).get<float>(), value);
  }
}

}  // namespace
}  // namespace nibble::test
