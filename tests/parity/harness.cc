#include "tests/parity/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <future>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/base/files.h"

namespace nibble::parity {
namespace {

class OutcomeSink final : public RequestSink {
 public:
  std::future<Outcome> future() { return promise_.get_future(); }

  void OnEvent(RequestEvent event) override {
    for (const SampleResult& result : event.prompt_logprobs) {
      outcome_.prompt_logprobs.push_back(result.chosen.logprob);
    }
    for (const SampleResult& result : event.logprobs) {
      outcome_.logprobs.push_back(result.chosen.logprob);
    }
    outcome_.tokens.insert(outcome_.tokens.end(), event.tokens.begin(), event.tokens.end());
    outcome_.num_cached_tokens = event.num_cached_tokens;
    if (event.error) {
      promise_.set_exception(std::make_exception_ptr(*event.error));
    } else if (event.finish) {
      promise_.set_value(std::move(outcome_));
    }
  }

 private:
  Outcome outcome_;
  std::promise<Outcome> promise_;
};

class TappedBackend final : public Backend {
 public:
  TappedBackend(std::unique_ptr<Backend> inner, std::function<void(StepPlan&)> tap)
      : inner_(std::move(inner)), tap_(std::move(tap)) {}

  const BackendInfo& info() const override { return inner_->info(); }
  void Sample(const SamplePlan& plan) override { inner_->Sample(plan); }
  std::span<const SampleResult> Collect() override { return inner_->Collect(); }
  void ReadLogits(int index, std::span<float> out) override { inner_->ReadLogits(index, out); }
  void LoadAdapter(int slot, const Adapter& adapter) override {
    inner_->LoadAdapter(slot, adapter);
  }

  void Forward(const StepPlan& plan) override {
    StepPlan tapped = plan;
    tap_(tapped);
    inner_->Forward(tapped);
  }

 private:
  std::unique_ptr<Backend> inner_;
  std::function<void(StepPlan&)> tap_;
};

}  // namespace

std::vector<Target> AllTargets() {
  std::vector<Target> targets = {{"cpu", {.device = Device::kCpu}}};
  for (const bool portable : {false, true}) {
    for (const DType type : {DType::kF16, DType::kBF16}) {
      std::string name = type == DType::kF16 ? "cuda_fp16" : "cuda_bf16";
      name += portable ? "_portable" : "_tuned";
      targets.push_back(
          {name, {.device = Device::kCuda, .dtype = type, .portable_kernels = portable}});
    }
  }
  return targets;
}

Reference ReadReference(const std::filesystem::path& path, const std::string& quantization) {
  const nlohmann::json expected = ReadJsonFile(path);
  const nlohmann::json& run = expected.at(quantization);
  Reference reference;
  if (quantization == "int8") reference.quantization = Quantization::kInt8;
  if (quantization == "int4") reference.quantization = Quantization::kInt4;
  expected.at("tokens").get_to(reference.tokens);
  run.at("logprobs").get_to(reference.logprobs);
  if (run.contains("greedy")) {
    run["greedy"].at("prompt_length").get_to(reference.greedy_prompt_length);
    run["greedy"].at("tokens").get_to(reference.greedy_tokens);
    run["greedy"].at("margins").get_to(reference.greedy_margins);
  }
  return reference;
}

Engine StartEngine(const Program& program, const BackendOptions& options) {
  return {MakeBackend(program, options), program.cache_windows, program.vocab_size};
}

Engine StartTappedEngine(const Program& program, const BackendOptions& options,
                         std::function<void(StepPlan&)> tap, const EngineOptions& engine_options) {
  return {std::make_unique<TappedBackend>(MakeBackend(program, options), std::move(tap)),
          program.cache_windows, program.vocab_size, engine_options};
}

std::vector<Outcome> RunAll(Engine& engine, const std::vector<Request>& requests) {
  std::vector<RequestHandle> handles;
  std::vector<std::future<Outcome>> futures;
  engine.RunInSlices([&](Backend& /*backend*/, double /*seconds*/) {
    for (const Request& request : requests) {
      const auto sink = std::make_shared<OutcomeSink>();
      futures.push_back(sink->future());
      handles.push_back(engine.Submit(request, sink));
    }
    return true;
  });
  std::vector<Outcome> outcomes;
  outcomes.reserve(futures.size());
  for (std::future<Outcome>& future : futures) outcomes.push_back(future.get());
  return outcomes;
}

std::vector<float> Score(Engine& engine, const std::vector<int32_t>& tokens) {
  const Request request{.prompt = tokens, .max_tokens = 0, .num_prompt_top_logprobs = 0};
  return RunAll(engine, {request})[0].prompt_logprobs;
}

Distance Measure(std::span<const float> got, std::span<const float> want) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (got.size() != want.size() || got.empty()) return {kInfinity, kInfinity};
  Distance distance;
  for (size_t i = 0; i < got.size(); ++i) {
    const double difference = std::abs(got[i] - want[i]);
    if (std::isnan(difference)) return {kInfinity, kInfinity};
    distance.mean += difference / got.size();
    distance.largest = std::max(distance.largest, difference);
  }
  return distance;
}

testing::AssertionResult IsWithin(const Distance& distance, const Distance& limit) {
  return testing::AssertionResult(distance.mean <= limit.mean && distance.largest <= limit.largest)
         << "the mean error is " << distance.mean << " (limit " << limit.mean << "), the largest "
         << distance.largest << " (limit " << limit.largest << ")";
}

void Report(const std::string& what, const Distance& distance) {
  std::printf("[ MEASURED ] %s: mean error %.4f, largest %.3f\n", what.c_str(), distance.mean,
              distance.largest);
}

}  // namespace nibble::parity
