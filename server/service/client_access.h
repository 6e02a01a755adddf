// How one of our own clients gets into a server.
#pragma once

#include <string>

namespace nibble {

struct ClientAccess {
  std::string api_key;  // Not sent if it is empty.
  bool tls = false;     // For gRPC; a URL has its scheme.
  std::string ca_file;  // Certificates to trust in place of the system's. It implies `tls`.
};

}  // namespace nibble
