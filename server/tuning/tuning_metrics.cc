#include "server/tuning/tuning_metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "server/tuning/store.h"

namespace nibble::tuning {

struct TuningMetrics::Series {
  explicit Series(const std::string& model_name) : labels{{"model_name", model_name}} {}

  template <typename Metric>
  prometheus::Family<Metric>& Family(prometheus::detail::Builder<Metric> builder, const char* name,
                                     const char* help) {
    builder.Name(std::string("nibble_fine_tuning_") + name).Help(help).Labels(labels);
    return builder.Register(registry);
  }
  prometheus::Counter& AddCounter(const char* name, const char* help) {
    return Family(prometheus::BuildCounter(), name, help).Add({});
  }
  prometheus::Gauge& AddGauge(const char* name, const char* help) {
    return Family(prometheus::BuildGauge(), name, help).Add({});
  }

  const prometheus::Labels labels;
  prometheus::Registry registry;
  prometheus::Family<prometheus::Gauge>& jobs =
      Family(prometheus::BuildGauge(), "jobs", "Jobs in the state folder, by status.");
  prometheus::Counter& tokens = AddCounter("tokens_total", "Tokens trained on.");
  prometheus::Counter& steps = AddCounter("steps_total", "Optimizer steps.");
  prometheus::Gauge& loss = AddGauge("loss", "The training loss of the last step.");
  prometheus::Gauge& bytes = AddGauge("storage_bytes", "Uploads, models and trainers' states.");
  prometheus::Gauge& max_bytes = AddGauge("storage_limit_bytes", "What may be stored.");
};

TuningMetrics::TuningMetrics(const std::string& model_name)
    : series_(std::make_unique<Series>(model_name)) {}

TuningMetrics::~TuningMetrics() = default;

void TuningMetrics::ObserveStep(int64_t tokens, double loss) {
  series_->tokens.Increment(static_cast<double>(tokens));
  series_->steps.Increment();
  series_->loss.Set(loss);
}

std::string TuningMetrics::Render(const Store& store) {
  const StoreTotals totals = store.totals();
  for (size_t i = 0; i < kStatusNames.size(); ++i) {
    const prometheus::Labels status = {{"status", std::string(kStatusNames[i])}};
    series_->jobs.Add(status).Set(static_cast<double>(totals.num_jobs[i]));
  }
  series_->bytes.Set(static_cast<double>(totals.bytes));
  series_->max_bytes.Set(static_cast<double>(store.max_bytes()));
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace nibble::tuning
