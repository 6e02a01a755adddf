#include "server/tuning/tuner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ctime>
#include <optional>
#include <utility>

#include "engine/base/error.h"
#include "engine/engine.h"
#include "server/service/adapter_registry.h"
#include "server/service/validate.h"
#include "server/tuning/job_work.h"
#include "server/tuning/lane.h"
#include "server/tuning/recovery.h"
#include "server/tuning/store.h"
#include "server/tuning/tuned_models.h"
#include "server/tuning/tuning_metrics.h"

namespace nibble {
namespace {

using tuning::FileRecord;
using tuning::JobRecord;
using tuning::JobStatus;
using tuning::Page;
using tuning::PageQuery;
using tuning::Shelf;
using tuning::Store;

// OpenAI's limits, in characters.
constexpr int kMaxSuffixLength = 64;
constexpr int kMaxMetadataKeyLength = 64;
constexpr int kMaxMetadataValueLength = 512;
constexpr size_t kMaxFilenameBytes = 1024;

int64_t NumCharacters(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; });
}

void CheckLabels(const tuning::JobRequest& request) {
  if (NumCharacters(request.suffix) > kMaxSuffixLength) {
    RefuseField("suffix", fmt::format("must have at most {} characters", kMaxSuffixLength));
  }
  const bool too_long =
      std::any_of(request.metadata.begin(), request.metadata.end(), [](const auto& pair) {
        return NumCharacters(pair.first) > kMaxMetadataKeyLength ||
               NumCharacters(pair.second) > kMaxMetadataValueLength;
      });
  if (too_long || request.metadata.size() > kMaxMetadataPairs) {
    RefuseField("metadata",
                fmt::format("takes at most {} keys of {} characters, with values of {}",
                            kMaxMetadataPairs, kMaxMetadataKeyLength, kMaxMetadataValueLength));
  }
}

bool IsBaseName(const TunableModel& model, const std::string& name) {
  return std::find(model.names.begin(), model.names.end(), name) != model.names.end();
}

void CheckJobRequest(const TunableModel& model, const tuning::JobRequest& request) {
  if (!IsBaseName(model, request.model)) {
    const bool is_adapter = model.adapters.Describe(request.model).has_value();
    throw Error(is_adapter ? ErrorKind::kInvalidArgument : ErrorKind::kNotFound,
                "`model` must be the base model, `" + model.names.front() + "`", "model");
  }
  CheckLabels(request);
  CheckHyperparameters(request.choices, model.adapters.max_rank());
  const int max_context = model.engine.info().max_context;
  if (request.max_length && (*request.max_length < 2 || *request.max_length > max_context)) {
    RefuseField("max_length", fmt::format("must be from 2 to the context, {}", max_context));
  }
  if (request.checkpoint_steps.value_or(1) < 1) RefuseField("checkpoint_steps", "must be positive");
}

void RequireUpload(Store& store, const std::string& id, const std::string& field) {
  const std::optional<FileRecord> file = store.FindFile(id);
  if (!file || !file->checkpoint.empty()) {
    RefuseField(field, "must be the id of a file that was uploaded to /v1/files");
  }
}

// Not a 409, which clients would send again.
void RequireUnfinished(const JobRecord& job) {
  if (!IsFinished(job.status)) return;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("the job has already ended: its status is {}", NameOf(job.status)),
              "fine_tuning_job_id");
}

}  // namespace

struct Tuner::State {
  State(Store& its_store, TunableModel its_model) : store(its_store), model(std::move(its_model)) {
    ServeStoredModels(workshop);
    RecoverJobs(workshop);
    training.emplace(workshop, JobStatus::kQueued, tuning::TrainJob, nullptr);
    validation.emplace(workshop, JobStatus::kValidating, tuning::ValidateJob, &*training);
  }

  void Interrupt(const std::string& job) {
    validation->Interrupt(job);
    training->Interrupt(job);
  }

  Store& store;
  const TunableModel model;
  tuning::TuningMetrics metrics{model.names.front()};
  const tuning::Workshop workshop{model, store, metrics};
  // Files are checked apart, so that a broken line is not found only after hours in the queue.
  std::optional<tuning::Lane> training;
  std::optional<tuning::Lane> validation;  // After the lane that it wakes.
};

Tuner::Tuner(Store& store, TunableModel model)
    : state_(std::make_unique<State>(store, std::move(model))) {}

Tuner::~Tuner() { Stop(); }

void Tuner::Stop() {
  state_->validation->Stop();
  state_->training->Stop();
}

FileRecord Tuner::AddFile(const std::string& filename, std::string_view content) {
  if (content.empty()) RefuseField("file", "is empty");
  if (filename.size() > kMaxFilenameBytes) {
    RefuseField("file", fmt::format("has a name of more than {} bytes", kMaxFilenameBytes));
  }
  Store& store = state_->store;
  FileRecord file{NewId(Shelf::kUploads), std::time(nullptr), filename, std::ssize(content)};
  store.RequireRoom(file.bytes, "the file");
  store.folder().WriteUpload(file.id, content);
  try {
    store.Transact([&] {
      store.RequireRoom(file.bytes, "the file");  // Another may have come meanwhile.
      store.AddFile(file);
    });
  } catch (const Error&) {
    store.folder().Remove(Shelf::kUploads, file.id);
    throw;
  }
  return file;
}

