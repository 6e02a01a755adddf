// Shows the events of a fine-tuning job on standard error.
#pragma once

#include <unistd.h>

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace nibble {

// Messages and validations get a line each. On a terminal, the steps are one line that is redrawn,
// with the loss's curve; elsewhere there is a line for every twentieth of them.
class TuningDisplay {
 public:
  TuningDisplay() = default;
  TuningDisplay(const TuningDisplay&) = delete;
  TuningDisplay& operator=(const TuningDisplay&) = delete;
  ~TuningDisplay();

  void Show(const nlohmann::json& event);
  void Say(const std::string& text);

 private:
  void ShowStep(const nlohmann::json& metrics);
  std::string Curve() const;

  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool line_open_ = false;
  std::vector<double> losses_;
  size_t num_printed_ = 0;  // Of losses_.
};

}  // namespace nibble
