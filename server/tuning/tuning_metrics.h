// The Prometheus metrics of fine-tuning. Every series exists from the start: no job can add one.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace nibble::tuning {

class Store;

// All methods may be called from any thread, and none waits for the disk.
class TuningMetrics {
 public:
  explicit TuningMetrics(const std::string& model_name);
  ~TuningMetrics();

  void ObserveStep(int64_t tokens, double loss);
  std::string Render(const Store& store);

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace nibble::tuning
