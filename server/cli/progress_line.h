// Shows on standard error how far a long piece of work is.
#pragma once

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <string>
#include <utility>

namespace nibble {

// On a terminal it is one line that is redrawn. Elsewhere it is a line for every tenth.
class ProgressLine {
 public:
  explicit ProgressLine(std::string activity) : activity_(std::move(activity)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (line_open_) std::cerr << '\n';
  }

  void Show(double share_done) {
    const int percent = static_cast<int>(100 * share_done);
    if (percent < next_percent_) return;
    next_percent_ = on_terminal_ ? percent + 1 : (percent / 10 + 1) * 10;
    line_open_ = on_terminal_ && percent < 100;
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    std::string line = fmt::format("{}: {:3}% in {}", activity_, percent, FormatTime(seconds));
    if (percent > 0 && percent < 100) {
      line += ", about " + FormatTime(seconds / share_done - seconds) + " left";
    }
    std::cerr << (on_terminal_ ? "\r\x1b[K" : "") + line + (line_open_ ? "" : "\n");
  }

  static std::string FormatTime(double seconds) {
    return seconds < 100 ? fmt::format("{:.0f} s", seconds)
                         : fmt::format("{:.0f} min", seconds / 60);
  }

 private:
  using Clock = std::chrono::steady_clock;

  const std::string activity_;
  const Clock::time_point start_ = Clock::now();
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool line_open_ = false;
  int next_percent_ = 0;
};

}  // namespace nibble
