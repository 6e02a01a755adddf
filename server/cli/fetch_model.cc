#include "server/cli/fetch_model.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <iostream>

#include "engine/checkpoint/hub/hub.h"

namespace nibble {
namespace {

// On a terminal a file has one line that is redrawn. Elsewhere it has a line for every tenth.
class ProgressBar {
 public:
  explicit ProgressBar(LogFormat log_format)
      : to_log_(log_format == LogFormat::kJson),
        on_terminal_(!to_log_ && isatty(STDERR_FILENO) != 0) {}
  ~ProgressBar() {
    if (line_open_) std::cerr << '\n';
  }

  void Show(const DownloadProgress& progress) {
    constexpr int kWidth = 20;
    const bool whole = progress.done_bytes >= progress.total_bytes;
    const int percent = whole ? 100 : 100 * progress.done_bytes / progress.total_bytes;
    if (!on_terminal_ && percent < next_percent_) return;
    next_percent_ = whole ? 0 : (percent / 10 + 1) * 10;
    line_open_ = on_terminal_ && !whole;
    const double megabytes = static_cast<double>(progress.total_bytes) / 1e6;
    if (to_log_) {
      spdlog::info("downloading {}: {}% of {:.1f} MB", progress.file, percent, megabytes);
      return;
    }
    std::cerr << fmt::format("{}[{:<{}}] {:3}% of {:.1f} MB  {}{}", on_terminal_ ? "\r" : "",
                             std::string(percent * kWidth / 100, '#'), kWidth, percent, megabytes,
                             progress.file, line_open_ ? "" : "\n");
  }

 private:
  const bool to_log_;
  const bool on_terminal_;
  bool line_open_ = false;
  int next_percent_ = 0;
};

}  // namespace

std::filesystem::path FetchModel(const std::string& model, const std::string& revision,
                                 LogFormat log_format) {
  ProgressBar bar(log_format);
  return ResolveModel(model, revision, HubOptions::FromEnvironment(),
                      [&](const DownloadProgress& progress) { bar.Show(progress); });
}

std::filesystem::path FetchAdapter(const std::string& adapter, LogFormat log_format) {
  ProgressBar bar(log_format);
  return ResolveAdapter(adapter, HubOptions::FromEnvironment(),
                        [&](const DownloadProgress& progress) { bar.Show(progress); });
}

}  // namespace nibble
