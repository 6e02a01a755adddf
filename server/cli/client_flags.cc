#include "server/cli/client_flags.h"

#include <algorithm>
#include <cstdlib>
#include <string>

namespace nibble {
namespace {

constexpr const char* kClientKeyVariable = "NIBBLE_API_KEY";

// The variable may be a server's, and so list several keys.
std::string FirstKeyIfListed(const std::string& key) {
  const char* const listed = std::getenv(kClientKeyVariable);
  if (listed == nullptr || key != listed) return key;
  return CLI::detail::trim_copy(key.substr(0, key.find(',')));
}

}  // namespace

std::string CheckClientKey(const std::string& key) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~'; };
  return std::all_of(key.begin(), key.end(), is_plain) ? "" : "must be printable ASCII";
}

void AddClientFlags(CLI::App& command, ClientAccess& access) {
  command.add_option("--api-key", access.api_key, "The server's key")
      ->envname(kClientKeyVariable)
      ->transform(FirstKeyIfListed)
      ->check(CheckClientKey);
  command.add_flag("--tls", access.tls, "Speak gRPC over TLS");
  command
      .add_option("--ca-file", access.ca_file,
                  "Trust these certificates in place of the system's; implies --tls")
      ->check(CLI::Validator(CLI::ExistingFile).description(""))
      ->type_name("FILE");
}

}  // namespace nibble
