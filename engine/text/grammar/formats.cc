#include "engine/text/grammar/formats.h"

#include <functional>
#include <map>

#include "engine/text/grammar/limits.h"

namespace nibble::grammar {
namespace {

std::string DatePattern() {
  const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))"
                          "|(0[13578]|1[02])-31)";
  return "(" + year + "-" + day + R"(|(\d\d)" + fourth + "|" + fourth + "00)-02-29)";
}

std::string DurationPattern() {
  const std::string n = R"(\d{1,4})";
  const auto units = [&](const char* large, const char* middle, const char* small) {
    const std::string from_middle = n + middle + "(" + n + small + ")?";
    return "(" + n + large + "(" + from_middle + ")?|" + from_middle + "|" + n + small + ")";
  };
  const std::string time = "T" + units("H", "M", "S");
  return "P(" + units("Y", "M", "D") + "(" + time + ")?|" + time + "|" + n + "W)";
}

std::string Ipv6Pattern() {
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int min, int max) {
    return group + "(:" + group + "){" + std::to_string(min - 1) + "," + std::to_string(max - 1) +
           "}";
  };
  std::string pattern = groups(8, 8);
  for (int before = 0; before <= 7; ++before) {
    pattern += "|" + (before > 0 ? groups(before, before) : "") + "::";
    if (before < 7) pattern += "(" + groups(1, 7 - before) + ")?";
  }
  return pattern;
}

std::string UuidPattern(const std::string& version, const std::string& variant) {
  const std::string hex = "[0-9a-fA-F]";
  return hex + "{8}-" + hex + "{4}-" + version + hex + "{3}-" + variant + hex + "{3}-" + hex +
         "{12}";
}

std::map<std::string, std::string, std::less<>> FormatPatterns() {
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  // Two dashes in a row could start a label that has to be valid Punycode.
  const std::string label = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,24}";
  const std::string domain = "(" + label + R"(\.){1,4}[a-zA-Z]{2,24})";
  const std::string host = "(" + domain + "|[a-zA-Z](-?[a-zA-Z0-9]){0,24})";
  const std::string email = R"([\w%+-]{1,20}(\.[\w%+-]{1,20}){0,2}@)" + domain;
  const std::string in_path = R"(([\w.~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2}))";
  const std::string in_query = "(" + in_path + "|[/?])*";
  const std::string path = "(/" + in_path + "+)*/?(\\?" + in_query + ")?(#" + in_query + ")?";
  const std::string uri = "[a-z][a-z0-9+]{1,15}://" + host + R"((:[1-5]?\d{1,4})?)" + path;
  const std::string pointer = "(/([^/~]|~[01])*)*";
  std::map<std::string, std::string, std::less<>> patterns = {
      {"date", DatePattern()},
      {"time", time},
      {"date-time", DatePattern() + "T" + time},
      {"duration", DurationPattern()},
      {"email", email},
      {"idn-email", email},
      {"hostname", host},
      {"idn-hostname", host},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"ipv6", Ipv6Pattern()},
      {"uri", uri},
      {"iri", uri},
      {"uri-reference", uri + R"(|[\w.~-]*)" + path},
      {"iri-reference", uri + R"(|[\w.~-]*)" + path},
      {"json-pointer", pointer},
      {"relative-json-pointer", R"((0|[1-9]\d{0,3})(#|)" + pointer + ")"},
      {"uuid", UuidPattern("[0-9a-fA-F]", "[0-9a-fA-F]")},
  };
  for (const std::string version : {"1", "3", "4", "5", "6", "7", "8"}) {  // Pydantic's.
    patterns["uuid" + version] = UuidPattern(version, "[89abAB]");
  }
  return patterns;
}

}  // namespace

std::optional<std::string> PatternOfFormat(std::string_view format) {
  static const auto patterns = FormatPatterns();
  if (format == "regex" || format == "uri-template") {
    Refuse("the `format` " + Quoted(format) + " cannot be enforced");
  }
  const auto found = patterns.find(format);
  if (found == patterns.end()) return std::nullopt;
  return "^(" + found->second + ")$";
}

}  // namespace nibble::grammar
