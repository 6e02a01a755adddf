// What fine-tuning keeps: files, jobs, their events and their checkpoints. Times are Unix times.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/training/hyperparameters.h"

namespace nibble::tuning {

struct FileRecord {
  std::string id;
  int64_t created_at = 0;
  std::string filename;  // Of an upload, whatever its client said: text, and never a path.
  int64_t bytes = 0;
  std::string checkpoint;  // The id of the one that a result lies in. Empty for an upload.
};

enum class JobStatus { kValidating, kQueued, kRunning, kPaused, kSucceeded, kFailed, kCancelled };

// In the order of JobStatus, as the API, the database and the metrics spell them.
constexpr std::array<std::string_view, 7> kStatusNames = {
    "validating_files", "queued", "running", "paused", "succeeded", "failed", "cancelled"};

inline std::string_view NameOf(JobStatus status) { return kStatusNames[static_cast<int>(status)]; }
inline bool IsFinished(JobStatus status) { return status >= JobStatus::kSucceeded; }

inline std::string_view NameOf(Optimizer optimizer) {
  return optimizer == Optimizer::kQpola ? "qpola" : "adamw";
}

using Metadata = std::map<std::string, std::string>;

// What a user asks for. Validation settles whatever was left to "auto".
struct JobRequest {
  std::string model;
  std::string training_file;
  std::string validation_file;  // May be empty.
  std::string suffix;
  Metadata metadata;
  HyperparameterChoices choices;
  std::optional<int> max_length;
  std::optional<int> checkpoint_steps;  // Unset leaves it to the clock.
  bool recompute = false;
};

struct JobFailure {
  std::string code;
  std::string message;
  std::string field;
};

struct JobRecord {
  std::string id;
  int64_t created_at = 0;
  JobRequest request;
  std::string base;  // The fingerprint of the weights that it trains on.

  JobStatus status = JobStatus::kValidating;
  int step = 0;         // The last that has its metrics event.
  int total_steps = 0;  // 0 until it is validated.
  int64_t trained_tokens = 0;
  int interruptions = 0;  // How often the server has died under it since its last new step.
  std::optional<int64_t> estimated_finish;
  std::optional<int64_t> finished_at;
  JobFailure failure;
  std::string tuned_model;                // Once it has succeeded.
  std::vector<std::string> result_files;  // Until that model is deleted.
};

struct EventRecord {
  std::string id;
  int64_t created_at = 0;
  std::string level = "info";  // Or "warn", or "error".
  std::string message;
  std::optional<int> step;  // Set in a metrics event, which has `data`.
  std::string data;         // A JSON object of numbers.
};

// An adapter as it was after a step: a PEFT folder that is served under `model`.
struct CheckpointRecord {
  std::string id;
  int64_t created_at = 0;
  std::string job;
  int step = 0;
  std::string model;
  int64_t bytes = 0;
  std::string metrics;  // The `data` of that step's event.
};

struct PageQuery {
  std::string after;  // An id, which may have been deleted since. Empty starts at the first.
  int limit = 20;
  bool oldest_first = false;
};

template <typename Record>
struct Page {
  std::vector<Record> records;
  bool has_more = false;
};

enum class FileKind { kAny, kUpload, kResult, kNone };

struct JobFilter {
  Metadata metadata;  // A job must have all of these.
  bool without_metadata = false;
};

}  // namespace nibble::tuning
