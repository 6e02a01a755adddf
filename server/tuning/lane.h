// A thread that works through the jobs of one status, one at a time and oldest first.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>

#include "server/tuning/records.h"
#include "server/tuning/workshop.h"

namespace nibble::tuning {

class Lane {
 public:
  // It moves the job on to another status, unless it is stopped. What it throws fails the job,
  // or pauses one that has saved work to lose.
  using Work = void (*)(const Workshop& workshop, const JobRecord& job,
                        const std::stop_token& stop);

  // `next`, if not null, is woken after each job, and must outlive this.
  Lane(const Workshop& workshop, JobStatus status, Work work, Lane* next);
  ~Lane();  // Stops, and waits for the work to end.

  // Call these after a change of status has been recorded.
  void Wake();
  void Interrupt(const std::string& job);

  // Takes no more jobs, and interrupts the present one. Does not wait.
  void Stop();

 private:
  void Loop();
  std::optional<JobRecord> Take();
  void Attempt(const JobRecord& job, const std::stop_token& stop);
  void Conclude(const std::string& id, const std::optional<JobFailure>& failure);
  bool Rest();

  const Workshop workshop_;
  const JobStatus status_;
  const Work work_;
  Lane* const next_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::string current_;
  std::stop_source interrupt_;
  std::thread thread_;  // Last, since it uses the rest.
};

}  // namespace nibble::tuning
