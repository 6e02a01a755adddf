// The Jinja engine's origins, errors and limits. Its output is compared with Jinja's own in
// test_against_transformers.py.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "engine/text/jinja/template.h"

namespace nibble::jinja {
namespace {

using ::testing::HasSubstr;

Value Data(std::string_view bytes) { return Value(Text(bytes, Origin::kData)); }

// The output, with the data in «guillemets».
std::string RenderMarked(std::string_view source) {
  Dict record;
  record.Set(Data("k"), Data("v\n"));
  Dict variables;
  variables.Set("x", Data(" ab,é "));
  variables.Set("pattern", Data("<%s{}>"));
  variables.Set("record", Value(std::move(record)));
  const Text text = Template(source).Render(variables);
  std::string marked;
  for (const Run& run : text.Runs()) {
    const std::string piece(text.Slice(run.begin, run.end).view());
    marked += run.origin == Origin::kData ? "«" + piece + "»" : piece;
  }
  return marked;
}

std::string FaultOf(const std::string& source, size_t max_steps = kMaxSteps) {
  try {
    Template(source).Render({}, max_steps);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument);
    return error.what();
  }
  return "no fault";
}

std::string Repeated(std::string_view piece, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += piece;
  return result;
}

TEST(JinjaTest, EveryStringOperationKeepsOrigins) {
  const std::pair<const char*, const char*> cases[] = {
      {"<{{ x }}{{ x }}>", "<« ab,é  ab,é »>"},
      {"{{ '<' + x ~ '>' }}", "<« ab,é »>"},
      {"{{ ('<' + x + '>')[:3] }}{{ ('<' + x + '>')[-3:] }}", "<« aé »>"},
      {"{{ ('<' + x)[::-1] }}{{ ('<' + x)[0] }}{{ x[1] }}", "« é,ba »<<«a»"},
      {"{{ (' <' + x) | trim }}", "<« ab,é»"},
      {"{{ ('<' + x + '>').split(',') | join('|') }}", "<« ab»|«é »>"},
      {"{{ '|'.join(x.split()) }}{{ x.partition(',') | join('|') }}", "«ab,é ab»|«,»|«é »"},
      {"{{ x | replace('b', '<>') }}{{ '<?>'.replace('?', x) }}", "« a»<>«,é »<« ab,é »>"},
      {"{{ ('ß' + x) | upper }}{{ ('<' + x).title() }}", "SS« AB,É »<« Ab,É »"},
      {"{{ ('<' + x[1]) * 2 }}{% for c in '<' + x[1] %}{{ c }}{% endfor %}", "<«a»<«a»<«a»"},
      {"{{ record | tojson }}", "{\"«k»\": \"«v\\n»\"}"},
      {"{{ record }}{{ [x] | string }}", "{'«k»': '«v\\n»'}['« ab,é »']"},
      {"{{ dict(**record) | first }}{{ record | dictsort | first | first }}", "«kk»"},
      {"{{ '<%s>' % x }}{{ '<%.2s>' | format(x) }}", "<« ab,é »><« a»>"},
      {"{{ '<{:.>7}>'.format(x) }}", "<.« ab,é »>"},
      {"{{ pattern % 'a' }}{{ pattern.format('b') }}", "«<»a«{}><%s»b«>»"},
      {"{{ pattern | e }}{{ strftime_now(x) }}", "«&lt;%s{}&gt; ab,é »"},
      {"{{ (record.k + x) | indent(1) }}", "«v»\n « ab,é »"},
      {"{% macro m(a) %}<{{ a }}>{% endmacro %}{{ m(x) | trim }}", "<« ab,é »>"},
      {"{% set y %}<{{ x }}{% endset %}{% filter trim %}{{ y }}{% endfilter %}", "<« ab,é»"},
      {"{% set a = '<' + x %}{% set b = a + x %}{{ a + '>' }}{{ a }}", "<« ab,é »><« ab,é »"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(RenderMarked(source), expected) << source;
}

TEST(JinjaTest, FaultsNameTheirCauseAndLine) {
  EXPECT_EQ(FaultOf("\n{{ user.name }}"), "'user' is undefined (line 2)");
  EXPECT_EQ(FaultOf("{% if 1 %}\n\n{{ raise_exception('Nö') }}{% endif %}"), "Nö (line 3)");
  EXPECT_EQ(FaultOf("{{ 'a' + 1 }}"), "cannot add str and int (line 1)");
  EXPECT_EQ(FaultOf("\r\n{{ 1 + }}"), "expected an expression, not '}}' (line 2)");
  EXPECT_EQ(FaultOf("{% if 1 %}"), "expected 'endif' before the end of the template (line 1)");
  EXPECT_EQ(FaultOf("\n\n{{ § }}"), "unexpected character '§' (line 3)");
  EXPECT_THAT(FaultOf("{{ 1 | urlize }}"), HasSubstr("'urlize'"));
}

TEST(JinjaTest, DeepSourceIsRefused) {
  for (const char* opener : {"(", "[", "-", "not ", "1 if 1 else ", "1 + ", "a.", "a | "}) {
    EXPECT_THAT(FaultOf("{{ " + Repeated(opener, 2000) + "a }}"), HasSubstr("levels deep"));
  }
  EXPECT_THAT(FaultOf(Repeated("{% if 1 %}", 2000)), HasSubstr("levels deep"));
  EXPECT_THAT(FaultOf("{% set a " + Repeated("| e", 99) + "%}"), HasSubstr("too many filters"));
  EXPECT_THAT(FaultOf(std::string(kMaxSourceBytes + 1, 'a')), HasSubstr("longer than 1 MiB"));
}

TEST(JinjaTest, RunawayTemplatesAreStopped) {
  const auto grown = [](const std::string& start, const std::string& next, int times) {
    return "{% set ns = namespace(a=" + start + ") %}{% for _ in range(" + std::to_string(times) +
           ") %}{% set ns.a = " + next + " %}{% endfor %}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "the recursion is more than"},
      {"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "the recursion is more than"},
      {"{{ 'a' | map(*['map'] * 1100) }}", "steps"},
      {"{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "steps"},
      {grown("[]", "[ns.a]", 999), "a value is more than"},
      {grown("'a'", "ns.a + ns.a", 99), "steps"},
      {grown("1", "[ns.a, ns.a]", 99) + "{{ ns.a == ns.a }}", "steps"},
      {grown("1", "[ns.a, ns.a]", 99) + "{{ ns.a | tojson }}", "steps"},
      {"{{ 'ab' * 10 ** 30 }}", "longer than 64 MiB"},
      {"{{ 'a'.center(10 ** 30) }}", "longer than 64 MiB"},
      {"{{ [1] * 10 ** 30 }}", "steps"},
      {"{{ '%999999999d' % 1 }}", "too large"},
      {"{{ 10 ** 100 }}", "128 bits"},
  };
  for (const auto& [source, fault] : cases) {
    EXPECT_THAT(FaultOf(source, 100'000), HasSubstr(fault)) << source;
  }
}

TEST(JinjaTest, WorkThatLeavesNoResultIsCharged) {
  const std::string values =
      "{% set ns = namespace(tree=1) %}{% for _ in range(12) %}"
      "{% set ns.tree = [ns.tree, ns.tree] %}{% endfor %}{% set name = 'a' * 99999 %}"
      "{% set keywords = dict(range(1000) | map('string') | batch(2)) %}";
  EXPECT_EQ(FaultOf(values, 100'000), "no fault");
  for (const char* work :
       {"{% for _ in range(99) %}{{ ns.tree is lower }}{% endfor %}",
        "{% for _ in range(99) %}{{ ns.tree | wordcount }}{% endfor %}",
        "{% for _ in range(99) %}{{ ns[name] }}{% endfor %}",
        "{{ range(99) | map(attribute=name) | first }}", "{{ range(999) | join(**keywords) }}"}) {
    EXPECT_THAT(FaultOf(values + work, 100'000), HasSubstr("steps")) << work;
  }
}

TEST(JinjaTest, WorkIsLinearInTheConversation) {
  const Template gathering(
      "{% set ns = namespace(out='') %}{% for m in messages %}"
      "{% if messages is defined and messages | length > loop.index0 and messages | last %}"
      "{% set ns.out = ns.out + '<' + messages[loop.index0] | trim ~ '>' %}"
      "{% endif %}{% endfor %}{{ ns.out }}");
  for (const size_t count : {10, 5000}) {
    Dict variables;
    variables.Set("messages", Value(std::vector<Value>(count, Data(std::string(98, 'a')))));
    EXPECT_EQ(gathering.Render(variables, /*max_steps=*/100 * count).size(), 100 * count);
  }
}

}  // namespace
}  // namespace nibble::jinja
