#include "engine/training/train.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "engine/training/batches.h"
#include "engine/training/run_checkpoint.h"
#include "engine/training/sliced_trainer.h"

namespace nibble {
namespace training {
namespace {

constexpr double kMaxGradientNorm = 1;
// A batch forward costs about a third of a step, so this adds some 3%.
constexpr int kStepsPerValidation = 10;

// Also checks the tokens, since a tokenizer may have some that its model has not.
TrainerOptions SizeTrainer(const TrainingTask& task, int vocab_size) {
  int max_length = 0;
  int64_t max_example_rows = 0;
  for (const Dataset* dataset : {task.training, task.validation}) {
    if (dataset == nullptr) continue;
    for (const TrainingExample& example : dataset->examples) {
      int64_t rows = 0;
      for (const TrainingSequence& sequence : example) {
        if (*std::max_element(sequence.tokens.begin(), sequence.tokens.end()) >= vocab_size) {
          throw Error(ErrorKind::kInvalidArgument, "the data has a token that the model has not");
        }
        max_length = std::max(max_length, sequence.num_rows());
        rows += sequence.num_rows();
      }
      max_example_rows = std::max(max_example_rows, rows);
    }
  }
  const int64_t max_rows = std::min<int64_t>(max_example_rows * task.hyperparameters.batch_size,
                                             std::numeric_limits<int>::max());
  return {.optimizer = task.hyperparameters.optimizer,
          .max_length = max_length,
          .max_rows = static_cast<int>(max_rows),
          .recompute = task.recompute};
}

class TrainingRun {
 public:
  TrainingRun(Engine& engine, const TrainingTask& task, std::stop_token stop,
              const TrainerState& state, const RunProgress& progress)
      : task_(task),
        stop_(std::move(stop)),
        steps_per_epoch_(StepsPerEpoch(task.hyperparameters, std::ssize(task.training->examples))),
        num_steps_(steps_per_epoch_ * task.hyperparameters.n_epochs),
        guessing_loss_(std::log(engine.vocab_size())),
        trainer_(engine, state, SizeTrainer(task, engine.vocab_size())),
        progress_(progress) {
    if (task.validation == nullptr) return;
    validation_order_ = EpochOrder(static_cast<int>(task.validation->examples.size()),
                                   task.hyperparameters.seed, /*epoch=*/0);
  }

