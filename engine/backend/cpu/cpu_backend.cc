#include "engine/backend/cpu/cpu_backend.h"

#include <algorithm>
#include <optional>

#include "engine/backend/cpu/executor.h"
#include "engine/backend/cpu/host_limits.h"
#include "engine/backend/cpu/training/cpu_trainer.h"
#include "engine/base/error.h"
#include "kernels/cpu/sampler.h"

namespace nibble {
namespace cpu {
namespace {

// Every call returns when its work is done.
class CpuBackend : public Backend {
 public:
  CpuBackend(const Program& program, const BackendOptions& options)
      : kernels_(ChooseKernels(options)),
        pool_(options.threads > 0 ? options.threads : UsableThreads()),
        info_(ChooseLimits(program, options,
                           {pool_.num_threads(), AvailableMemoryBytes(), kernels_.name,
                            MeasureCoreSpeed(kernels_)})),
        executor_({kernels_, pool_}, program, info_) {
    for (int i = 0; i < pool_.num_threads(); ++i) {
      samplers_.emplace_back(kernels_, program.vocab_size);
    }
    results_.reserve(info_.max_logit_rows);
    if (CacheStartsResident(options, info_, AvailableMemoryBytes())) executor_.MakeCacheResident();
    if (options.training_bytes) tape_.emplace(program, executor_.weights());
  }

  const BackendInfo& info() const override { return info_; }

  void Forward(const StepPlan& plan) override {
    if (std::ssize(plan.tokens) > info_.max_step_tokens ||
        std::ssize(plan.logit_rows) > info_.max_logit_rows) {
      throw Error(ErrorKind::kInternal, "a step has more rows than the back end made room for");
    }
    executor_.Forward(plan, results_);
  }

  void Sample(const SamplePlan& plan) override {
    results_.resize(plan.rows.size());
    pool_.ForEach(static_cast<int>(plan.rows.size()), [&](int row, int thread) {
      results_[row] = samplers_[thread].Sample(executor_.Logits(row), plan.rows[row],
                                               plan.adjustments, plan.masks);
    });
  }

  std::span<const SampleResult> Collect() override { return results_; }

  void ReadLogits(int index, std::span<float> out) override {
    std::copy_n(executor_.Logits(index), out.size(), out.begin());
  }

  void LoadAdapter(int slot, const Adapter& adapter) override {
    executor_.adapters().Load(slot, adapter);
  }

  std::unique_ptr<Trainer> MakeTrainer(const TrainerState& state,
                                       const TrainerOptions& options) override {
    if (!tape_) return Backend::MakeTrainer(state, options);
    return MakeCpuTrainer({kernels_, pool_}, *tape_, info_.training_bytes, state, options);
  }

 private:
  const KernelTable& kernels_;
  ThreadPool pool_;
  const BackendInfo info_;
  Executor executor_;
  std::optional<Tape> tape_;
  std::vector<Sampler> samplers_;  // By thread.
  std::vector<SampleResult> results_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(const Program& program, const BackendOptions& options) {
  cpu::CheckSupported(program);
  return std::make_unique<cpu::CpuBackend>(program, options);
}

}  // namespace nibble
