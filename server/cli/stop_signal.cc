#include "server/cli/stop_signal.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <system_error>

namespace nibble {
namespace {

std::atomic<int> stop_event = -1;  // An eventfd, since a handler may do little more than write.
std::atomic<bool> stop_signalled = false;

void OnStopSignal(int number) {
  if (stop_event < 0) _exit(0);
  if (stop_signalled.exchange(true)) _exit(128 + number);  // As a shell reports a signal.
  eventfd_write(stop_event, 1);
}

}  // namespace

void ExitOnStopSignal() {
  struct sigaction action = {};
  action.sa_handler = OnStopSignal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGINT, &action, nullptr);
}

void DeferStopSignal() {
  stop_event = eventfd(0, EFD_CLOEXEC);
  if (stop_event < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

bool WaitForStopSignal(std::chrono::milliseconds timeout) {
  pollfd event{.fd = stop_event, .events = POLLIN};
  return poll(&event, 1, static_cast<int>(timeout.count())) > 0;
}

}  // namespace nibble
