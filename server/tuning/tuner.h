// Fine-tuning without a wire format: files, jobs and tuned models, and the threads that run jobs.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "server/tuning/records.h"
#include "server/tuning/workshop.h"

namespace nibble {

constexpr int kMaxUnfinishedJobs = 100;
constexpr size_t kMaxMetadataPairs = 16;

// All methods may be called from any thread, and all but MetricsText wait for the disk. What one
// has changed is on the disk when it returns. Failures are thrown as Error.
class Tuner {
 public:
  // Serves the store's models, and takes up its unfinished jobs. `store` must outlive this.
  Tuner(tuning::Store& store, TunableModel model);
  ~Tuner();  // Stops, and waits until the running job is saved.

  // Has the running job saved and put back in the queue, and starts no other. Does not wait.
  void Stop();

  tuning::FileRecord AddFile(const std::string& filename, std::string_view content);
  tuning::FileRecord File(const std::string& id);
  tuning::Page<tuning::FileRecord> ListFiles(const tuning::PageQuery& query, tuning::FileKind kind);
  std::filesystem::path PathOf(const tuning::FileRecord& file) const;
  void DeleteFile(const std::string& id);

  // Checks all that needs no file to be read. An empty `model` is the served one.
  tuning::JobRecord CreateJob(tuning::JobRequest request);
  tuning::JobRecord Job(const std::string& id);
  tuning::Page<tuning::JobRecord> ListJobs(const tuning::PageQuery& query,
                                           const tuning::JobFilter& filter);
  tuning::JobRecord CancelJob(const std::string& id);
  tuning::JobRecord PauseJob(const std::string& id);
  tuning::JobRecord ResumeJob(const std::string& id);
  tuning::Page<tuning::EventRecord> ListEvents(const std::string& job,
                                               const tuning::PageQuery& query);
  tuning::Page<tuning::CheckpointRecord> ListCheckpoints(const std::string& job,
                                                         const tuning::PageQuery& query);

  void DeleteModel(const std::string& name);

  std::string MetricsText();  // In Prometheus's text format.

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