  std::optional<Adapter> Finish() {
    while (!progress_.reported || progress_.step < num_steps_) {
      if (progress_.reported ? Step() : Report()) continue;
      if (has_unsaved_progress_) Save(ReadSoundState());
      return std::nullopt;
    }
    return ReadSoundState().adapter;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // These two return false if the run was stopped first.
  bool Step() {
    const int step = progress_.step + 1;
    Batch batch = MakeBatch(*task_.training, ExamplesOfStep(step), trainer_.max_rows());
    for (TrainingPass& pass : batch.passes) {
      pass.loss_scale = 1 / static_cast<float>(batch.num_labels);
    }
    const std::optional<PassResult> result = trainer_.Run(std::move(batch.passes), stop_);
    if (!result) return false;

    progress_.step = step;
    progress_.reported = false;
    has_unsaved_progress_ = true;
    progress_.trained_tokens += batch.num_rows;
    progress_.score = Mean(*result, batch.num_labels);
    WatchLoss();
    const double norm = trainer_.GradientNorm();
    if (!std::isfinite(norm)) Diverge("the gradient is not finite");
    // QPOLA's step does not depend on the gradient's size, and it ignores the scale.
    trainer_.Update(
        {.learning_rate = static_cast<float>(LearningRate()),
         .gradient_scale = static_cast<float>(kMaxGradientNorm / std::max(norm, kMaxGradientNorm)),
         .number = step});
    return true;
  }

  bool Report() {
    const int step = progress_.step;
    const bool ends_epoch = step % steps_per_epoch_ == 0;
    StepReport report{.step = step,
                      .num_steps = num_steps_,
                      .epoch = (step - 1) / steps_per_epoch_ + 1,
                      .learning_rate = LearningRate(),
                      .trained_tokens = progress_.trained_tokens,
                      .training = progress_.score};
    if (task_.validation != nullptr && (ends_epoch || step % kStepsPerValidation == 0)) {
      report.validation = Validate(ends_epoch ? validation_order_ : ValidationBatch(step));
      if (!report.validation) return false;
      if (ends_epoch) report.full_validation = report.validation;
    }
    if (task_.on_step) task_.on_step(report);
    progress_.reported = true;
    has_unsaved_progress_ = true;
    if (!ends_epoch && !CheckpointIsDue()) return true;
    const TrainerState state = ReadSoundState();
    if (ends_epoch && task_.on_epoch) task_.on_epoch(report, state.adapter);
    Save(state);
    return true;
  }

  std::span<const int> ExamplesOfStep(int step) {
    const int epoch = (step - 1) / steps_per_epoch_ + 1;
    if (std::exchange(ordered_epoch_, epoch) != epoch) {
      order_ = EpochOrder(static_cast<int>(task_.training->examples.size()),
                          task_.hyperparameters.seed, epoch);
    }
    return BatchOf(order_, (step - 1) % steps_per_epoch_);
  }

  std::span<const int> ValidationBatch(int step) const {
    const int num_batches = StepsPerEpoch(task_.hyperparameters, std::ssize(validation_order_));
    return BatchOf(validation_order_, step / kStepsPerValidation % num_batches);
  }

  std::span<const int> BatchOf(std::span<const int> order, size_t index) const {
    const size_t size = task_.hyperparameters.batch_size;
    return order.subspan(index * size, std::min(size, order.size() - index * size));
  }

  std::optional<TrainingScore> Validate(std::span<const int> examples) {
    PassResult sum;
    int64_t num_labels = 0;
    for (int i = 0; i < StepsPerEpoch(task_.hyperparameters, std::ssize(examples)); ++i) {
      Batch batch = MakeBatch(*task_.validation, BatchOf(examples, i), trainer_.max_rows());
      const std::optional<PassResult> result = trainer_.Run(std::move(batch.passes), stop_);
      if (!result) return std::nullopt;
      sum.loss += result->loss;
      sum.num_correct += result->num_correct;
      num_labels += batch.num_labels;
    }
    return Mean(sum, num_labels);
  }

  TrainingScore Mean(const PassResult& sum, int64_t num_labels) const {
    if (!std::isfinite(sum.loss)) Diverge("the loss is not finite");
    const auto count = static_cast<double>(num_labels);
    return {.loss = sum.loss / count, .accuracy = sum.num_correct / count};
  }

  // Norms keep the loss of a ruined model finite. Where their sums overflow, all logits are zero.
  void WatchLoss() {
    constexpr double kRounding = 1e-4;
    // Hard data can start out worse than guessing, so the loss must also have grown.
    constexpr double kGrowth = 1.5;
    const double loss = progress_.score.loss;
    if (progress_.step == 1) progress_.first_loss = loss;
    const bool is_astray = std::abs(loss - guessing_loss_) < kRounding ||
                           loss > std::max(kGrowth * progress_.first_loss, guessing_loss_);
    progress_.steps_astray = is_astray ? progress_.steps_astray + 1 : 0;
    // One bad batch is no divergence, but a short run cannot wait long to tell.
    if (progress_.steps_astray >= std::clamp(num_steps_ / 4, 2, 10)) {
      Diverge("the model now does no better than guessing");
    }
  }

  TrainerState ReadSoundState() {
    TrainerState state = trainer_.ReadState();
    const std::vector<float>& values = state.adapter.values;
    if (!std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
      Diverge("the adapter's weights are not finite");
    }
    return state;
  }

  [[noreturn]] void Diverge(const std::string& sign) const {
    throw Error(ErrorKind::kInvalidArgument,
                "training diverged at step " + std::to_string(progress_.step) + ": " + sign +
                    "; try a lower learning rate",
                "learning_rate");
  }

  double LearningRate() const {
    return ScheduledLearningRate(task_.hyperparameters.learning_rate, progress_.step, num_steps_);
  }

  bool CheckpointIsDue() const {
    if (task_.checkpoint_file.empty()) return false;
    return (task_.checkpoint_steps > 0 && progress_.step % task_.checkpoint_steps == 0) ||
           Clock::now() - saved_time_ >= task_.checkpoint_interval;
  }

  void Save(const TrainerState& state) {
    if (task_.checkpoint_file.empty()) return;
    if (task_.before_checkpoint) task_.before_checkpoint();
    WriteRunCheckpoint(task_, progress_, state);
    has_unsaved_progress_ = false;
    saved_time_ = Clock::now();
  }

  const TrainingTask& task_;
  const std::stop_token stop_;
  const int steps_per_epoch_;
  const int num_steps_;
  const double guessing_loss_;
  SlicedTrainer trainer_;
  RunProgress progress_;
  bool has_unsaved_progress_ = false;
  Clock::time_point saved_time_ = Clock::now();
  int ordered_epoch_ = 0;  // The one that order_ is of.
  std::vector<int> order_;
  std::vector<int> validation_order_;
};

}  // namespace
}  // namespace training

std::optional<Adapter> Train(Engine& engine, const TrainingTask& task,
                             const std::stop_token& stop) {
  TrainerState state{.adapter = training::InitialAdapter(task.sites, task.hyperparameters)};
  training::RunProgress progress;
  if (!task.checkpoint_file.empty() && std::filesystem::exists(task.checkpoint_file)) {
    progress = training::ReadRunCheckpoint(task, state);
  }
  training::TrainingRun run(engine, task, stop, state, progress);
  state = {};  // The trainer has its own copy.
  return run.Finish();
}

}  // namespace nibble
