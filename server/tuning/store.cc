#include "server/tuning/store.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <ctime>
#include <limits>
#include <set>

#include "engine/base/error.h"
#include "server/service/random_id.h"
#include "server/service/validate.h"
#include "server/tuning/schema.h"

namespace nibble::tuning {
namespace {

constexpr char kUnfinished[] = "status IN ('validating_files', 'queued', 'running', 'paused')";

template <typename Record>
struct Table;

template <>
struct Table<FileRecord> {
  static constexpr const char* kName = "files";
  static constexpr const char* kColumns = "id, created_at, filename, bytes, checkpoint";

  static void Read(const Rows& row, FileRecord& file) {
    row.Read(file.id, file.created_at, file.filename, file.bytes, file.checkpoint);
  }
};

JobStatus StatusNamed(const std::string& name) {
  const auto* found = std::find(kStatusNames.begin(), kStatusNames.end(), name);
  if (found == kStatusNames.end()) {
    throw Error(ErrorKind::kInternal, "the database in --state-dir holds an unknown status");
  }
  return static_cast<JobStatus>(found - kStatusNames.begin());
}

template <>
struct Table<JobRecord> {
  static constexpr const char* kName = "jobs";
  static constexpr const char* kColumns =
      "id, created_at, base, model, training_file, validation_file, suffix, seed, optimizer, "
      "n_epochs, batch_size, learning_rate, learning_rate_multiplier, lora_rank, lora_alpha, "
      "max_length, checkpoint_steps, status, step, total_steps, trained_tokens, interruptions, "
      "estimated_finish, finished_at, error_code, error_message, error_param, fine_tuned_model, "
      "recompute";

  static void Read(const Rows& row, JobRecord& job) {
    JobRequest& asked = job.request;
    HyperparameterChoices& choices = asked.choices;
    int64_t seed = 0;
    int recompute = 0;
    std::string optimizer;
    std::string status;
    row.Read(job.id, job.created_at, job.base, asked.model, asked.training_file,
             asked.validation_file, asked.suffix, seed, optimizer, choices.n_epochs,
             choices.batch_size, choices.learning_rate, choices.learning_rate_multiplier,
             choices.lora_rank, choices.lora_alpha, asked.max_length, asked.checkpoint_steps,
             status, job.step, job.total_steps, job.trained_tokens, job.interruptions,
             job.estimated_finish, job.finished_at, job.failure.code, job.failure.message,
             job.failure.field, job.tuned_model, recompute);
    choices.seed = seed;
    asked.recompute = recompute != 0;
    if (optimizer == NameOf(Optimizer::kQpola)) choices.optimizer = Optimizer::kQpola;
    job.status = StatusNamed(status);
  }
};

template <>
struct Table<EventRecord> {
  static constexpr const char* kName = "events";
  static constexpr const char* kColumns = "id, created_at, level, message, step, data";

  static void Read(const Rows& row, EventRecord& event) {
    row.Read(event.id, event.created_at, event.level, event.message, event.step, event.data);
  }
};

template <>
struct Table<CheckpointRecord> {
  static constexpr const char* kName = "checkpoints";
  static constexpr const char* kColumns = "id, created_at, job, step, model, bytes, metrics";

