// The training loop, on a real engine whose trainer is a toy that records what it is asked.
#include "engine/training/train.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include "engine/engine.h"
#include "engine/training/batches.h"
#include "tests/engine/fake_backend.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

struct TrainerLog {
  std::vector<TrainingPass> passes;
  std::vector<OptimizerStep> updates;
  int num_slices = 0;
  int num_alive = 0;
  std::function<void()> on_slice = [] {};
  std::function<double(double)> bend_loss = [](double loss) { return loss; };
  double gradient_norm = 4;
  int max_rows = 9;
};

// Value t should become t's label. The moments carry every earlier gradient into each step, so that
// a wrong order, a lost step or a repeated one changes the result.
class ToyTrainer : public Trainer {
 public:
  ToyTrainer(TrainerState state, TrainerLog& log)
      : state_(std::move(state)), gradients_(state_.adapter.values.size()), log_(log) {
    state_.moments.resize(2 * gradients_.size());
    ++log_.num_alive;
  }
  ~ToyTrainer() override {
    EXPECT_EQ(std::this_thread::get_id(), thread_);
    --log_.num_alive;
  }

  int max_rows() const override { return log_.max_rows; }
  bool recomputes() const override { return false; }
  void Begin(TrainingPass pass) override {
    EXPECT_LE(std::ssize(pass.tokens), max_rows());
    log_.passes.push_back(std::move(pass));
    row_ = 0;
    result_ = {};
  }

  bool Advance(double /*seconds*/) override {
    EXPECT_EQ(std::this_thread::get_id(), thread_);
    ++log_.num_slices;
    log_.on_slice();
    const TrainingPass& pass = log_.passes.back();
    if (const int32_t label = pass.labels[row_]; label != kIgnoredLabel) {
      const float miss = state_.adapter.values[pass.tokens[row_]] - static_cast<float>(label) / 10;
      result_.loss += log_.bend_loss(miss * miss);
      result_.num_correct += label % 2;
      gradients_[pass.tokens[row_]] += pass.loss_scale * 2 * miss;
    }
    return ++row_ == pass.tokens.size();
  }

  PassResult Result() const override { return result_; }
  double GradientNorm() override { return log_.gradient_norm; }
  void Update(const OptimizerStep& step) override {
    log_.updates.push_back(step);
    for (size_t i = 0; i < gradients_.size(); ++i) {
      state_.moments[i] = state_.moments[i] / 2 + std::exchange(gradients_[i], 0);
      state_.adapter.values[i] -= step.learning_rate * state_.moments[i];
    }
  }
  std::vector<float> ReadGradients() override { return gradients_; }
  TrainerState ReadState() override { return state_; }

 private:
  TrainerState state_;
  std::vector<float> gradients_;
  TrainerLog& log_;
  const std::thread::id thread_ = std::this_thread::get_id();
  size_t row_ = 0;
  PassResult result_;
};

class ToyTrainingBackend : public FakeBackend {
 public:
  explicit ToyTrainingBackend(TrainerLog& log) : FakeBackend(FakeInfo(), {0}), log_(log) {}

  std::unique_ptr<Trainer> MakeTrainer(const TrainerState& state,
                                       const TrainerOptions& options) override {
    if (options.max_length > log_.max_rows) throw Error(ErrorKind::kInvalidArgument, "no room");
    return std::make_unique<ToyTrainer>(state, log_);
  }

 private:
  TrainerLog& log_;
};

// Example i is token i, shown 1 to 3 times, and then twice token i + 1, which is learned.
Dataset CountingData(int num_examples) {
  Dataset dataset;
  for (int i = 0; i < num_examples; ++i) {
    TrainingSequence sequence{std::vector<int32_t>(1 + i % 3, i), std::vector<bool>(1 + i % 3)};
    sequence.tokens.insert(sequence.tokens.end(), 2, i + 1);
    sequence.learned.insert(sequence.learned.end(), 2, true);
    dataset.num_tokens += sequence.num_rows();
    dataset.examples.push_back({sequence});
  }
  return dataset;
}

class TrainingLoop : public testing::Test {
 protected:
  Error Failure() {
    try {
      Train(engine_, task_);
    } catch (const Error& error) {
      EXPECT_EQ(log_.num_alive, 0);
      return error;
    }
    ADD_FAILURE() << "it did not fail";
    return {ErrorKind::kInternal, ""};
  }