FileRecord Tuner::File(const std::string& id) {
  std::optional<FileRecord> file = state_->store.FindFile(id);
  if (!file) throw Error(ErrorKind::kNotFound, "there is no such file", "file_id");
  return std::move(*file);
}

Page<FileRecord> Tuner::ListFiles(const PageQuery& query, tuning::FileKind kind) {
  return state_->store.ListFiles(query, kind);
}

std::filesystem::path Tuner::PathOf(const FileRecord& file) const {
  return state_->store.PathOf(file);
}

void Tuner::DeleteFile(const std::string& id) {
  Store& store = state_->store;
  store.Transact([&] {
    if (!File(id).checkpoint.empty()) {
      RefuseField("file_id", "is part of a tuned model; DELETE /v1/models/{model} removes both");
    }
    for (const JobRecord& job : store.UnfinishedJobs()) {
      if (job.request.training_file != id && job.request.validation_file != id) continue;
      RefuseField("file_id", "is in use by " + job.id + "; cancel that job, or let it end");
    }
    store.DeleteFile(id);
  });
  store.folder().Remove(Shelf::kUploads, id);
}

JobRecord Tuner::CreateJob(tuning::JobRequest request) {
  const TunableModel& model = state_->model;
  if (request.model.empty()) request.model = model.names.front();
  CheckJobRequest(model, request);
  JobRecord job{NewId(Shelf::kTrainers), std::time(nullptr), std::move(request), model.fingerprint};
  Store& store = state_->store;
  store.Transact([&] {
    RequireUpload(store, job.request.training_file, "training_file");
    if (!job.request.validation_file.empty()) {
      RequireUpload(store, job.request.validation_file, "validation_file");
    }
    if (std::ssize(store.UnfinishedJobs()) >= kMaxUnfinishedJobs) {
      throw Error(ErrorKind::kOverloaded,
                  fmt::format("{} jobs are unfinished; cancel one, or wait", kMaxUnfinishedJobs));
    }
    store.AddJob(job);
    store.AddMessage(job.id, "The job was created; its files are being validated");
  });
  state_->validation->Wake();
  return job;
}

JobRecord Tuner::Job(const std::string& id) { return state_->store.Job(id); }

Page<JobRecord> Tuner::ListJobs(const PageQuery& query, const tuning::JobFilter& filter) {
  return state_->store.ListJobs(query, filter);
}

JobRecord Tuner::CancelJob(const std::string& id) {
  Store& store = state_->store;
  JobRecord cancelled = store.ChangeJob(id, [&](JobRecord& job) {
    RequireUnfinished(job);
    job.status = JobStatus::kCancelled;
    job.finished_at = std::time(nullptr);
    store.AddMessage(id, "The job was cancelled");
  });
  state_->Interrupt(id);
  store.folder().Remove(Shelf::kTrainers, id);
  return cancelled;
}

JobRecord Tuner::PauseJob(const std::string& id) {
  Store& store = state_->store;
  JobRecord paused = store.ChangeJob(id, [&](JobRecord& job) {
    RequireUnfinished(job);
    if (job.status == JobStatus::kPaused) return;
    job.status = JobStatus::kPaused;
    store.AddMessage(id, "The job was paused");
  });
  state_->Interrupt(id);
  return paused;
}

JobRecord Tuner::ResumeJob(const std::string& id) {
  Store& store = state_->store;
  JobRecord resumed = store.ChangeJob(id, [&](JobRecord& job) {
    RequireUnfinished(job);
    if (job.status != JobStatus::kPaused) return;
    if (job.base != state_->model.fingerprint) {
      RefuseField("fine_tuning_job_id", "needs a server with the weights of " + job.request.model);
    }
    CheckHyperparameters(job.request.choices, state_->model.adapters.max_rank());
    job.status = job.total_steps == 0 ? JobStatus::kValidating : JobStatus::kQueued;
    job.interruptions = 0;
    store.AddMessage(id, "The job was resumed");
  });
  state_->validation->Wake();
  state_->training->Wake();
  return resumed;
}

Page<tuning::EventRecord> Tuner::ListEvents(const std::string& job, const PageQuery& query) {
  return state_->store.ListEvents(Job(job).id, query);
}

Page<tuning::CheckpointRecord> Tuner::ListCheckpoints(const std::string& job,
                                                      const PageQuery& query) {
  return state_->store.ListCheckpoints(Job(job).id, query);
}

void Tuner::DeleteModel(const std::string& name) {
  if (DeleteStoredModel(state_->workshop, name)) return;
  if (IsBaseName(state_->model, name) || state_->model.adapters.Describe(name)) {
    RefuseField("model", "was not tuned on this server, and so cannot be deleted");
  }
  throw Error(ErrorKind::kNotFound, "there is no such tuned model", "model");
}

std::string Tuner::MetricsText() { return state_->metrics.Render(state_->store); }

}  // namespace nibble
