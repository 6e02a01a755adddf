#include "server/tuning/schema.h"

#include <spdlog/fmt/fmt.h>

#include <iterator>

#include "engine/base/error.h"

namespace nibble::tuning {
namespace {

constexpr int64_t kApplicationId = 0x6E69626C;  // "nibl"

// Entry i takes the database from format i to format i + 1. Never change one: add another.
//
// `seq` orders a list. A deleted file or checkpoint keeps its row, so that a client which deletes
// what it lists can still ask for the next page.
constexpr const char* kMigrations[] = {R"(
  CREATE TABLE files (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, created_at INTEGER NOT NULL,
    filename TEXT NOT NULL, bytes INTEGER NOT NULL, checkpoint TEXT NOT NULL,
    deleted INTEGER NOT NULL DEFAULT 0);
  CREATE INDEX files_by_checkpoint ON files (checkpoint);

  CREATE TABLE jobs (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, created_at INTEGER NOT NULL,
    base TEXT NOT NULL, model TEXT NOT NULL, training_file TEXT NOT NULL,
    validation_file TEXT NOT NULL, suffix TEXT NOT NULL, seed INTEGER NOT NULL,
    optimizer TEXT NOT NULL, recompute INTEGER NOT NULL, n_epochs INTEGER, batch_size INTEGER,
    learning_rate REAL, learning_rate_multiplier REAL, lora_rank INTEGER, lora_alpha REAL,
    max_length INTEGER, checkpoint_steps INTEGER, status TEXT, step INTEGER, total_steps INTEGER,
    trained_tokens INTEGER, interruptions INTEGER, estimated_finish INTEGER, finished_at INTEGER,
    error_code TEXT, error_message TEXT, error_param TEXT, fine_tuned_model TEXT);
  CREATE INDEX jobs_by_status ON jobs (status);

  CREATE TABLE metadata (
    job TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (job, key))
    WITHOUT ROWID;

  CREATE TABLE events (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, created_at INTEGER NOT NULL,
    job TEXT NOT NULL, level TEXT NOT NULL, message TEXT NOT NULL, step INTEGER,
    data TEXT NOT NULL, UNIQUE (job, step));
  CREATE INDEX events_by_job ON events (job);

  CREATE TABLE checkpoints (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, created_at INTEGER NOT NULL,
    job TEXT NOT NULL, step INTEGER NOT NULL, model TEXT NOT NULL, bytes INTEGER NOT NULL,
    metrics TEXT NOT NULL, deleted INTEGER NOT NULL DEFAULT 0, UNIQUE (job, step));
)"};

constexpr int64_t kStateFormat = std::ssize(kMigrations);

[[noreturn]] void RefuseDatabase(const StateFolder& folder, const std::string& complaint) {
  throw Error(ErrorKind::kInvalidArgument, folder.database().string() + " " + complaint);
}

int64_t FormatOf(Database& database, const StateFolder& folder) {
  const bool is_empty = database.Number("SELECT count(*) FROM sqlite_master") == 0;
  const int64_t format = database.Number("PRAGMA user_version").value_or(0);
  if (format > kStateFormat) {
    RefuseDatabase(folder, fmt::format("has format {}, but this release reads up to {}; upgrade "
                                       "nibble, or name another --state-dir",
                                       format, kStateFormat));
  }
  if (!is_empty) {
    if (format > 0 && database.Number("PRAGMA application_id") == kApplicationId) return format;
    RefuseDatabase(folder, "is not a database of nibble; name another --state-dir");
  }
  // With new records, all of those files would count as leftovers.
  if (folder.HoldsAnything()) {
    RefuseDatabase(folder,
                   "is missing or empty, but there are files beside it; restore it, or name "
                   "another --state-dir");
  }
  return 0;
}

}  // namespace

Database OpenDatabase(const StateFolder& folder) {
  Database database(folder.database());
  int64_t format = FormatOf(database, folder);
  // A journal that keeps its blocks lets a failure or a deletion be recorded on a full disk, and
  // unlike a write-ahead log it works on network file systems.
  database.RunScript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL");
  for (; format < kStateFormat; ++format) {
    database.Transact([&] {
      database.RunScript(kMigrations[format]);
      database.RunScript(fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}",
                                     kApplicationId, format + 1));
    });
  }
  return database;
}

}  // namespace nibble::tuning