  std::vector<double> ReportedLosses() const {
    std::vector<double> losses;
    for (const StepReport& report : reports_) {
      losses.push_back(report.training.loss);
      if (report.validation) losses.push_back(report.validation->loss);
    }
    return losses;
  }

  TrainerLog log_;
  Engine engine_{std::make_unique<ToyTrainingBackend>(log_), {0}, kFakeVocab};
  const std::vector<LoraSite> sites_ = {{.name = "toy", .rows = 4, .cols = 4}};
  const Dataset training_ = CountingData(10);
  const Dataset validation_ = CountingData(5);
  const TemporaryFolder folder_;
  std::vector<StepReport> reports_;
  TrainingTask task_{.sites = sites_,
                     .training = &training_,
                     .hyperparameters = {.n_epochs = 4,
                                         .batch_size = 4,
                                         .learning_rate = 0.5,
                                         .lora_rank = 2,
                                         .lora_alpha = 8},
                     .checkpoint_interval = std::chrono::hours(24),
                     .on_step = [this](const StepReport& report) { reports_.push_back(report); }};
};

TEST_F(TrainingLoop, EachEpochSeesEachExampleOnceAndAStepIsAMeanOverItsLabels) {
  std::vector<std::vector<int32_t>> epochs(4);
  task_.on_step = [&](const StepReport& report) {
    reports_.push_back(report);
    double scale = 0;
    for (const TrainingPass& pass : std::exchange(log_.passes, {})) {
      size_t row = 0;
      for (const int length : pass.lengths) {
        const int32_t example = pass.tokens[row];
        epochs[report.epoch - 1].push_back(example);
        std::vector<int32_t> labels(example % 3, kIgnoredLabel);
        labels.insert(labels.end(), 2, example + 1);
        EXPECT_EQ(std::vector(&pass.labels[row], &pass.labels[row] + length), labels);
        scale += 2 * pass.loss_scale;
        row += length;
      }
    }
    EXPECT_NEAR(scale, 1, 1e-6);
  };
  ASSERT_TRUE(Train(engine_, task_));

  EXPECT_NE(epochs[0], epochs[1]);
  for (std::vector<int32_t>& seen : epochs) {
    std::sort(seen.begin(), seen.end());
    EXPECT_EQ(seen, (std::vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
  }
  ASSERT_EQ(reports_.size(), 12U);
  EXPECT_EQ(reports_.back().trained_tokens, 4 * training_.num_tokens);
  EXPECT_LT(reports_.back().training.loss, reports_.front().training.loss / 4);
  for (int i = 0; i < 12; ++i) {
    EXPECT_EQ(log_.updates[i].number, i + 1);
    EXPECT_EQ(log_.updates[i].gradient_scale, 0.25F);
    EXPECT_FLOAT_EQ(log_.updates[i].learning_rate, i < 7 ? 0.5 : 0.5 * (12 - i) / 6);
  }
  EXPECT_EQ(log_.num_alive, 0);
}

TEST_F(TrainingLoop, ValidationChangesNothing) {
  const Adapter alone = *Train(engine_, task_);
  reports_.clear();
  task_.validation = &validation_;
  std::vector<int> epoch_ends;
  task_.on_epoch = [&](const StepReport& end, const Adapter&) { epoch_ends.push_back(end.step); };
  EXPECT_EQ(Train(engine_, task_)->values, alone.values);
  EXPECT_EQ(epoch_ends, (std::vector<int>{3, 6, 9, 12}));
  for (const StepReport& report : reports_) {
    EXPECT_EQ(report.validation.has_value(), report.step % 3 == 0 || report.step == 10);
    EXPECT_EQ(report.full_validation.has_value(), report.step % 3 == 0);
  }
  EXPECT_EQ(reports_.back().full_validation->accuracy, 0.6);  // The labels 1, 3 and 5.
}

TEST_F(TrainingLoop, ARunThatIsStoppedInAnySliceResumesAsIfItHadNotBeen) {
  task_.validation = &validation_;
  task_.hyperparameters.n_epochs = 2;
  const Adapter whole = *Train(engine_, task_);
  const std::vector<double> losses = ReportedLosses();
  const int num_slices = log_.num_slices;
  task_.checkpoint_file = folder_.path() / "checkpoint";
  for (int last = 1; last < num_slices; last += 5) {
    reports_.clear();
    std::filesystem::remove(task_.checkpoint_file);
    std::stop_source stop;
    log_.num_slices = 0;
    log_.on_slice = [&] {
      if (log_.num_slices == last) stop.request_stop();
    };
    ASSERT_FALSE(Train(engine_, task_, stop.get_token()));
    ASSERT_EQ(log_.num_slices, last);
    ASSERT_EQ(Train(engine_, task_)->values, whole.values) << last;
    ASSERT_EQ(ReportedLosses(), losses) << last;
  }
  log_.num_slices = 0;
  EXPECT_EQ(Train(engine_, task_)->values, whole.values);
  EXPECT_EQ(log_.num_slices, 0);
}

TEST_F(TrainingLoop, AStepIsReportedOnceThoughTheRunStopsBeforeAndAfterItsReport) {
  task_.validation = &validation_;
  task_.checkpoint_file = folder_.path() / "checkpoint";
  std::stop_source stop;
  log_.on_slice = [&] {
    if (log_.updates.size() == 10) stop.request_stop();
  };
  ASSERT_FALSE(Train(engine_, task_, stop.get_token()));
  ASSERT_EQ(reports_.size(), 9U) << "it stops while step 10 is validated";

  stop = std::stop_source();
  log_.on_slice = [&] {
    if (reports_.size() == 10) stop.request_stop();
  };
  ASSERT_FALSE(Train(engine_, task_, stop.get_token()));
  ASSERT_TRUE(Train(engine_, task_));
  EXPECT_EQ(reports_.size(), 12U);
}

TEST_F(TrainingLoop, ACheckpointIsDueOnceItsIntervalHasPassed) {
  task_.checkpoint_file = folder_.path() / "checkpoint";
  task_.checkpoint_interval = std::chrono::seconds(0);
  int num_checkpoints = 0;
  task_.before_checkpoint = [&] { ++num_checkpoints; };
  ASSERT_TRUE(Train(engine_, task_));
  EXPECT_EQ(num_checkpoints, 12);
}

TEST_F(TrainingLoop, ACrashLosesOnlyTheStepsSinceTheLastCheckpoint) {
  const Adapter whole = *Train(engine_, task_);
  task_.checkpoint_file = folder_.path() / "checkpoint";
  task_.checkpoint_steps = 4;
  int num_checkpoints = 0;
  task_.before_checkpoint = [&] {
    if (++num_checkpoints == 3) throw Error(ErrorKind::kInternal, "crash");  // At step 6.
  };
  Failure();
  reports_.clear();
  EXPECT_EQ(Train(engine_, task_)->values, whole.values);
  EXPECT_EQ(reports_.front().step, 5);
}

TEST_F(TrainingLoop, ACheckpointThatIsDamagedOrForeignIsRefused) {
  task_.checkpoint_file = folder_.path() / "checkpoint";
  Train(engine_, task_);
  const std::string good = ReadMaybeGzipped(task_.checkpoint_file);
  const auto changed = [&good](const std::string& from, const std::string& to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  const std::pair<std::string, const char*> cases[] = {
      {"", "damaged"},
      {good.substr(0, good.size() - 1), "damaged"},
      {good.substr(0, good.size() - 1) + "x", "damaged"},
      {changed("\"step\":12", "\"step\":11"), "damaged"},
      {changed("\"version\":1", "\"version\":2"), "format version 2"},
      {changed("\"seed\":0", "\"seed\":1"), "other hyperparameters"}};
  for (const auto& [bytes, reason] : cases) {
    folder_.Write("checkpoint", bytes);
    EXPECT_NE(std::string(Failure().what()).find(reason), std::string::npos) << reason;
  }
  task_.checkpoint_file = folder_.path() / "absent" / "checkpoint";
  EXPECT_EQ(Failure().kind(), ErrorKind::kInternal);
}

TEST_F(TrainingLoop, ARunThatDivergesOrDoesNotFitFailsAlone) {
  log_.bend_loss = [this](double loss) { return log_.updates.size() < 2 ? loss : NAN; };
  EXPECT_STREQ(Failure().what(),
               "training diverged at step 3: the loss is not finite; try a lower learning rate");
  log_ = {};
  log_.bend_loss = [this](double loss) { return log_.updates.empty() ? loss : 30; };
  EXPECT_EQ(Failure().field(), "learning_rate");
  log_ = {};
  log_.bend_loss = [this](double loss) {
    return log_.updates.empty() ? loss : std::log(kFakeVocab);
  };
  EXPECT_EQ(Failure().field(), "learning_rate");
  log_ = {.on_slice = [] { throw std::bad_alloc(); }};
  EXPECT_STREQ(Failure().what(), "the host has no memory left for training");
  log_ = {.gradient_norm = INFINITY};
  EXPECT_EQ(Failure().field(), "learning_rate");
  EXPECT_TRUE(log_.updates.empty());
  log_ = {.max_rows = 3};
  EXPECT_EQ(Failure().field(), "max_length");

  log_ = {};
  log_.bend_loss = [this](double loss) { return log_.updates.size() == 4 ? 30 : loss; };
  EXPECT_TRUE(Train(engine_, task_)) << "one bad batch is no divergence";
}

TEST(InitialAdapter, IsAsPeftMakesIt) {
  const std::vector<LoraSite> sites = {{.rows = 3, .cols = 400}, {.rows = 5, .cols = 100}};
  Hyperparameters chosen{.lora_rank = 4, .lora_alpha = 2, .seed = 1};
  const Adapter adapter = training::InitialAdapter(sites, chosen);
  ASSERT_EQ(adapter.values.size(), 4U * (403 + 105));
  for (size_t i = 0; i < sites.size(); ++i) {
    const LoraPair& pair = adapter.pairs[i];
    EXPECT_EQ(pair.scale, 0.5F);
    const float* const b = &adapter.values[pair.b];
    const auto [least, most] = std::minmax_element(&adapter.values[pair.a], b);
    EXPECT_NEAR(*least * std::sqrt(sites[i].cols), -0.99, 0.01);
    EXPECT_NEAR(*most * std::sqrt(sites[i].cols), 0.99, 0.01);
    EXPECT_EQ(std::count(b, b + 4 * sites[i].rows, 0), 4 * sites[i].rows);
  }
  chosen.seed = 2;
  EXPECT_NE(training::InitialAdapter(sites, chosen).values, adapter.values);
}

TEST(Hyperparameters, AutoGivesEnoughStepsForAnySizeOfFile) {
  const std::vector<LoraSite> sites = {{.cols = 3840}};
  for (const int num_examples : {1, 20, 72, 1000, 100'000, 10'000'000}) {
    const Hyperparameters chosen = ChooseHyperparameters({}, 4, num_examples, sites);
    const int steps = chosen.n_epochs * StepsPerEpoch(chosen, num_examples);
    EXPECT_GE(steps, num_examples == 1 ? 25 : 50) << num_examples;
    EXPECT_TRUE(num_examples < 100'000 || chosen.n_epochs == 1);
    EXPECT_EQ(chosen.lora_rank, 4);
    EXPECT_DOUBLE_EQ(chosen.learning_rate, 2.5e-4);
  }
  const HyperparameterChoices given{.learning_rate = 0.1, .learning_rate_multiplier = 3};
  EXPECT_DOUBLE_EQ(ChooseHyperparameters(given, 16, 20, sites).learning_rate, 0.3);
}

TEST(Hyperparameters, ThoseOutOfRangeAreNamed) {
  const std::pair<HyperparameterChoices, const char*> cases[] = {
      {{.n_epochs = 0}, "n_epochs"},
      {{.batch_size = 1025}, "batch_size"},
      {{.learning_rate = NAN}, "learning_rate"},
      {{.learning_rate_multiplier = 0}, "learning_rate_multiplier"},
      {{.lora_rank = 17}, "lora_rank"},
      {{.lora_alpha = -1}, "lora_alpha"}};
  for (const auto& [choices, field] : cases) {
    try {
      CheckHyperparameters(choices, 16);
      ADD_FAILURE() << field;
    } catch (const Error& error) {
      EXPECT_EQ(error.field(), field);
    }
  }
}

}  // namespace
}  // namespace nibble::test
