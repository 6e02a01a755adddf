// Reads and writes the records of a state folder. It knows tables, and none of the rules of jobs.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/tuning/database.h"
#include "server/tuning/records.h"
#include "server/tuning/state_folder.h"

namespace nibble::tuning {

struct StoreTotals {
  std::array<int64_t, kStatusNames.size()> num_jobs = {};  // By status.
  int64_t bytes = 0;                                       // Of all but the database.
};

// All methods may be called from any thread. Those that write are called inside Transact.
class Store {
 public:
  // Takes the folder, and removes what a crash has left in it.
  Store(const std::filesystem::path& root, int64_t max_bytes);

  const StateFolder& folder() const { return folder_; }
  int64_t max_bytes() const { return max_bytes_; }
  // As of the last transaction. It alone never waits for the disk.
  StoreTotals totals() const;
  // Throws Error(kInvalidArgument) if `bytes` more, for `what`, would pass the limit.
  void RequireRoom(int64_t bytes, const std::string& what) const;

  // No other thread sees or changes anything meanwhile. See Database::Transact.
  void Transact(const std::function<void()>& change);
  // A transaction in which `change` is given the job as it is now, and its result is kept.
  JobRecord ChangeJob(const std::string& id, const std::function<void(JobRecord&)>& change);

  void AddFile(const FileRecord& file);
  void DeleteFile(const std::string& id);
  std::optional<FileRecord> FindFile(const std::string& id);
  Page<FileRecord> ListFiles(const PageQuery& query, FileKind kind);
  std::filesystem::path PathOf(const FileRecord& file) const;

  void AddJob(const JobRecord& job);
  JobRecord Job(const std::string& id);  // Throws Error(kNotFound).
  Page<JobRecord> ListJobs(const PageQuery& query, const JobFilter& filter);
  std::vector<JobRecord> UnfinishedJobs();  // Oldest first.

  void AddEvent(const std::string& job, const EventRecord& event);  // It is given its id here.
  void AddMessage(const std::string& job, const std::string& message, const char* level = "info");
  Page<EventRecord> ListEvents(const std::string& job, const PageQuery& query);

  void AddCheckpoint(const CheckpointRecord& checkpoint);  // It is given its metrics here.
  void DeleteCheckpoint(const std::string& id);            // And the result files in it.
  bool HadCheckpoint(const std::string& job, int step);    // Also if it was deleted.
  std::optional<CheckpointRecord> FindCheckpoint(const std::string& model);
  // Of every job, if `job` is empty.
  Page<CheckpointRecord> ListCheckpoints(const std::string& job, const PageQuery& query);

 private:
  void WriteJob(const JobRecord& job);
  void ReadJobLists(JobRecord& job);
  StoreTotals CountTotals();

  const StateFolder folder_;
  const int64_t max_bytes_;
  std::recursive_mutex mutex_;
  Database database_;
  mutable std::mutex totals_mutex_;
  StoreTotals totals_;
};

inline const PageQuery kEveryRecord = {.limit = 1 << 30};

}  // namespace nibble::tuning
