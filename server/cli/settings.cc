#include "server/cli/settings.h"

#include <spdlog/fmt/fmt.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "engine/base/files.h"

namespace nibble {
namespace {

bool TakesList(const CLI::Option& option) { return option.get_items_expected_max() > 1; }

// `name` is the spelling that was used, which for a switch may be its opposite: "no-speculation".
void SetOption(CLI::Option& option, const std::string& name, const std::vector<std::string>& values,
               const std::string& source) {
  if (option.count() > 0 || values.empty()) return;
  try {
    const bool is_switch = option.get_expected_max() == 0;
    for (const std::string& value : values) {
      option.add_result(is_switch ? option.get_flag_value(name, value) : value);
    }
    option.run_callback();
  } catch (const CLI::ParseError& error) {
    throw CLI::ValidationError(source, error.what());
  }
}

std::string VariableName(const std::string& flag) {
  std::string name = "NIBBLE_";
  for (const char c : flag) name += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return name;
}

std::vector<std::string> SplitAtCommas(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream >> std::ws, item, ',');) {
    items.push_back(item.erase(item.find_last_not_of(" \t\r\n") + 1));
  }
  return items;
}

std::string TextOf(const toml::node& node, const std::string& source) {
  if (node.is_string()) return node.as_string()->get();
  if (node.is_boolean()) return node.as_boolean()->get() ? "true" : "false";
  if (node.is_integer()) return std::to_string(node.as_integer()->get());
  if (node.is_floating_point()) return fmt::to_string(node.as_floating_point()->get());
  throw CLI::ValidationError(source, "the value must be text, a number, true or false");
}

std::vector<std::string> ValuesOf(const toml::node& node, bool is_list, const std::string& source) {
  if (!is_list || !node.is_array()) return {TextOf(node, source)};
  std::vector<std::string> values;
  for (const toml::node& item : *node.as_array()) values.push_back(TextOf(item, source));
  return values;
}

std::string PlaceOf(const std::filesystem::path& path, const toml::source_region& region) {
  return fmt::format("{}, line {}", path.string(), region.begin.line);
}

toml::table ParseConfigFile(const std::filesystem::path& path) {
  try {
    return toml::parse(ReadTextFile(path));
  } catch (const toml::parse_error& error) {
    throw CLI::ValidationError(PlaceOf(path, error.source()),
                               "not valid TOML in UTF-8: " + std::string(error.description()));
  }
}

}  // namespace

void ApplyEnvironment(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    if (option == command.get_help_ptr()) continue;
    for (const std::string& name : option->get_lnames()) {
      const std::string variable = VariableName(name);
      const char* const found = std::getenv(variable.c_str());
      const std::string value = found == nullptr ? "" : found;
      // Kubernetes gives every pod NIBBLE_PORT=tcp://... when a Service is named nibble.
      if (value.empty() || value.starts_with("tcp://")) continue;
      SetOption(*option, name, TakesList(*option) ? SplitAtCommas(value) : std::vector{value},
                variable);
    }
  }
}

void ApplyConfigFile(CLI::App& command, const std::filesystem::path& path) {
  const toml::table table = ParseConfigFile(path);
  std::set<const CLI::Option*> seen;
  for (const auto& [key, node] : table) {
    const std::string source = PlaceOf(path, key.source());
    std::string name(key.str());
    std::replace(name.begin(), name.end(), '_', '-');
    CLI::Option* const option = command.get_option_no_throw("--" + name);
    if (option == nullptr || !option->get_configurable()) {
      throw CLI::ValidationError(source, fmt::format("unknown key '{}'", key.str()));
    }
    if (!seen.insert(option).second) {
      throw CLI::ValidationError(source, fmt::format("'{}' repeats another key", key.str()));
    }
    SetOption(*option, name, ValuesOf(node, TakesList(*option), source), source);
  }
}

}  // namespace nibble
