#include "server/cli/tuning_display.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>

#include "server/cli/progress_line.h"
#include "server/cli/terminal.h"

namespace nibble {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";

double MeanLoss(std::span<const double> losses) {
  return std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
}

// ", 90 tokens/s, 2 min left"
std::string DescribePace(const nlohmann::json& metrics, int step, int num_steps) {
  const nlohmann::json rate = metrics.value("tokens_per_second", nlohmann::json());
  if (!rate.is_number() || rate.get<double>() <= 0) return "";
  std::string text = fmt::format(", {:.0f} tokens/s", rate.get<double>());
  if (step == num_steps) return text;
  const double tokens_left = metrics.value("trained_tokens", 0.0) / step * (num_steps - step);
  return text + ", " + ProgressLine::FormatTime(tokens_left / rate.get<double>()) + " left";
}

}  // namespace

TuningDisplay::~TuningDisplay() {
  if (line_open_) std::cerr << '\n';
}

void TuningDisplay::Show(const nlohmann::json& event) {
  if (event.value("type", "") == "metrics") return ShowStep(event.at("data"));
  const std::string level = event.value("level", "");
  // The job's error says the same, and ends the program.
  if (level != "error") Say((level == "warn" ? "warning: " : "") + event.value("message", ""));
}

void TuningDisplay::Say(const std::string& text) {
  std::cerr << (line_open_ ? kEraseLine : "") + Harmless(text) + "\n";
  line_open_ = false;
}

void TuningDisplay::ShowStep(const nlohmann::json& metrics) {
  const int step = metrics.at("step");
  const int num_steps = metrics.at("total_steps");
  losses_.push_back(metrics.at("train_loss"));
  const bool ends_twentieth = int64_t{20} * step % std::max(num_steps, 1) < 20;
  if (on_terminal_ || ends_twentieth || step == 1) {
    // One batch's loss jumps about, so this is the mean of the last few.
    const size_t count =
        on_terminal_ ? std::min<size_t>(losses_.size(), 5) : losses_.size() - num_printed_;
    num_printed_ = losses_.size();
    const std::string line = fmt::format(
        "step {}/{}{} loss {:.4f}{}", step, num_steps, on_terminal_ ? " " + Curve() : ":",
        MeanLoss(std::span(losses_).last(count)), DescribePace(metrics, step, num_steps));
    line_open_ = on_terminal_ && step < num_steps;
    std::cerr << (on_terminal_ ? kEraseLine : "") + line + (line_open_ ? "" : "\n");
  }
  if (metrics.contains("full_valid_loss")) {
    Say(fmt::format("step {}/{}: validation loss {:.4f}, {:.1f}% of tokens right", step, num_steps,
                    metrics.value("full_valid_loss", 0.0),
                    100 * metrics.value("full_valid_mean_token_accuracy", 0.0)));
  }
}

std::string TuningDisplay::Curve() const {
  constexpr const char* kBars[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const size_t width = std::min<size_t>(losses_.size(), 20);
  std::vector<double> means;
  for (size_t i = 0; i < width; ++i) {
    const size_t begin = i * losses_.size() / width;
    const size_t end = (i + 1) * losses_.size() / width;
    means.push_back(MeanLoss(std::span(losses_).subspan(begin, end - begin)));
  }
  const double peak = std::max(*std::max_element(means.begin(), means.end()), 1e-9);
  std::string curve;
  for (const double mean : means) {
    curve += kBars[static_cast<int>(std::clamp(8 * mean / peak, 0.0, 7.0))];
  }
  return curve;
}

}  // namespace nibble
