#include "server/http/tuning/tuning_replies.h"

#include <spdlog/fmt/fmt.h>

#include <optional>
#include <string>

namespace nibble::http {
namespace {

using tuning::JobStatus;

template <typename Number>
std::string NumberOr(const std::optional<Number>& number, const char* otherwise) {
  return number ? fmt::format("{}", *number) : otherwise;
}

void WriteTextOrNull(const std::string& text, JsonText& json) {
  text.empty() ? json.Raw("null") : json.String(text);
}

std::string HyperparametersJson(const tuning::JobRequest& asked) {
  constexpr char kAuto[] = R"("auto")";
  const HyperparameterChoices& choices = asked.choices;
  return fmt::format(
      R"({{"n_epochs":{},"batch_size":{},"learning_rate_multiplier":{},"learning_rate":{},)"
      R"("lora_rank":{},"lora_alpha":{},"optimizer":"{}","max_length":{},"checkpoint_steps":{},)"
      R"("recompute":{}}})",
      NumberOr(choices.n_epochs, kAuto), NumberOr(choices.batch_size, kAuto),
      NumberOr(choices.learning_rate_multiplier, kAuto), NumberOr(choices.learning_rate, kAuto),
      NumberOr(choices.lora_rank, kAuto), NumberOr(choices.lora_alpha, kAuto),
      tuning::NameOf(choices.optimizer), NumberOr(asked.max_length, kAuto),
      NumberOr(asked.checkpoint_steps, kAuto), asked.recompute ? "true" : kAuto);
}

void WriteJobRequest(const tuning::JobRequest& asked, JsonText& json) {
  json.Raw(R"(,"model":)").String(asked.model);
  json.Raw(R"(,"training_file":)").String(asked.training_file);
  WriteTextOrNull(asked.validation_file, json.Raw(R"(,"validation_file":)"));
  WriteTextOrNull(asked.suffix, json.Raw(R"(,"user_provided_suffix":)"));
  json.Raw(R"(,"seed":)").Integer(static_cast<int64_t>(asked.choices.seed));
  const std::string hyperparameters = HyperparametersJson(asked);
  json.Raw(R"(,"hyperparameters":)").Raw(hyperparameters);
  json.Raw(R"(,"method":{"type":"supervised","supervised":{"hyperparameters":)");
  json.Raw(hyperparameters).Raw(R"(}},"integrations":[],"metadata":)");
  std::string_view separator = "{";
  for (const auto& [key, value] : asked.metadata) {
    json.Raw(separator).String(key).Raw(":").String(value);
    separator = ",";
  }
  json.Raw(asked.metadata.empty() ? "null" : "}");
}

void WriteJobFailure(const tuning::JobFailure& failure, JsonText& json) {
  json.Raw(R"({"code":)").String(failure.code).Raw(R"(,"message":)").String(failure.message);
  WriteTextOrNull(failure.field, json.Raw(R"(,"param":)"));
  json.Raw("}");
}

}  // namespace

void WriteRecord(const tuning::FileRecord& file, JsonText& json) {
  json.Raw(R"({"object":"file","id":)").String(file.id);
  json.Raw(R"(,"created_at":)").Integer(file.created_at);
  json.Raw(R"(,"filename":)").String(file.filename).Raw(R"(,"bytes":)").Integer(file.bytes);
  json.Raw(R"(,"purpose":)").String(file.checkpoint.empty() ? "fine-tune" : "fine-tune-results");
  json.Raw(R"(,"status":"processed","status_details":null,"expires_at":null})");
}

void WriteRecord(const tuning::JobRecord& job, JsonText& json) {
  json.Raw(R"({"object":"fine_tuning.job","organization_id":"nibble","id":)").String(job.id);
  json.Raw(R"(,"created_at":)").Integer(job.created_at);
  WriteJobRequest(job.request, json);
  json.Raw(R"(,"status":)").String(NameOf(job.status));
  json.Raw(R"(,"progress":{"step":)").Integer(job.step);
  json.Raw(R"(,"total_steps":)").Integer(job.total_steps).Raw(R"(},"estimated_finish":)");
  json.Raw(job.status == JobStatus::kRunning ? NumberOr(job.estimated_finish, "null") : "null");
  json.Raw(R"(,"finished_at":)").Raw(NumberOr(job.finished_at, "null"));
  json.Raw(R"(,"trained_tokens":)");
  IsFinished(job.status) ? json.Integer(job.trained_tokens) : json.Raw("null");
  WriteTextOrNull(job.tuned_model, json.Raw(R"(,"fine_tuned_model":)"));
  json.Raw(R"(,"result_files":)");
  json.Array(job.result_files, [&json](const std::string& id) { json.String(id); });
  json.Raw(R"(,"error":)");
  if (job.status == JobStatus::kFailed) {
    WriteJobFailure(job.failure, json);
  } else {
    json.Raw("null");
  }
  json.Raw("}");
}

void WriteRecord(const tuning::EventRecord& event, JsonText& json) {
  json.Raw(R"({"object":"fine_tuning.job.event","id":)").String(event.id);
  json.Raw(R"(,"created_at":)").Integer(event.created_at);
  json.Raw(R"(,"level":)").String(event.level).Raw(R"(,"message":)").String(event.message);
  json.Raw(R"(,"type":)").String(event.step ? "metrics" : "message");
  json.Raw(R"(,"data":)").Raw(event.step ? event.data : "{}").Raw("}");
}

void WriteRecord(const tuning::CheckpointRecord& checkpoint, JsonText& json) {
  json.Raw(R"({"object":"fine_tuning.job.checkpoint","id":)").String(checkpoint.id);
  json.Raw(R"(,"created_at":)").Integer(checkpoint.created_at);
  json.Raw(R"(,"fine_tuning_job_id":)").String(checkpoint.job);
  json.Raw(R"(,"fine_tuned_model_checkpoint":)").String(checkpoint.model);
  json.Raw(R"(,"step_number":)").Integer(checkpoint.step);
  json.Raw(R"(,"metrics":)").Raw(checkpoint.metrics).Raw("}");
}

}  // namespace nibble::http
