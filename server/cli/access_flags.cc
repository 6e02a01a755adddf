#include "server/cli/access_flags.h"

#include <string>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "server/cli/common_flags.h"
#include "server/http/wire/tls.h"
#include "server/service/keys.h"

namespace nibble {
namespace {

void AddKeyFlag(CLI::App& command, const std::string& name, std::vector<std::string>& keys,
                const std::string& help) {
  command.add_option(name, keys, help + "; repeat for several")
      ->check(CheckNotEmpty)
      ->allow_extra_args(false)
      ->type_name("KEY");
}

void AddKeysOfFile(const std::string& path, std::vector<std::string>& keys) {
  if (path.empty()) return;
  for (std::string& key : ReadKeyFile(path)) keys.push_back(std::move(key));
}

}  // namespace

void AddAccessFlags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->group("Access");
  AccessFiles& files = flags.access_files;
  AddKeyFlag(command, "--api-key", flags.service.api_keys, "Require this key");
  AddFileFlag(command, "--api-key-file", files.api_keys, "More API keys, one a line");
  AddKeyFlag(command, "--admin-key", flags.service.admin_keys,
             "Require this key for adapters, files and jobs");
  AddFileFlag(command, "--admin-key-file", files.admin_keys, "More admin keys, one a line");
  AddFileFlag(command, "--ssl-certfile", files.certificate,
              "Speak TLS on both ports, with this certificate chain in PEM");
  AddFileFlag(command, "--ssl-keyfile", files.private_key,
              "Its private key, unless that is in the same file");
}

void ReadAccessFiles(ServeFlags& flags) {
  const AccessFiles& files = flags.access_files;
  if (files.certificate.empty() && !files.private_key.empty()) {
    throw CLI::ValidationError("--ssl-keyfile needs --ssl-certfile");
  }
  try {
    AddKeysOfFile(files.api_keys, flags.service.api_keys);
    AddKeysOfFile(files.admin_keys, flags.service.admin_keys);
    [[maybe_unused]] const KeyRing check(flags.service.api_keys, flags.service.admin_keys);
    if (files.certificate.empty()) return;
    flags.http.tls = http::ReadTlsIdentity(
        files.certificate, files.private_key.empty() ? files.certificate : files.private_key);
  } catch (const Error& error) {
    throw CLI::ValidationError(error.what());
  }
}

}  // namespace nibble
