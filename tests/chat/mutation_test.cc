// Whatever a template's source, it renders or throws an Error; the sanitizers watch for the rest.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/files.h"
#include "engine/text/chat/variables.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/template.h"

namespace nibble {
namespace {

class MutationTest : public ::testing::Test {
 protected:
  MutationTest() {
    std::istringstream lines(ReadTextFile("tests/chat/snippets.txt"));
    for (std::string line; std::getline(lines, line);) {
      if (!line.empty() && !line.starts_with("# ")) snippets_.push_back(line);
    }
    const auto messages = nlohmann::ordered_json::parse(R"([{"role": "user", "content": "hi"}])");
    const auto extra =
        nlohmann::ordered_json::parse(ReadTextFile("tests/chat/snippet_variables.json"));
    variables_ = MakeTemplateVariables({&messages, nullptr, &extra}, {}, MessageStyle());
  }

  // Returns whether it rendered.
  bool Check(const std::string& source) {
    try {
      const jinja::Text text = jinja::Template(source).Render(variables_, /*max_steps=*/20'000);
      size_t covered = 0;
      for (const jinja::Run& run : text.Runs()) {
        EXPECT_EQ(run.begin, covered) << source;
        covered = run.end;
      }
      EXPECT_EQ(covered, text.size()) << source;
      return true;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument) << source;
      return false;
    }
  }

  size_t Below(size_t limit) { return random_() % limit; }
  const std::string& AnyOf(const std::vector<std::string>& all) { return all[Below(all.size())]; }

  std::mt19937 random_{1};
  std::vector<std::string> snippets_;
  jinja::Dict variables_;
};

TEST_F(MutationTest, SnippetsRenderOrFailAsMarked) {
  for (const std::string& snippet : snippets_) {
    EXPECT_EQ(Check(snippet), !snippet.starts_with("! ")) << snippet;
  }
}

TEST_F(MutationTest, DamagedSourceNeverCrashes) {
  int num_rendered = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string source = AnyOf(snippets_);
    const std::string& donor = AnyOf(snippets_);
    const size_t at = Below(source.size());
    if (round % 4 == 0) source.erase(at, 1 + Below(8));
    if (round % 4 == 1) source.insert(at, donor.substr(Below(donor.size()), 1 + Below(12)));
    if (round % 4 == 2) source[at] = static_cast<char>(Below(256));
    if (round % 4 == 3) source.resize(at);
    num_rendered += Check(source);
  }
  EXPECT_GT(num_rendered, 100);
}

TEST_F(MutationTest, BuiltinsTakeAnyArguments) {
  const std::vector<std::string> values = {
      "nothing", "none",   "true",   "0",       "-1",         "2",           "2 ** 126",
      "-0.5",    "1e999",  "''",     "'a'",     "text",       "'\x80\xE8'",  "'%s{}'",
      "[]",      "(1, 2)", "people", "numbers", "{}",         "user",        "0 - 2 ** 126",
      "'name'",  "'odd'",  "range",  "'upper'", "'a' | safe", "namespace()", "numbers | select"};
  const std::pair<std::string, std::span<const jinja::Builtin>> tables[] = {
      {" | ", jinja::ScalarFilters()}, {" | ", jinja::SequenceFilters()},
      {" is ", jinja::Tests()},        {".", jinja::StringMethods()},
      {".", jinja::ListMethods()},     {".", jinja::DictMethods()},
      {" ~ ", jinja::Globals()}};
  int num_rendered = 0;
  for (const auto& [joint, table] : tables) {
    const bool needs_text = table.data() == jinja::StringMethods().data();
    for (size_t round = 0; round < 40 * table.size(); ++round) {
      std::string source = "{{ (" + AnyOf(values) + (needs_text ? ") | string" : ")");
      source.insert(3, "(").append(")").append(joint).append(table[round / 40].name).append("(");
      for (size_t i = 0; i < round % 4; ++i) source.append(AnyOf(values)).append(",");
      num_rendered += Check(source + ") }}");
    }
  }
  EXPECT_GT(num_rendered, 1000);
}

}  // namespace
}  // namespace nibble
