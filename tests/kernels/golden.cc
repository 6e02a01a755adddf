#include "tests/kernels/golden.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "tests/support/paths.h"

namespace nibble::test {
namespace {

// The objects are flat and hold only numbers.
std::map<std::string, double> ParseArguments(std::string json) {
  std::replace_if(
      json.begin(), json.end(),
      [](char c) { return std::string_view("{}\":,").find(c) != std::string_view::npos; }, ' ');
  std::map<std::string, double> arguments;
  std::istringstream stream(json);
  for (std::string name; stream >> name;) stream >> arguments[name];
  return arguments;
}

std::vector<GoldenCase> CasesIn(const std::filesystem::path& folder, const std::string& file,
                                const std::string& prefix) {
  const SafetensorsFile contents(folder / (file + ".safetensors"));
  std::vector<GoldenCase> cases;
  for (const auto& [name, arguments] : contents.metadata()) {
    if (!name.starts_with(prefix)) continue;
    cases.push_back({name, ParseArguments(arguments)});
    for (const auto& [key, tensor] : contents.tensors()) {
      if (key.starts_with(name + '.')) cases.back().tensors[key.substr(name.size() + 1)] = tensor;
    }
  }
  if (cases.empty()) throw std::runtime_error(file + " has no case " + prefix + "*");
  return cases;
}

}  // namespace

std::vector<GoldenCase> GoldenCases(const std::string& file, const std::string& prefix) {
  return CasesIn("tests/kernels/golden", file, prefix);
}

std::vector<GoldenCase> TrainingGoldenCases(const std::string& file, const std::string& prefix) {
  const std::optional<std::filesystem::path> folder = PathFromEnvironment("NIBBLE_TEST_GOLDEN");
  return folder ? CasesIn(*folder, file, prefix) : std::vector<GoldenCase>();
}

}  // namespace nibble::test