  static void Read(const Rows& row, CheckpointRecord& checkpoint) {
    row.Read(checkpoint.id, checkpoint.created_at, checkpoint.job, checkpoint.step,
             checkpoint.model, checkpoint.bytes, checkpoint.metrics);
  }
};

// `values` fill the question marks of `condition`.
template <typename Record>
Page<Record> Select(Database& database, const PageQuery& query, const std::string& condition,
                    const std::vector<std::string>& values = {}) {
  const std::string table = Table<Record>::kName;
  std::optional<int64_t> cursor = query.oldest_first ? 0 : std::numeric_limits<int64_t>::max();
  if (!query.after.empty()) {
    cursor = database.Number("SELECT seq FROM " + table + " WHERE id = ?", query.after);
    if (!cursor) RefuseField("after", "is not the id of anything in this list");
  }
  Rows rows = database.Query(
      std::string("SELECT ") + Table<Record>::kColumns + " FROM " + table + " WHERE " + condition +
      (query.oldest_first ? " AND seq > ? ORDER BY seq" : " AND seq < ? ORDER BY seq DESC"));
  for (const std::string& value : values) rows.Bind(value);
  rows.Bind(cursor);
  Page<Record> page;
  while (!page.has_more && rows.Next()) {
    page.has_more = std::ssize(page.records) == query.limit;
    if (!page.has_more) Table<Record>::Read(rows, page.records.emplace_back());
  }
  return page;
}

template <typename Record>
std::optional<Record> SelectOne(Database& database, const std::string& condition,
                                const std::string& value) {
  Page<Record> page = Select<Record>(database, {.limit = 1}, condition, {value});
  if (page.records.empty()) return std::nullopt;
  return std::move(page.records.front());
}

std::set<std::string> SelectIds(Database& database, const std::string& source) {
  std::set<std::string> ids;
  std::string id;
  for (Rows rows = database.Query("SELECT id FROM " + source); rows.Next(); ids.insert(id)) {
    rows.Read(id);
  }
  return ids;
}

}  // namespace

Store::Store(const std::filesystem::path& root, int64_t max_bytes)
    : folder_(root), max_bytes_(max_bytes), database_(OpenDatabase(folder_)) {
  folder_.MakeShelves();
  folder_.Sweep(Shelf::kUploads, SelectIds(database_, "files WHERE NOT deleted"));
  folder_.Sweep(Shelf::kModels, SelectIds(database_, "checkpoints WHERE NOT deleted"));
  folder_.Sweep(Shelf::kTrainers, SelectIds(database_, std::string("jobs WHERE ") + kUnfinished));
  totals_ = CountTotals();
}

StoreTotals Store::totals() const {
  const std::lock_guard lock(totals_mutex_);
  return totals_;
}

StoreTotals Store::CountTotals() {
  StoreTotals totals;
  for (Rows rows = database_.Query("SELECT status, count(*) FROM jobs GROUP BY status");
       rows.Next();) {
    std::string status;
    int64_t count = 0;
    rows.Read(status, count);
    totals.num_jobs[static_cast<int>(StatusNamed(status))] = count;
  }
  for (const char* source : {"files WHERE checkpoint = '' AND", "checkpoints WHERE"}) {
    const std::string sql = fmt::format("SELECT sum(bytes) FROM {} NOT deleted", source);
    totals.bytes += database_.Number(sql).value_or(0);
  }
  for (const std::string& id : SelectIds(database_, std::string("jobs WHERE ") + kUnfinished)) {
    totals.bytes += folder_.SizeOf(Shelf::kTrainers, id);
  }
  return totals;
}

void Store::RequireRoom(int64_t bytes, const std::string& what) const {
  const int64_t used = totals().bytes;
  if (bytes <= max_bytes_ - used) return;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{} needs {} bytes, but {} of the {} that may be stored are in use; "
                          "delete files or tuned models, or raise --max-storage-size",
                          what, bytes, used, max_bytes_));
}

void Store::Transact(const std::function<void()>& change) {
  const std::lock_guard lock(mutex_);
  StoreTotals totals;
  // Nothing may fail after the commit: callers remove the files of a transaction that threw.
  database_.Transact([&] {
    change();
    totals = CountTotals();
  });
  const std::lock_guard totals_lock(totals_mutex_);
  totals_ = totals;
}

JobRecord Store::ChangeJob(const std::string& id, const std::function<void(JobRecord&)>& change) {
  JobRecord job;
  Transact([&] {
    job = Job(id);
    change(job);
    WriteJob(job);
  });
  return job;
}

void Store::AddFile(const FileRecord& file) {
  database_.Run(
      "INSERT INTO files (id, created_at, filename, bytes, checkpoint) VALUES (?, ?, ?, ?, ?)",
      file.id, file.created_at, file.filename, file.bytes, file.checkpoint);
}

void Store::DeleteFile(const std::string& id) {
  database_.Run("UPDATE files SET deleted = 1, filename = '' WHERE id = ?", id);
}

std::optional<FileRecord> Store::FindFile(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return SelectOne<FileRecord>(database_, "NOT deleted AND id = ?", id);
}

Page<FileRecord> Store::ListFiles(const PageQuery& query, FileKind kind) {
  std::string condition = "NOT deleted";
  if (kind == FileKind::kUpload) condition += " AND checkpoint = ''";
  if (kind == FileKind::kResult) condition += " AND checkpoint != ''";
  if (kind == FileKind::kNone) condition = "0";
  const std::lock_guard lock(mutex_);
  return Select<FileRecord>(database_, query, condition);
}

std::filesystem::path Store::PathOf(const FileRecord& file) const {
  if (file.checkpoint.empty()) return folder_.PathOf(Shelf::kUploads, file.id);
  return folder_.PathOf(Shelf::kModels, file.checkpoint) / file.filename;
}

void Store::AddJob(const JobRecord& job) {
  const JobRequest& asked = job.request;
  database_.Run(
      "INSERT INTO jobs (id, created_at, base, model, training_file, validation_file, suffix, "
      "seed, optimizer, recompute) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
      job.id, job.created_at, job.base, asked.model, asked.training_file, asked.validation_file,
      asked.suffix, static_cast<int64_t>(asked.choices.seed), NameOf(asked.choices.optimizer),
      int{asked.recompute});
  WriteJob(job);
  for (const auto& [key, value] : asked.metadata) {
    database_.Run("INSERT INTO metadata (job, key, value) VALUES (?, ?, ?)", job.id, key, value);
  }
}

