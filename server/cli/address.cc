#include "server/cli/address.h"

#include <netdb.h>
#include <spdlog/fmt/fmt.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "engine/base/error.h"

namespace nibble {

void CheckCanListen(const std::string& host, int port, const std::string& flag) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* address = nullptr;
  const int lookup = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &address);
  if (lookup != 0) {
    throw Error(ErrorKind::kUnavailable,
                fmt::format("cannot listen on --host {}: {}", host, gai_strerror(lookup)));
  }
  const int probe = socket(address->ai_family, address->ai_socktype, address->ai_protocol);
  const int reuse = 1;  // As the servers do: a restart must not wait for old connections to lapse.
  const bool bound = probe >= 0 &&
                     setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof(reuse)) == 0 &&
                     bind(probe, address->ai_addr, address->ai_addrlen) == 0;
  const int cause = errno;
  if (probe >= 0) close(probe);
  freeaddrinfo(address);
  if (bound) return;
  throw Error(ErrorKind::kUnavailable,
              fmt::format("cannot listen on {}: {}; choose another {}", HostAndPort(host, port),
                          std::generic_category().message(cause),
                          cause == EADDRNOTAVAIL ? "--host" : flag));
}

std::string HostAndPort(const std::string& host, int port) {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

}  // namespace nibble
