// The addresses that a server listens on.
#pragma once

#include <string>

namespace nibble {

// Binds the address and lets it go, so that a taken port is reported before a model is downloaded
// and loaded. Throws Error(kUnavailable), which suggests `flag`.
void CheckCanListen(const std::string& host, int port, const std::string& flag);

// "host:port", with brackets around an IPv6 address.
std::string HostAndPort(const std::string& host, int port);

}  // namespace nibble