// What can change of it.
void Store::WriteJob(const JobRecord& job) {
  const HyperparameterChoices& choices = job.request.choices;
  database_.Run(
      "UPDATE jobs SET n_epochs = ?, batch_size = ?, learning_rate = ?, "
      "learning_rate_multiplier = ?, lora_rank = ?, lora_alpha = ?, max_length = ?, "
      "checkpoint_steps = ?, status = ?, step = ?, total_steps = ?, trained_tokens = ?, "
      "interruptions = ?, estimated_finish = ?, finished_at = ?, error_code = ?, "
      "error_message = ?, error_param = ?, fine_tuned_model = ? WHERE id = ?",
      choices.n_epochs, choices.batch_size, choices.learning_rate, choices.learning_rate_multiplier,
      choices.lora_rank, choices.lora_alpha, job.request.max_length, job.request.checkpoint_steps,
      NameOf(job.status), job.step, job.total_steps, job.trained_tokens, job.interruptions,
      job.estimated_finish, job.finished_at, job.failure.code, job.failure.message,
      job.failure.field, job.tuned_model, job.id);
}

void Store::ReadJobLists(JobRecord& job) {
  for (Rows rows = database_.Query("SELECT key, value FROM metadata WHERE job = ?", job.id);
       rows.Next();) {
    std::string key;
    std::string value;
    rows.Read(key, value);
    job.request.metadata[key] = value;
  }
  Rows results = database_.Query(
      "SELECT files.id FROM checkpoints JOIN files ON files.checkpoint = checkpoints.id "
      "WHERE job = ? AND NOT files.deleted ORDER BY files.seq",
      job.id);
  while (results.Next()) results.Read(job.result_files.emplace_back());
}

JobRecord Store::Job(const std::string& id) {
  const std::lock_guard lock(mutex_);
  std::optional<JobRecord> job = SelectOne<JobRecord>(database_, "id = ?", id);
  if (!job) throw Error(ErrorKind::kNotFound, "there is no such job", "fine_tuning_job_id");
  ReadJobLists(*job);
  return std::move(*job);
}

Page<JobRecord> Store::ListJobs(const PageQuery& query, const JobFilter& filter) {
  std::string condition = filter.without_metadata ? "id NOT IN (SELECT job FROM metadata)" : "1";
  std::vector<std::string> values;
  for (const auto& [key, value] : filter.metadata) {
    condition += " AND id IN (SELECT job FROM metadata WHERE key = ? AND value = ?)";
    values.insert(values.end(), {key, value});
  }
  const std::lock_guard lock(mutex_);
  Page<JobRecord> page = Select<JobRecord>(database_, query, condition, values);
  for (JobRecord& job : page.records) ReadJobLists(job);
  return page;
}

std::vector<JobRecord> Store::UnfinishedJobs() {
  const std::lock_guard lock(mutex_);
  const PageQuery query = {.limit = kEveryRecord.limit, .oldest_first = true};
  return Select<JobRecord>(database_, query, kUnfinished).records;
}

void Store::AddEvent(const std::string& job, const EventRecord& event) {
  database_.Run(
      "INSERT INTO events (id, created_at, job, level, message, step, data) "
      "VALUES (?, ?, ?, ?, ?, ?, ?)",
      "ftevent-" + RandomId(), event.created_at, job, event.level, event.message, event.step,
      event.data);
}

void Store::AddMessage(const std::string& job, const std::string& message, const char* level) {
  AddEvent(job, {.created_at = std::time(nullptr), .level = level, .message = message});
}

Page<EventRecord> Store::ListEvents(const std::string& job, const PageQuery& query) {
  const std::lock_guard lock(mutex_);
  return Select<EventRecord>(database_, query, "job = ?", {job});
}

void Store::AddCheckpoint(const CheckpointRecord& checkpoint) {
  database_.Run(
      "INSERT INTO checkpoints (id, created_at, job, step, model, bytes, metrics) VALUES "
      "(?1, ?2, ?3, ?4, ?5, ?6, ifnull((SELECT data FROM events WHERE job = ?3 AND step = ?4), "
      "'{}'))",
      checkpoint.id, checkpoint.created_at, checkpoint.job, checkpoint.step, checkpoint.model,
      checkpoint.bytes);
}

void Store::DeleteCheckpoint(const std::string& id) {
  database_.Run("UPDATE checkpoints SET deleted = 1 WHERE id = ?", id);
  database_.Run("UPDATE files SET deleted = 1 WHERE checkpoint = ?", id);
}

bool Store::HadCheckpoint(const std::string& job, int step) {
  const std::lock_guard lock(mutex_);
  return database_.Number("SELECT 1 FROM checkpoints WHERE job = ? AND step = ?", job, step)
      .has_value();
}

std::optional<CheckpointRecord> Store::FindCheckpoint(const std::string& model) {
  const std::lock_guard lock(mutex_);
  return SelectOne<CheckpointRecord>(database_, "NOT deleted AND model = ?", model);
}

Page<CheckpointRecord> Store::ListCheckpoints(const std::string& job, const PageQuery& query) {
  const std::lock_guard lock(mutex_);
  if (job.empty()) return Select<CheckpointRecord>(database_, query, "NOT deleted");
  return Select<CheckpointRecord>(database_, query, "NOT deleted AND job = ?", {job});
}

}  // namespace nibble::tuning
