// Trains an adapter on the CPU back end with the steps that bench/cpu_training.py sends, and says
// what each took. It reads a JSON object from each line of its input, and answers with one.
//
//   {"sequences": [{"tokens": [...], "labels": [...]}, ...]}  ->  {"seconds", "loss", "rows", ...}
#include <chrono>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "engine/backend/cpu/cpu_backend.h"
#include "engine/backend/cpu/training/pass_rows.h"
#include "engine/model/model.h"
#include "tests/support/random.h"

namespace nibble::bench {
namespace {

using nlohmann::json;

constexpr int kMaxRows = 2048;
constexpr float kLearningRate = 1e-3F;

// As PEFT starts: A is uniform and B is zero. Alpha is twice the rank.
Adapter FreshAdapter(const std::vector<LoraSite>& sites, int rank) {
  Adapter adapter = LayOutAdapter(sites, std::vector<LoraPair>(sites.size(), {rank, 2}));
  test::Random random(1);
  for (size_t i = 0; i < sites.size(); ++i) {
    for (int j = 0; j < rank * sites[i].cols; ++j) {
      adapter.values[adapter.pairs[i].a + j] =
          (2 * random.Uniform() - 1) / std::sqrt(sites[i].cols);
    }
  }
  return adapter;
}

TrainingPass ReadPass(const json& request) {
  TrainingPass pass;
  for (const json& sequence : request.at("sequences")) {
    for (const int32_t token : sequence.at("tokens")) pass.tokens.push_back(token);
    for (const int32_t label : sequence.at("labels")) pass.labels.push_back(label);
    pass.lengths.push_back(static_cast<int32_t>(sequence.at("tokens").size()));
  }
  pass.loss_scale =
      1.F / (std::ssize(pass.labels) - std::ranges::count(pass.labels, kIgnoredLabel));
  return pass;
}

class TrainingBench {
 public:
  TrainingBench(const Program& program, int rank, int threads)
      : backend_(
            MakeCpuBackend(program, {.threads = threads, .max_context = 16, .training_bytes = 0})),
        trainer_(backend_->MakeTrainer({FreshAdapter(LoraSites(program), rank)},
                                       {.max_length = kMaxRows / 2, .max_rows = kMaxRows})) {}

  // In the slices that a server would run.
  json Step(const TrainingPass& pass) {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    Clock::duration longest_slice{};
    trainer_->Begin(pass);
    for (bool done = false; !done;) {
      const Clock::time_point slice_start = Clock::now();
      done = trainer_->Advance(backend_->info().training_slice_seconds);
      longest_slice = std::max(longest_slice, Clock::now() - slice_start);
    }
    const auto clipping = static_cast<float>(1 / std::max(trainer_->GradientNorm(), 1.0));
    trainer_->Update(
        {.learning_rate = kLearningRate, .gradient_scale = clipping, .number = ++num_steps_});
    return {{"seconds", std::chrono::duration<double>(Clock::now() - start).count()},
            {"longest_slice", std::chrono::duration<double>(longest_slice).count()},
            {"loss", trainer_->Result().loss * pass.loss_scale},
            {"rows", cpu::ArrangeRows(pass, /*causal=*/true).tokens.size()}};
  }

 private:
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<Trainer> trainer_;
  int num_steps_ = 0;
};

}  // namespace
}  // namespace nibble::bench

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: bench_cpu_training MODEL RANK THREADS; run it by bench/cpu_training.py\n";
    return 2;
  }
  nibble::bench::TrainingBench bench(
      nibble::LoadModel(argv[1], nibble::Quantization::kInt4).program, std::stoi(argv[2]),
      std::stoi(argv[3]));
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << bench.Step(nibble::bench::ReadPass(nlohmann::json::parse(line))) << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
