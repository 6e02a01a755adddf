#include "server/tuning/lane.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <ctime>
#include <utility>

#include "engine/base/error.h"
#include "engine/engine.h"
#include "server/tuning/store.h"

namespace nibble::tuning {
namespace {

constexpr std::chrono::seconds kRetryInterval{2};

JobFailure FailureOf(const std::exception& exception) {
  const auto* error = dynamic_cast<const Error*>(&exception);
  if (error == nullptr || error->kind() != ErrorKind::kInvalidArgument) {
    return {"server_error", exception.what()};
  }
  const std::string& field = error->field();
  return {field.empty() ? "invalid_request" : "invalid_" + field, error->what(), field};
}

// Why a running job is to be paused, and not failed or run again.
std::optional<std::string> WhyPause(const Workshop& workshop, const std::string& job,
                                    const std::optional<JobFailure>& failure) {
  // The server is about to end. If this job was the cause, it must not end the next one too.
  if (const auto fault = workshop.model.engine.stats().failure) {
    return "the engine failed: " + *fault;
  }
  // Saved work is given up only if it diverged. Memory, a disk or a template can be put right.
  const bool is_saved = workshop.store.folder().SizeOf(Shelf::kTrainers, job) > 0;
  if (failure && is_saved && failure->field != "learning_rate") return failure->message;
  return std::nullopt;
}

}  // namespace

Lane::Lane(const Workshop& workshop, JobStatus status, Work work, Lane* next)
    : workshop_(workshop), status_(status), work_(work), next_(next), thread_([this] { Loop(); }) {}

Lane::~Lane() {
  Stop();
  thread_.join();
}

void Lane::Wake() {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void Lane::Interrupt(const std::string& job) {
  const std::lock_guard lock(mutex_);
  if (current_ == job) interrupt_.request_stop();
}

void Lane::Stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  interrupt_.request_stop();
  changed_.notify_all();
}

void Lane::Loop() {
  do {
    try {
      while (const std::optional<JobRecord> job = Take()) {
        Attempt(*job, interrupt_.get_token());
        if (next_ != nullptr) next_->Wake();
      }
    } catch (const std::exception& error) {
      spdlog::error("fine-tuning: {}", error.what());
    }
  } while (Rest());
}

// Gives nothing only when it is time to stop. The store is read under the lock, so a change of
// status either is seen here or is followed by a Wake or an Interrupt that comes after.
std::optional<JobRecord> Lane::Take() {
  std::unique_lock lock(mutex_);
  for (; !stopping_; changed_.wait(lock)) {
    if (workshop_.model.engine.stats().failure) continue;
    for (JobRecord& job : workshop_.store.UnfinishedJobs()) {
      if (job.status != status_ || job.base != workshop_.model.fingerprint) continue;
      current_ = job.id;
      interrupt_ = {};
      return std::move(job);
    }
  }
  return std::nullopt;
}

void Lane::Attempt(const JobRecord& job, const std::stop_token& stop) {
  std::optional<JobFailure> failure;
  try {
    work_(workshop_, job, stop);
  } catch (const std::exception& error) {
    if (!stop.stop_requested()) failure = FailureOf(error);
    // Any other message may quote the training data.
    if (FailureOf(error).code == "server_error") spdlog::warn("{}: {}", job.id, error.what());
  }
  // If the disk is too full to take even that, it is told again until there is room.
  do {
    try {
      return Conclude(job.id, failure);
    } catch (const Error& error) {
      spdlog::error("{}: {}", job.id, error.what());
    }
  } while (Rest());
}

void Lane::Conclude(const std::string& id, const std::optional<JobFailure>& failure) {
  Store& store = workshop_.store;
  const std::optional<std::string> obstacle = WhyPause(workshop_, id, failure);
  const JobRecord concluded = store.ChangeJob(id, [&](JobRecord& job) {
    if (obstacle && job.status == JobStatus::kRunning) {
      job.status = JobStatus::kPaused;
      store.AddMessage(id, "The job is paused, and can be resumed: " + *obstacle, "warn");
      spdlog::warn("{} is paused; its events say why", id);
    } else if (failure && !IsFinished(job.status)) {
      job.status = JobStatus::kFailed;
      job.failure = *failure;
      job.finished_at = std::time(nullptr);
      store.AddMessage(id, "The job failed: " + failure->message, "error");
    }
    // A job that has just been validated may already be running in the other lane.
    if (job.status == JobStatus::kRunning && status_ == JobStatus::kQueued) job.status = status_;
  });
  if (!IsFinished(concluded.status)) return;
  store.folder().Remove(Shelf::kTrainers, id);
  if (concluded.status == JobStatus::kFailed) {
    spdlog::warn("{} failed: {}", id, concluded.failure.code);
  }
}

// Returns whether to go on.
bool Lane::Rest() {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, kRetryInterval, [this] { return stopping_; });
}

}  // namespace nibble::tuning
