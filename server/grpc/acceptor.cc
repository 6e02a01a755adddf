#include "server/grpc/acceptor.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "engine/base/error.h"

namespace nibble {
namespace {

// A recount is a system call for each connection, so a flood of new ones must not cause one each.
constexpr std::chrono::milliseconds kRecountInterval{100};
constexpr std::chrono::milliseconds kPauseAfterFailedAccept{50};

void SetSocketOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof(value));
}

// 0 if the descriptor is closed, or is no TCP socket.
int LocalPortOf(int descriptor) {
  sockaddr_in6 address = {};  // An IPv4 address is shorter, and has its port at the same place.
  static_assert(offsetof(sockaddr_in6, sin6_port) == offsetof(sockaddr_in, sin_port));
  socklen_t size = sizeof(address);
  if (getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size) != 0) return 0;
  const bool is_tcp = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  return is_tcp ? ntohs(address.sin6_port) : 0;
}

bool BindAndListen(int listener, const addrinfo& address) {
  // A restart must not wait for old connections to lapse.
  SetSocketOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ai_family == AF_INET6) SetSocketOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return bind(listener, address.ai_addr, address.ai_addrlen) == 0 &&
         listen(listener, SOMAXCONN) == 0;
}

// Appends a listening socket for each address of `host` that can be had. A `port` of 0 becomes the
// one that the first is given. Returns why the last failure happened.
std::string ListenOn(const std::string& host, int& port, std::vector<pollfd>& listeners) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* addresses = nullptr;
  if (const int fault = getaddrinfo(host.c_str(), "0", &hints, &addresses)) {
    return gai_strerror(fault);
  }
  std::string failure;
  for (const addrinfo* each = addresses; each != nullptr; each = each->ai_next) {
    reinterpret_cast<sockaddr_in*>(each->ai_addr)->sin_port = htons(port);
    const int listener = socket(each->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener >= 0 && BindAndListen(listener, *each)) {
      port = LocalPortOf(listener);
      listeners.push_back({.fd = listener, .events = POLLIN});
    } else {
      failure = std::generic_category().message(errno);
      if (listener >= 0) close(listener);
    }
  }
  freeaddrinfo(addresses);
  return failure;
}

}  // namespace

Acceptor::Acceptor(const std::string& host, int port, size_t max_connections)
    : max_connections_(max_connections), port_(port) {
  const int stop_event = eventfd(0, EFD_CLOEXEC);
  if (stop_event < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  // As with any gRPC server, either wildcard means both IPv6 and IPv4, where there are both.
  const bool is_wildcard = host == "0.0.0.0" || host == "::";
  std::string failure = ListenOn(is_wildcard ? "::" : host, port_, watched_);
  if (is_wildcard && watched_.empty()) failure = ListenOn("0.0.0.0", port_, watched_);
  if (watched_.empty()) {
    close(stop_event);
    throw Error(ErrorKind::kUnavailable, "cannot listen for gRPC on " + host + " port " +
                                             std::to_string(port) + ": " + failure +
                                             "; choose another --host or --grpc-port");
  }
  watched_.push_back({.fd = stop_event, .events = POLLIN});
}

Acceptor::~Acceptor() { Stop(); }

void Acceptor::Start(Handlers handlers) {
  thread_ = std::thread([this, handlers = std::move(handlers)] { Run(handlers); });
}

void Acceptor::Stop() {
  if (thread_.joinable()) {
    eventfd_write(watched_.back().fd, 1);
    thread_.join();
  }
  for (const pollfd& each : std::exchange(watched_, {})) close(each.fd);
}

void Acceptor::Run(const Handlers& handlers) {
  std::vector<pollfd> events = watched_;
  while (true) {
    if (poll(events.data(), events.size(), -1) < 0) continue;
    if (events.back().revents != 0) return;
    for (const pollfd& event : events) {
      if (event.revents != 0) Accept(event.fd, handlers);
    }
  }
}

void Acceptor::Accept(int listener, const Handlers& handlers) {
  const int connection = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    // Most likely out of descriptors, which only the end of another connection can mend.
    if (errno != EAGAIN) std::this_thread::sleep_for(kPauseAfterFailedAccept);
    return;
  }
  adopted_.erase(connection);
  if (!HasRoom()) {
    handlers.note_refusal();
    close(connection);
    return;
  }
  SetSocketOption(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  adopted_.insert(connection);
  handlers.adopt(listener, connection);
}

// gRPC does not tell when it closes a connection. Its descriptor is then invalid, or that of
// something with another port, or of a later connection of ours, which the set holds once.
bool Acceptor::HasRoom() {
  const auto now = std::chrono::steady_clock::now();
  if (adopted_.size() >= max_connections_ && now >= next_recount_) {
    std::erase_if(adopted_, [this](int descriptor) { return LocalPortOf(descriptor) != port_; });
    next_recount_ = now + kRecountInterval;
  }
  return adopted_.size() < max_connections_;
}

}  // namespace nibble
