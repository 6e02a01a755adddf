#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <string>

#include "engine/checkpoint/hub/hub.h"

namespace nibble {
namespace {

// The value of the first of these variables that is set and not empty.
std::string FirstVariable(std::initializer_list<const char*> names, std::string otherwise = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

std::filesystem::path PathVariable(std::initializer_list<const char*> names,
                                   const std::filesystem::path& otherwise) {
  const std::string value = FirstVariable(names, otherwise);
  return value.starts_with("~/") ? FirstVariable({"HOME"}, ".") + value.substr(1) : value;
}

std::chrono::seconds TimeoutVariable(const char* name, std::chrono::seconds otherwise) {
  constexpr long kDay = 24 * 60 * 60;  // libcurl refuses very long timeouts.
  const long seconds = std::strtol(FirstVariable({name}).c_str(), nullptr, 10);
  return seconds > 0 ? std::chrono::seconds(std::min(seconds, kDay)) : otherwise;
}

bool MeansTrue(std::string value) {
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

// A token is printable ASCII, so this drops the line end or byte order mark that an editor added,
// and nothing can break out of the header that carries it.
std::string FindHubToken(const std::filesystem::path& home) {
  std::string token = FirstVariable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    std::ifstream file(PathVariable({"HF_TOKEN_PATH"}, home / "token"));
    std::getline(file, token, '\0');
  }
  std::erase_if(token, [](uint8_t byte) { return byte <= ' ' || byte > '~'; });
  return token;
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  const std::filesystem::path home =
      PathVariable({"HF_HOME"}, PathVariable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  HubOptions options;
  options.endpoint = FirstVariable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (options.endpoint.ends_with('/')) options.endpoint.pop_back();
  options.cache = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  options.token = FindHubToken(home);
  options.ca_bundle = FirstVariable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  options.ca_folder = FirstVariable({"SSL_CERT_DIR"});
  options.offline = MeansTrue(FirstVariable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.metadata_timeout = TimeoutVariable("HF_HUB_ETAG_TIMEOUT", options.metadata_timeout);
  options.stall_timeout = TimeoutVariable("HF_HUB_DOWNLOAD_TIMEOUT", options.stall_timeout);
  return options;
}

}  // namespace nibble
