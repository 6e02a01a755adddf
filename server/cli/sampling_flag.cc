#include "server/cli/sampling_flag.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

namespace nibble {
namespace {

constexpr const char* kSamplingFlag = "--override-generation-config";

float SettingWithin(const std::string& key, const nlohmann::json& value, double low, double high) {
  if (value.is_number() && value >= low && value <= high) return value.get<float>();
  throw CLI::ValidationError(kSamplingFlag,
                             fmt::format("{} must be a number from {} to {}", key, low, high));
}

SamplingDefaults ParseSamplingOverrides(const std::string& text) {
  const auto settings = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!settings.is_object()) {
    throw CLI::ValidationError(kSamplingFlag, R"(must be a JSON object, as {"temperature": 0.7})");
  }
  SamplingDefaults overrides;
  for (const auto& [key, value] : settings.items()) {
    if (key == "temperature") {
      overrides.temperature = SettingWithin(key, value, 0, 2);
    } else if (key == "top_p") {
      overrides.top_p = SettingWithin(key, value, 0, 1);
    } else if (key == "min_p") {
      overrides.min_p = SettingWithin(key, value, 0, 1);
    } else if (key == "repetition_penalty") {
      overrides.repetition_penalty = SettingWithin(key, value, 0.01, 100);
    } else if (key == "top_k") {
      if (!value.is_number_integer()) {
        throw CLI::ValidationError(kSamplingFlag, "top_k must be a whole number");
      }
      overrides.top_k = std::max(static_cast<int>(SettingWithin(key, value, -1, 1 << 24)), 0);
    } else {
      throw CLI::ValidationError(
          kSamplingFlag, "takes temperature, top_p, top_k, min_p and repetition_penalty, not " +
                             nlohmann::json(key).dump());
    }
  }
  return overrides;
}

}  // namespace

void AddSamplingFlag(CLI::App& command, SamplingDefaults& overrides) {
  const auto set = [&overrides](const std::string& text) {
    overrides = ParseSamplingOverrides(text);
  };
  command
      .add_option_function<std::string>(
          kSamplingFlag, set, R"(How to sample unless a request says, as {"temperature": 0.7})")
      ->type_name("JSON");
}

SamplingDefaults Overridden(const SamplingDefaults& defaults, const SamplingDefaults& overrides) {
  const auto choose = [&](auto field) {
    return (overrides.*field).has_value() ? overrides.*field : defaults.*field;
  };
  return {.temperature = choose(&SamplingDefaults::temperature),
          .top_p = choose(&SamplingDefaults::top_p),
          .min_p = choose(&SamplingDefaults::min_p),
          .repetition_penalty = choose(&SamplingDefaults::repetition_penalty),
          .top_k = choose(&SamplingDefaults::top_k)};
}

}  // namespace nibble
