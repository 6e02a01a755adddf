// What both transports need to speak TLS.
#pragma once

#include <string>

namespace nibble {

// Both in PEM. The chain begins with the server's own certificate.
struct TlsIdentity {
  std::string certificate_chain;
  std::string private_key;
};

}  // namespace nibble
