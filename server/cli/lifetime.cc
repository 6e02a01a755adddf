#include "server/cli/lifetime.h"

#include <spdlog/spdlog.h>

#include <cstdlib>
#include <string>
#include <thread>

#include "server/cli/stop_signal.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kFailureCheckInterval{250};
// The requests have failed already. This is only for writing that to their clients.
constexpr std::chrono::seconds kFailureGrace{2};

// No destructor runs: they would wait for a device, or a thread, that may never answer.
[[noreturn]] void ExitWithoutTeardown(const std::string& reason) {
  spdlog::critical("{}", reason);
  spdlog::default_logger()->flush();
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

void ServeUntilStopped(Service& service, const Engine& engine, Tuner* tuner,
                       const ShutdownTimes& times) {
  const auto has_failed = [&engine] { return engine.stats().failure.has_value(); };
  while (!has_failed() && !WaitForStopSignal(kFailureCheckInterval)) continue;
  service.Withdraw();
  if (tuner != nullptr) tuner->Stop();
  if (!has_failed()) {
    spdlog::info(
        "stopping: new requests are taken for {} s more, and open ones then have {} s to finish; a "
        "second signal ends them now",
        times.delay.count(), times.grace.count());
  }
  const auto last_call = std::chrono::steady_clock::now() + times.delay;
  while (!has_failed() && std::chrono::steady_clock::now() < last_call) {
    std::this_thread::sleep_for(kFailureCheckInterval);
  }
  const int num_cut = service.Drain(has_failed() ? kFailureGrace : times.grace);
  if (num_cut > 0) spdlog::warn("requests cut short: {}", num_cut);
  if (const auto trouble = service.WhyNotAlive()) ExitWithoutTeardown(*trouble);
}

}  // namespace nibble
