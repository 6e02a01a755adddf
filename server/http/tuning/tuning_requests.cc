#include "server/http/tuning/tuning_requests.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>

#include "server/http/field.h"
#include "server/http/tuning/multipart.h"
#include "server/http/url.h"
#include "server/service/json.h"
#include "server/service/random_id.h"
#include "server/service/validate.h"
#include "server/tuning/tuner.h"

namespace nibble::http {
namespace {

constexpr std::string_view kHyperparameterNames[] = {
    "n_epochs",   "batch_size", "learning_rate_multiplier", "learning_rate", "lora_rank",
    "lora_alpha", "optimizer",  "checkpoint_steps",         "max_length",    "recompute"};

bool IsAuto(const Field& field) { return field.IsString() && field.String() == "auto"; }

template <typename Value>
void ReadUnlessAuto(const Field& field, Value& value) {
  if (!IsAuto(field)) field.Read(value);
}

void ReadOptimizer(const Field& field, Optimizer& optimizer) {
  if (!field || IsAuto(field)) return;
  for (const Optimizer each : {Optimizer::kAdamW, Optimizer::kQpola}) {
    optimizer = each;
    if (field.String() == tuning::NameOf(each)) return;
  }
  field.Refuse(R"(must be "adamw" or "qpola")");
}

void ReadHyperparameters(const Field& field, tuning::JobRequest& request) {
  if (!field) return;
  // A misspelt one would otherwise be found only after the whole run.
  for (const auto& member : field.Members()) {
    if (std::count(std::begin(kHyperparameterNames), std::end(kHyperparameterNames),
                   member.first) == 0) {
      std::string known;
      for (const std::string_view name : kHyperparameterNames) known.append(", ").append(name);
      RefuseField(field.name() + "." + member.first, "is not one of" + known.substr(1));
    }
  }
  HyperparameterChoices& choices = request.choices;
  ReadUnlessAuto(field["n_epochs"], choices.n_epochs);
  ReadUnlessAuto(field["batch_size"], choices.batch_size);
  ReadUnlessAuto(field["learning_rate_multiplier"], choices.learning_rate_multiplier);
  ReadUnlessAuto(field["learning_rate"], choices.learning_rate);
  ReadUnlessAuto(field["lora_rank"], choices.lora_rank);
  ReadUnlessAuto(field["lora_alpha"], choices.lora_alpha);
  ReadOptimizer(field["optimizer"], choices.optimizer);
  ReadUnlessAuto(field["checkpoint_steps"], request.checkpoint_steps);
  ReadUnlessAuto(field["max_length"], request.max_length);
  ReadUnlessAuto(field["recompute"], request.recompute);
}

// They are in `method`, or in their older place beside it.
Field FindHyperparameters(const Field& body) {
  const Field method = body["method"];
  if (method["type"] && method["type"].String() != "supervised") {
    method["type"].Refuse(R"(must be "supervised")");
  }
  for (const char* other : {"dpo", "reinforcement"}) {
    if (method[other]) method[other].Refuse("is not supported: only supervised training is");
  }
  for (const std::string_view name : kHyperparameterNames) {
    const std::string key(name);
    for (const Field& misplaced :
         {body[key.c_str()], method[key.c_str()], method["supervised"][key.c_str()]}) {
      if (misplaced) misplaced.Refuse("belongs in `method.supervised.hyperparameters`");
    }
  }
  Field newer = method["supervised"]["hyperparameters"];
  Field older = body["hyperparameters"];
  if (newer && older) older.Refuse("cannot be given beside `" + newer.name() + "`");
  return newer ? newer : older;
}

uint64_t ReadJobSeed(const Field& field) {
  // One that every JSON reader holds exactly.
  if (!field) return RandomBits() % std::numeric_limits<int32_t>::max();
  const uint64_t seed = field.Bits();
  if (field.Number() > 0 && static_cast<int64_t>(seed) < 0) field.Refuse("must be below 2^63");
  return seed;
}

}  // namespace

Upload ParseUpload(const Request& request) {
  std::optional<Upload> upload;
  std::string_view purpose;
  for (FormPart& part : ParseMultipart(request.Header("content-type"), request.body)) {
    if (part.name == "purpose") purpose = part.content;
    if (part.name.starts_with("expires_after")) {
      RefuseField("expires_after", "is not supported: a file stays until it is deleted");
    }
    if (part.name != "file") continue;
    if (upload) RefuseField("file", "is given twice: upload one at a time");
    if (!part.filename) RefuseField("file", "must be a file, as with `curl -F file=@NAME`");
    upload = Upload{std::move(*part.filename), part.content};
  }
  if (!upload) RefuseField("file", "is missing");
  if (purpose != "fine-tune") RefuseField("purpose", R"(must be "fine-tune")");
  return std::move(*upload);
}

tuning::JobRequest ParseJobRequest(std::string_view body) {
  const nlohmann::ordered_json json = ParseClientJson(body, "");
  const Field root(json);
  tuning::JobRequest request;
  root["model"].Read(request.model);
  request.training_file = root["training_file"].String();
  root["validation_file"].Read(request.validation_file);
  root["suffix"].Read(request.suffix);
  request.choices.seed = ReadJobSeed(root["seed"]);
  if (root["metadata"]) {
    for (const auto& [key, value] : root["metadata"].Members()) {
      if (!value.IsString()) value.Refuse("must have strings as its values");
      request.metadata[key] = value.String();
    }
  }
  if (root["integrations"] && root["integrations"].NumElements() > 0) {
    root["integrations"].Refuse("is not supported: read the job's events, or /metrics");
  }
  ReadHyperparameters(FindHyperparameters(root), request);
  return request;
}

tuning::PageQuery ParsePageQuery(std::string_view query, int default_limit) {
  tuning::PageQuery page{.limit = default_limit};
  for (const auto& [name, value] : ParseQuery(query)) {
    if (name == "after") {
      page.after = value;
    } else if (name == "order") {
      if (value != "asc" && value != "desc") RefuseField(name, R"(must be "asc" or "desc")");
      page.oldest_first = value == "asc";
    } else if (name == "limit") {
      page.limit = 0;
      const char* const end = value.data() + value.size();
      const bool is_number = std::from_chars(value.data(), end, page.limit).ptr == end;
      if (!is_number || page.limit < 1 || page.limit > kMaxPageSize) {
        RefuseField(name, "must be from 1 to " + std::to_string(kMaxPageSize));
      }
    }
  }
  return page;
}

tuning::FileKind ParseFileKind(std::string_view query) {
  for (const auto& [name, value] : ParseQuery(query)) {
    if (name != "purpose") continue;
    if (value == "fine-tune") return tuning::FileKind::kUpload;
    return value == "fine-tune-results" ? tuning::FileKind::kResult : tuning::FileKind::kNone;
  }
  return tuning::FileKind::kAny;
}

tuning::JobFilter ParseJobFilter(std::string_view query) {
  constexpr std::string_view kOpening = "metadata[";
  tuning::JobFilter filter;
  for (const auto& [name, value] : ParseQuery(query)) {
    if (name == "metadata" && value == "null") filter.without_metadata = true;
    if (!name.starts_with(kOpening) || !name.ends_with(']')) continue;
    filter.metadata[name.substr(kOpening.size(), name.size() - kOpening.size() - 1)] = value;
  }
  if (filter.metadata.size() > kMaxMetadataPairs) {
    RefuseField("metadata", "takes at most " + std::to_string(kMaxMetadataPairs) + " keys");
  }
  return filter;
}

}  // namespace nibble::http
