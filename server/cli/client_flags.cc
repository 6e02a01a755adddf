#include "server/cli/client_flags.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "server/cli/common_flags.h"

namespace nibble {
namespace {

constexpr const char* kClientKeyVariable = "NIBBLE_API_KEY";

// The variable may be a server's, and so list several keys.
std::string FirstKeyIfListed(const std::string& key) {
  const char* const listed = std::getenv(kClientKeyVariable);
  return listed != nullptr && key == listed ? FirstKeyOf(key) : key;
}

}  // namespace

std::string FirstKeyOf(const std::string& list) {
  return CLI::detail::trim_copy(list.substr(0, list.find(',')));
}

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
  AddFileFlag(command, "--ca-file", access.ca_file,
              "Trust these certificates in place of the system's; implies --tls");
}

}  // namespace nibble
