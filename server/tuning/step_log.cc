#include "server/tuning/step_log.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <ctime>

#include "server/tuning/store.h"
#include "server/tuning/tuning_metrics.h"

namespace nibble::tuning {
namespace {

constexpr std::chrono::milliseconds kFlushInterval{500};

// `part` is "train", "valid" or "full_valid".
std::string ScoreMembers(const char* part, const TrainingScore& score) {
  return fmt::format(R"(,"{0}_loss":{1},"{0}_mean_token_accuracy":{2})", part, score.loss,
                     score.accuracy);
}

EventRecord MetricsEvent(const StepReport& report, double tokens_per_second) {
  std::string message = fmt::format("Step {}/{}: training loss={:.4f}", report.step,
                                    report.num_steps, report.training.loss);
  std::string data = fmt::format(
      R"({{"step":{},"total_steps":{},"epoch":{},"learning_rate":{},"trained_tokens":{},)"
      R"("tokens_per_second":{:.1f})",
      report.step, report.num_steps, report.epoch, report.learning_rate, report.trained_tokens,
      tokens_per_second);
  data += ScoreMembers("train", report.training);
  if (report.validation) {
    message += fmt::format(", validation loss={:.4f}", report.validation->loss);
    data += ScoreMembers("valid", *report.validation);
  }
  if (report.full_validation) {
    message += fmt::format(", full validation loss={:.4f}", report.full_validation->loss);
    data += ScoreMembers("full_valid", *report.full_validation);
  }
  return {.created_at = std::time(nullptr),
          .message = std::move(message),
          .step = report.step,
          .data = data + "}"};
}

}  // namespace

StepLog::StepLog(const Workshop& workshop, const JobRecord& job)
    : workshop_(workshop),
      job_(job.id),
      recorded_before_(job.step),
      last_{.trained_tokens = job.trained_tokens} {}

void StepLog::Add(const StepReport& report) {
  const Clock::time_point now = Clock::now();
  const double seconds = std::max(std::chrono::duration<double>(now - last_time_).count(), 1e-9);
  // Less than nothing, if a crash has taken the run back.
  const int64_t tokens = std::max<int64_t>(report.trained_tokens - last_.trained_tokens, 0);
  workshop_.metrics.ObserveStep(tokens, report.training.loss);
  last_ = report;
  last_time_ = now;
  ++num_steps_run_;
  if (report.step <= recorded_before_) return;
  pending_.push_back(MetricsEvent(report, static_cast<double>(tokens) / seconds));
  if (now >= next_flush_) Flush();
}

void StepLog::Flush() {
  if (pending_.empty()) return;
  const auto time_left = (last_time_ - start_) / num_steps_run_ * (last_.num_steps - last_.step);
  workshop_.store.ChangeJob(job_, [&](JobRecord& job) {
    if (IsFinished(job.status)) return;
    for (const EventRecord& event : pending_) workshop_.store.AddEvent(job_, event);
    job.step = last_.step;
    job.trained_tokens = last_.trained_tokens;
    job.interruptions = 0;
    job.estimated_finish =
        std::time(nullptr) + std::chrono::ceil<std::chrono::seconds>(time_left).count();
  });
  pending_.clear();
  next_flush_ = Clock::now() + kFlushInterval;
}

}  // namespace nibble::tuning
