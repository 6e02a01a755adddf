#include "server/tuning/tuned_models.h"

#include <spdlog/spdlog.h>

#include <ctime>
#include <filesystem>
#include <vector>

#include "engine/adapters/peft.h"
#include "engine/checkpoint/staged_folder.h"
#include "server/service/adapter_registry.h"
#include "server/tuning/store.h"

namespace nibble::tuning {
namespace {

constexpr size_t kMaxNamePartBytes = 64;
constexpr size_t kNameIdDigits = 12;
constexpr const char* kResultFiles[] = {kPeftWeightsFile, kPeftConfigFile};

// Clients put a model's name into URLs, shells and labels, so it holds only what is safe in all.
std::string NamePart(std::string_view text) {
  std::string part;
  for (const char c : text) {
    const bool is_safe = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
                         (c >= '0' && c <= '9') || c == '.' || c == '_' || c == '-';
    const bool continues_character = (c & 0xC0) == 0x80;
    if (!continues_character && part.size() < kMaxNamePartBytes) part += is_safe ? c : '-';
  }
  return part;
}

// As OpenAI forms them: ft:BASE:ORGANIZATION:SUFFIX:ID, and :ckpt-step-N before the last step.
std::string TunedName(const JobRecord& job, int step) {
  std::string_view base = job.request.model;
  base = base.substr(0, base.find_last_not_of('/') + 1);
  base.remove_prefix(base.rfind('/') + 1);
  return fmt::format("ft:{}:nibble:{}:{}{}", NamePart(base), NamePart(job.request.suffix),
                     job.id.substr(job.id.size() - kNameIdDigits),
                     step < job.total_steps ? fmt::format(":ckpt-step-{}", step) : "");
}

// Returns the records that its files would have as a job's results.
std::vector<FileRecord> WriteModelFolder(const Workshop& workshop, const std::string& id,
                                         const Adapter& adapter) {
  const StateFolder& state = workshop.store.folder();
  StagedFolder staged(state.PathOf(Shelf::kModels, id));
  WritePeftFolder(staged.path(), adapter, workshop.model.adapters.sites(), workshop.model.source);
  std::vector<FileRecord> files;
  for (const char* name : kResultFiles) {
    const auto bytes = static_cast<int64_t>(std::filesystem::file_size(staged.path() / name));
    files.push_back({NewId(Shelf::kUploads), std::time(nullptr), name, bytes, id});
  }
  staged.Publish();
  state.Flush(Shelf::kModels);
  return files;
}

void StartServing(const Workshop& workshop, const CheckpointRecord& checkpoint) {
  workshop.model.adapters.AddStored(checkpoint.model,
                                    workshop.store.folder().PathOf(Shelf::kModels, checkpoint.id),
                                    checkpoint.created_at);
}

// For checkpoints that have no record, or none any more.
void Discard(const Workshop& workshop, const std::vector<CheckpointRecord>& checkpoints) {
  for (const CheckpointRecord& checkpoint : checkpoints) {
    workshop.model.adapters.RemoveStored(checkpoint.model);
    workshop.store.folder().Remove(Shelf::kModels, checkpoint.id);
  }
}

// Deletes the records of all but a job's newest `num_kept` checkpoints, and returns them.
std::vector<CheckpointRecord> DeleteOldest(Store& store, const std::string& job, int num_kept) {
  std::vector<CheckpointRecord> old = store.ListCheckpoints(job, kEveryRecord).records;
  old.erase(old.begin(), old.begin() + std::min<int64_t>(num_kept, std::ssize(old)));
  for (const CheckpointRecord& checkpoint : old) store.DeleteCheckpoint(checkpoint.id);
  return old;
}

// Returns the checkpoints that are now to be discarded.
std::vector<CheckpointRecord> RecordModel(Store& store, const CheckpointRecord& checkpoint,
                                          const std::vector<FileRecord>& files) {
  std::vector<CheckpointRecord> unwanted = {checkpoint};
  store.ChangeJob(checkpoint.job, [&](JobRecord& job) {
    if (IsFinished(job.status)) return;
    store.AddCheckpoint(checkpoint);
    unwanted = DeleteOldest(store, job.id, kKeptCheckpoints);
    if (checkpoint.step < job.total_steps) {
      store.AddMessage(job.id, fmt::format("Checkpoint created at step {}: {}", checkpoint.step,
                                           checkpoint.model));
      return;
    }
    for (const FileRecord& file : files) store.AddFile(file);
    job.status = JobStatus::kSucceeded;
    job.finished_at = checkpoint.created_at;
    job.tuned_model = checkpoint.model;
    store.AddMessage(job.id, "The job has succeeded; its model is " + checkpoint.model);
    spdlog::info("{} succeeded: {}", job.id, checkpoint.model);
  });
  return unwanted;
}

}  // namespace

void PublishModel(const Workshop& workshop, const JobRecord& job, int step,
                  const Adapter& adapter) {
  if (workshop.store.HadCheckpoint(job.id, step)) return;
  CheckpointRecord checkpoint{NewId(Shelf::kModels), std::time(nullptr), job.id, step,
                              TunedName(job, step)};
  try {
    const std::vector<FileRecord> files = WriteModelFolder(workshop, checkpoint.id, adapter);
    for (const FileRecord& file : files) checkpoint.bytes += file.bytes;
    // First, so that whoever learns the name can ask for it.
    StartServing(workshop, checkpoint);
    Discard(workshop, RecordModel(workshop.store, checkpoint, files));
  } catch (...) {
    Discard(workshop, {checkpoint});
    throw;
  }
}

void ServeStoredModels(const Workshop& workshop) {
  int num_served = 0;
  int num_foreign = 0;
  for (const CheckpointRecord& checkpoint :
       workshop.store.ListCheckpoints("", kEveryRecord).records) {
    const JobRecord job = workshop.store.Job(checkpoint.job);
    const int rank = job.request.choices.lora_rank.value_or(0);
    if (job.base != workshop.model.fingerprint) {
      ++num_foreign;
    } else if (rank > workshop.model.adapters.max_rank()) {
      spdlog::warn("{} is not served: it needs --max-lora-rank {}", checkpoint.model, rank);
    } else {
      StartServing(workshop, checkpoint);
      ++num_served;
    }
  }
  spdlog::info("fine-tuning: state in {}, with {} tuned models and checkpoints",
               workshop.store.folder().root().string(), num_served);
  if (num_foreign > 0) {
    spdlog::warn("{} more were tuned on other weights: they are kept, but not served", num_foreign);
  }
}

bool DeleteStoredModel(const Workshop& workshop, const std::string& name) {
  Store& store = workshop.store;
  std::vector<CheckpointRecord> deleted;
  store.Transact([&] {
    const std::optional<CheckpointRecord> checkpoint = store.FindCheckpoint(name);
    if (!checkpoint) return;
    if (store.Job(checkpoint->job).tuned_model == name) {
      deleted = DeleteOldest(store, checkpoint->job, 0);
    } else {
      store.DeleteCheckpoint(checkpoint->id);
      deleted = {*checkpoint};
    }
  });
  Discard(workshop, deleted);
  return !deleted.empty();
}

}  // namespace nibble::tuning
