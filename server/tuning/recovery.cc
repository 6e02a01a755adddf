#include "server/tuning/recovery.h"

#include <spdlog/spdlog.h>

#include "server/service/adapter_registry.h"
#include "server/tuning/store.h"

namespace nibble::tuning {
namespace {

// A job that kills the server, as by exhausting its memory, must not do so for ever.
constexpr int kMaxInterruptions = 10;

void WarnOfJob(Store& store, const JobRecord& job, const std::string& message) {
  store.AddMessage(job.id, message, "warn");
  spdlog::warn("{}: {}", job.id, message);
}

void RecoverJob(const Workshop& workshop, bool was_at_work, JobRecord& job) {
  Store& store = workshop.store;
  if (was_at_work) ++job.interruptions;
  if (job.status == JobStatus::kRunning) job.status = JobStatus::kQueued;
  const int rank = job.request.choices.lora_rank.value_or(0);
  if (job.base != workshop.model.fingerprint) {
    WarnOfJob(store, job, "The job waits for a server with the weights of " + job.request.model);
  } else if (rank > workshop.model.adapters.max_rank()) {
    job.status = JobStatus::kPaused;
    WarnOfJob(store, job, fmt::format("The job is paused: it needs --max-lora-rank {}", rank));
  } else if (job.interruptions >= kMaxInterruptions) {
    job.status = JobStatus::kPaused;
    WarnOfJob(store, job,
              fmt::format("The job is paused: the server has ended {} times without getting it any "
                          "further. Resume it to try again",
                          job.interruptions));
  }
}

}  // namespace

void RecoverJobs(const Workshop& workshop) {
  bool met_validating = false;  // Only the oldest of those was being read.
  for (const JobRecord& found : workshop.store.UnfinishedJobs()) {
    if (found.status == JobStatus::kPaused) continue;
    const bool validating =
        found.status == JobStatus::kValidating && found.base == workshop.model.fingerprint;
    const bool was_at_work = found.status == JobStatus::kRunning || (validating && !met_validating);
    met_validating |= validating;
    workshop.store.ChangeJob(found.id,
                             [&](JobRecord& job) { RecoverJob(workshop, was_at_work, job); });
  }
}

}  // namespace nibble::tuning
