#include "engine/backend/cpu/training/cpu_trainer.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <string>
#include <utility>

#include "engine/backend/cpu/training/piece_runner.h"
#include "engine/base/error.h"

namespace nibble::cpu {
namespace {

class CpuTrainer : public Trainer {
 public:
  CpuTrainer(const Context& context, const Tape& tape, AdapterLayout layout, MemoryPlan plan,
             const TrainerState& state, const TrainerOptions& options)
      : pool_(context.pool),
        tape_(tape),
        options_(options),
        plan_(std::move(plan)),
        parameters_(context, std::move(layout), state, options.optimizer),
        runner_(context, tape, plan_, parameters_, options) {}

  int max_rows() const override { return options_.max_rows; }
  bool recomputes() const override { return plan_.recomputes; }

  void Begin(TrainingPass pass) override {
    Check(pass);
    runner_.Begin(ArrangeRows(pass, tape_.causal), pass.loss_scale);
    pieces_ = CutIntoPieces(tape_, plan_, runner_.rows(), pass.loss_scale != 0);
    next_ = 0;
  }

  bool Advance(double seconds) override {
    pool_.Expect(nullptr);
    const auto start = std::chrono::steady_clock::now();
    double spent = 0;
    while (next_ < pieces_.size()) {
      total_work_ += pieces_[next_].work;
      runner_.Run(pieces_[next_++]);
      spent = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      const double pace = (total_seconds_ + spent) / total_work_;
      if (next_ < pieces_.size() && spent + pieces_[next_].work * pace >= seconds) break;
    }
    total_seconds_ += spent;
    return next_ == pieces_.size();
  }

  PassResult Result() const override { return runner_.result(); }

  double GradientNorm() override { return parameters_.GradientNorm(); }
  void Update(const OptimizerStep& step) override { parameters_.Update(step); }
  std::vector<float> ReadGradients() override { return parameters_.ReadGradients(); }
  TrainerState ReadState() override { return parameters_.ReadState(); }

 private:
  void Check(const TrainingPass& pass) const {
    const auto all_within = [](const std::vector<int32_t>& values, int64_t least, int64_t end) {
      return std::ranges::all_of(values, [=](int32_t x) { return x >= least && x < end; });
    };
    const int64_t num_rows = std::accumulate(pass.lengths.begin(), pass.lengths.end(), int64_t{0});
    if (num_rows != std::ssize(pass.tokens) || num_rows != std::ssize(pass.labels) ||
        num_rows > options_.max_rows ||
        !all_within(pass.lengths, 0, int64_t{options_.max_length} + 1)) {
      throw Error(ErrorKind::kInternal, "a training pass does not fit the trainer's limits");
    }
    if (!all_within(pass.tokens, 0, tape_.num_embeddings) ||
        !all_within(pass.labels, kIgnoredLabel, tape_.vocab_size)) {
      throw Error(ErrorKind::kInvalidArgument,
                  "a training example has a token that the model lacks");
    }
  }

  ThreadPool& pool_;
  const Tape& tape_;
  const TrainerOptions options_;
  const MemoryPlan plan_;
  Parameters parameters_;
  PieceRunner runner_;
  std::vector<Piece> pieces_;
  size_t next_ = 0;
  // The pace by which pieces are predicted. It starts as if a little work had been done.
  double total_work_ = 1e8;
  double total_seconds_ = 0;
};

}  // namespace

std::unique_ptr<Trainer> MakeCpuTrainer(const Context& context, const Tape& tape,
                                        int64_t reserved_bytes, const TrainerState& state,
                                        const TrainerOptions& options) {
  AdapterLayout layout(tape.sites, state.adapter);
  const auto parameter_bytes =
      static_cast<int64_t>(Parameters::SizeBytes(layout, options.optimizer));
  const int length = options.max_length;
  const auto rows_for = [&](const MemoryPlan& plan) {
    return PieceRunner::RowsWithin(reserved_bytes - parameter_bytes, tape, plan, length);
  };
  MemoryPlan plan(tape, layout, options.recompute);
  if (rows_for(plan) < length) plan = MemoryPlan(tape, layout, /*recomputes=*/true);
  if (rows_for(plan) < std::max(length, 1)) {
    const size_t needed = parameter_bytes + PieceRunner::SizeBytes(tape, plan, length, length);
    throw Error(ErrorKind::kInvalidArgument,
                "training on sequences of " + std::to_string(length) + " tokens needs " +
                    std::to_string(DivideUp(needed, size_t{1} << 20)) + " MiB of memory, and " +
                    std::to_string(reserved_bytes >> 20) + " MiB are reserved");
  }
  TrainerOptions chosen = options;
  chosen.max_rows = std::min<int64_t>(std::max(options.max_rows, length), rows_for(plan));
  return std::make_unique<CpuTrainer>(context, tape, std::move(layout), std::move(plan), state,
                                      chosen);
}

}  // namespace nibble::cpu
