// A server's certificate and key, as OpenSSL holds them.
#pragma once

#include <filesystem>
#include <memory>

#include "server/service/tls_identity.h"

struct ssl_ctx_st;

namespace nibble::http {

using TlsContext = std::shared_ptr<ssl_ctx_st>;

// For TLS 1.2 and later. Throws Error(kInvalidArgument), which says what is wrong with which part.
TlsContext MakeTlsContext(const TlsIdentity& identity);

// Reads the two files, which may be the same one, and checks that they can be served with.
TlsIdentity ReadTlsIdentity(const std::filesystem::path& certificate_file,
                            const std::filesystem::path& key_file);

}  // namespace nibble::http
