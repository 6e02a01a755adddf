#include "engine/training/run_checkpoint.h"

#include <bit>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>

#include "engine/base/error.h"
#include "engine/checkpoint/staged_folder.h"

namespace nibble::training {
namespace {

static_assert(std::endian::native == std::endian::little, "floats are stored as they lie");

[[noreturn]] void RefuseResume(const std::string& problem) {
  throw Error(ErrorKind::kInternal,
              "cannot go on from the job's checkpoint, which " + problem + "; start a new job");
}

// Not the tokens: a template may print the date.
nlohmann::json DescribeRun(const TrainingTask& task, const TrainerState& state) {
  const Hyperparameters& chosen = task.hyperparameters;
  return {{"n_epochs", chosen.n_epochs},
          {"batch_size", chosen.batch_size},
          {"learning_rate", chosen.learning_rate},
          {"lora_rank", chosen.lora_rank},
          {"lora_alpha", chosen.lora_alpha},
          {"optimizer", chosen.optimizer == Optimizer::kAdamW ? "adamw" : "qpola"},
          {"seed", chosen.seed},
          {"num_examples", task.training->examples.size()},
          {"num_values", state.adapter.values.size()}};
}

nlohmann::json DescribeProgress(const RunProgress& progress) {
  return {{"step", progress.step},
          {"reported", progress.reported},
          {"loss", progress.score.loss},
          {"accuracy", progress.score.accuracy},
          {"trained_tokens", progress.trained_tokens},
          {"first_loss", progress.first_loss},
          {"steps_astray", progress.steps_astray}};
}

RunProgress ParseProgress(const nlohmann::json& described) {
  return {.step = described.at("step"),
          .reported = described.at("reported"),
          .score = {.loss = described.at("loss"), .accuracy = described.at("accuracy")},
          .trained_tokens = described.at("trained_tokens"),
          .first_loss = described.at("first_loss"),
          .steps_astray = described.at("steps_astray")};
}

// FNV-1a, a float at a time.
uint64_t RunChecksum(const nlohmann::json& progress, const TrainerState& state) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&hash](uint32_t word) { hash = (hash ^ word) * 0x100000001B3; };
  for (const char byte : progress.dump()) add(static_cast<uint8_t>(byte));
  for (const float value : state.adapter.values) add(std::bit_cast<uint32_t>(value));
  for (const float value : state.moments) add(std::bit_cast<uint32_t>(value));
  return hash;
}

std::streamsize FloatBytes(const std::vector<float>& values) {
  return static_cast<std::streamsize>(values.size() * sizeof(float));
}

void WriteRunFile(const std::filesystem::path& path, const nlohmann::json& header,
                  const TrainerState& state) {
  std::ofstream file(path, std::ios::binary);
  file << header << '\n';
  for (const std::vector<float>* values : {&state.adapter.values, &state.moments}) {
    file.write(reinterpret_cast<const char*>(values->data()), FloatBytes(*values));
  }
  file.close();
  if (!file) RefuseWrite(path, errno);
  FlushToDisk(path);
}

RunProgress ReadRunFile(std::istream& file, const TrainingTask& task, TrainerState& state) {
  std::string line;
  std::getline(file, line);
  const nlohmann::json header = nlohmann::json::parse(line);
  if (const int version = header.at("version"); version != kRunCheckpointVersion) {
    RefuseResume("has format version " + std::to_string(version) + ", while this nibble reads " +
                 std::to_string(kRunCheckpointVersion));
  }
  if (header.at("run") != DescribeRun(task, state)) {
    RefuseResume("was made with another model, other data or other hyperparameters");
  }
  state.moments.resize(header.at("has_moments").get<bool>() ? 2 * state.adapter.values.size() : 0);
  for (std::vector<float>* values : {&state.adapter.values, &state.moments}) {
    file.read(reinterpret_cast<char*>(values->data()), FloatBytes(*values));
  }
  if (!file || header.at("checksum").get<uint64_t>() != RunChecksum(header.at("progress"), state)) {
    RefuseResume("is damaged");
  }
  return ParseProgress(header.at("progress"));
}

}  // namespace

void WriteRunCheckpoint(const TrainingTask& task, const RunProgress& progress,
                        const TrainerState& state) {
  const nlohmann::json described = DescribeProgress(progress);
  const nlohmann::json header = {{"version", kRunCheckpointVersion},
                                 {"run", DescribeRun(task, state)},
                                 {"progress", described},
                                 {"has_moments", !state.moments.empty()},
                                 {"checksum", RunChecksum(described, state)}};
  const std::filesystem::path path = std::filesystem::absolute(task.checkpoint_file);
  const std::filesystem::path partial = path.string() + ".partial";
  std::error_code failure;
  try {
    WriteRunFile(partial, header, state);
    std::filesystem::rename(partial, path, failure);
    if (failure) RefuseWrite(path, failure.value());
    FlushToDisk(path.parent_path());
  } catch (const Error& error) {
    std::filesystem::remove(partial, failure);
    throw Error(ErrorKind::kInternal, error.what());
  }
}

RunProgress ReadRunCheckpoint(const TrainingTask& task, TrainerState& state) {
  std::ifstream file(task.checkpoint_file, std::ios::binary);
  if (!file) RefuseResume("cannot be read: " + std::generic_category().message(errno));
  try {
    return ReadRunFile(file, task, state);
  } catch (const nlohmann::json::exception&) {
    RefuseResume("is damaged");
  }
}

}  // namespace nibble::training
