#include "server/tuning/job_work.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>

#include "engine/base/error.h"
#include "engine/engine.h"
#include "engine/training/dataset.h"
#include "engine/training/train.h"
#include "server/service/adapter_registry.h"
#include "server/tuning/step_log.h"
#include "server/tuning/store.h"
#include "server/tuning/tuned_models.h"

namespace nibble::tuning {
namespace {

struct JobData {
  Dataset training;
  std::optional<Dataset> validation;
};

Dataset LoadUpload(const Workshop& workshop, const std::string& id, int max_length,
                   const std::string& field, const std::stop_token& stop) {
  const TunableModel& model = workshop.model;
  try {
    return LoadDataset(workshop.store.folder().PathOf(Shelf::kUploads, id),
                       {model.tokenizer, model.chat_template, model.end_tokens, max_length}, stop);
  } catch (const Error& error) {
    throw Error(error.kind(), field + ": " + error.what(), field);
  }
}

JobData LoadJobData(const Workshop& workshop, const JobRequest& asked,
                    const std::stop_token& stop) {
  const int length = asked.max_length.value();
  JobData data{LoadUpload(workshop, asked.training_file, length, "training_file", stop)};
  if (!asked.validation_file.empty()) {
    data.validation = LoadUpload(workshop, asked.validation_file, length, "validation_file", stop);
  }
  return data;
}

Hyperparameters ChooseFor(const TunableModel& model, const HyperparameterChoices& choices,
                          const Dataset& training) {
  return ChooseHyperparameters(choices, model.adapters.max_rank(), std::ssize(training.examples),
                               model.adapters.sites());
}

// Leaves nothing to "auto", so that a release with other defaults would resume the same run.
void Settle(const TunableModel& model, const Dataset& training, HyperparameterChoices& choices) {
  const double multiplier = choices.learning_rate_multiplier.value_or(1);
  choices.learning_rate_multiplier = 1;
  const Hyperparameters chosen = ChooseFor(model, choices, training);
  choices.n_epochs = chosen.n_epochs;
  choices.batch_size = chosen.batch_size;
  choices.learning_rate = chosen.learning_rate;
  choices.learning_rate_multiplier = multiplier;
  choices.lora_rank = chosen.lora_rank;
  choices.lora_alpha = chosen.lora_alpha;
}

int TotalSteps(const Hyperparameters& hyperparameters, const Dataset& training) {
  return hyperparameters.n_epochs * StepsPerEpoch(hyperparameters, std::ssize(training.examples));
}

void DescribeData(Store& store, const std::string& job, const char* field, const Dataset& data) {
  store.AddMessage(job,
                   fmt::format("{}: {} examples, {} tokens, {} of them to learn", field,
                               data.examples.size(), data.num_tokens, data.num_learned_tokens));
  for (const std::string& warning : data.warnings) {
    store.AddMessage(job, fmt::format("{}: {}", field, warning), "warn");
  }
}

// Asked before the first step, so that the limit never ends a run that is under way.
void RequireRoomToTrain(const Workshop& workshop, const Hyperparameters& hyperparameters) {
  int64_t adapter_bytes = 0;
  for (const LoraSite& site : workshop.model.adapters.sites()) {
    adapter_bytes += int64_t{sizeof(float)} * hyperparameters.lora_rank * (site.rows + site.cols);
  }
  // A trainer is an adapter and, with AdamW, two moments. Its successor is written beside it.
  const int trainer_copies = 2 * (hyperparameters.optimizer == Optimizer::kAdamW ? 3 : 1);
  const int model_copies = std::min(hyperparameters.n_epochs, kKeptCheckpoints + 1);
  workshop.store.RequireRoom(adapter_bytes * (trainer_copies + model_copies), "this job");
}

// Returns the job as it is now, which is running unless it was paused or cancelled just before.
JobRecord StartRunning(Store& store, const std::string& id) {
  return store.ChangeJob(id, [&](JobRecord& job) {
    if (job.status != JobStatus::kQueued) return;
    job.status = JobStatus::kRunning;
    job.estimated_finish.reset();
    store.AddMessage(id, job.step == 0 ? "Training has started"
                                       : "Training goes on from where it was last saved");
  });
}

}  // namespace

void ValidateJob(const Workshop& workshop, const JobRecord& job, const std::stop_token& stop) {
  const TunableModel& model = workshop.model;
  JobRequest settled = job.request;
  settled.max_length =
      settled.max_length.value_or(std::min(model.engine.info().max_context, kDefaultMaxLength));
  const JobData data = LoadJobData(workshop, settled, stop);
  Settle(model, data.training, settled.choices);
  const int total_steps =
      TotalSteps(ChooseFor(model, settled.choices, data.training), data.training);

  workshop.store.ChangeJob(job.id, [&](JobRecord& now) {
    if (now.status != JobStatus::kValidating) return;
    now.request = settled;
    now.total_steps = total_steps;
    now.interruptions = 0;
    now.status = JobStatus::kQueued;
    DescribeData(workshop.store, job.id, "training_file", data.training);
    if (data.validation) DescribeData(workshop.store, job.id, "validation_file", *data.validation);
    workshop.store.AddMessage(job.id, fmt::format("The job is queued, for {} steps", total_steps));
  });
}

void TrainJob(const Workshop& workshop, const JobRecord& queued, const std::stop_token& stop) {
  const JobRecord job = StartRunning(workshop.store, queued.id);
  if (job.status != JobStatus::kRunning) return;
  spdlog::info("{} is running", job.id);
  const JobData data = LoadJobData(workshop, job.request, stop);
  const Hyperparameters chosen = ChooseFor(workshop.model, job.request.choices, data.training);
  if (TotalSteps(chosen, data.training) != job.total_steps) {
    throw Error(ErrorKind::kInvalidArgument,
                "training_file gives other examples than when it was validated, since the chat "
                "template or the tokenizer has changed",
                "training_file");
  }
  if (job.step == 0) RequireRoomToTrain(workshop, chosen);

  StepLog log(workshop, job);
  TrainingTask task;
  task.sites = workshop.model.adapters.sites();
  task.training = &data.training;
  task.validation = data.validation ? &*data.validation : nullptr;
  task.hyperparameters = chosen;
  task.checkpoint_file = workshop.store.folder().PathOf(Shelf::kTrainers, job.id);
  task.checkpoint_steps = job.request.checkpoint_steps.value_or(0);
  task.recompute = job.request.recompute;
  task.on_step = [&log](const StepReport& report) { log.Add(report); };
  task.before_checkpoint = [&log] { log.Flush(); };
  task.on_epoch = [&](const StepReport& report, const Adapter& adapter) {
    log.Flush();
    if (report.step < job.total_steps) PublishModel(workshop, job, report.step, adapter);
  };
  std::optional<Adapter> trained;
  try {
    trained = Train(workshop.model.engine, task, stop);
  } catch (const Error&) {
    log.Flush();  // The steps that led to a divergence are the ones to look at.
    throw;
  }
  log.Flush();
  if (trained) PublishModel(workshop, job, job.total_steps, *trained);
}

}  // namespace nibble::tuning
