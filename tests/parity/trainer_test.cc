// A back end's Trainer against PyTorch with PEFT on the same dequantized weights.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdio>
#include <future>
#include <limits>

#include "kernels/reference/optimizers.h"
#include "tests/parity/adapted_model.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::parity {
namespace {

constexpr double kExactError = 1e-3;       // Of the loss and of each gradient, on the CPU.
constexpr double kRoundedCosine = 0.99;    // Of each gradient, with a GPU's 16-bit activations.
constexpr double kRoundedNormError = 0.1;  // A cosine would not see a wrong scale.
constexpr double kAllAtOnce = 1e6;         // Seconds.

// One A or B within Adapter::values.
struct TensorPlace {
  std::string name;
  size_t begin;
  size_t size;

  std::span<const float> Of(const std::vector<float>& values) const {
    return std::span(values).subspan(begin, size);
  }
};

std::vector<TensorPlace> TensorPlaces(const Adapter& adapter, const std::vector<LoraSite>& sites) {
  std::vector<TensorPlace> places;
  for (size_t i = 0; i < sites.size(); ++i) {
    const LoraPair& pair = adapter.pairs[i];
    const size_t rank = pair.rank;
    if (rank == 0) continue;
    places.push_back({sites[i].name + " A", pair.a, rank * sites[i].cols});
    places.push_back({sites[i].name + " B", pair.b, rank * sites[i].rows});
  }
  return places;
}

double InnerProduct(std::span<const float> x, std::span<const float> y) {
  double sum = 0;
  for (size_t i = 0; i < x.size(); ++i) sum += double{x[i]} * y[i];
  return sum;
}

class TrainerParity : public testing::TestWithParam<AdaptedCase> {
 protected:
  const Target& target() const { return std::get<0>(GetParam()); }
  const Adapter& adapter() const { return model_->trained.served->weights; }

  void SetUp() override {
    if (const auto reason = target().WhyNot()) GTEST_SKIP() << *reason;
    model_ = std::make_unique<AdaptedModel>(target(), std::get<1>(GetParam()));
    model_->options.training_bytes = 128 << 20;
    backend_ = MakeBackend(model_->program, model_->options);
  }

  static TrainerOptions Options() { return {.max_length = 137, .max_rows = 256}; }

  void Start(const TrainerOptions& options) { Start(options, {adapter()}); }
  void Start(const TrainerOptions& options, const TrainerState& state) {
    trainer_.reset();
    trainer_ = backend_->MakeTrainer(state, options);
    ASSERT_GE(trainer_->max_rows(), std::ssize(WholePass(0).tokens));
  }

  TrainingPass PassOf(const std::vector<int>& sequences, float loss_scale) const {
    TrainingPass pass{.loss_scale = loss_scale};
    for (const int number : sequences) {
      const LabeledSequence& sequence = model_->sequences[number];
      pass.tokens.insert(pass.tokens.end(), sequence.tokens.begin(), sequence.tokens.end());
      pass.labels.insert(pass.labels.end(), sequence.labels.begin(), sequence.labels.end());
      pass.lengths.push_back(static_cast<int32_t>(sequence.tokens.size()));
    }
    return pass;
  }
  TrainingPass WholePass(float loss_scale) const { return PassOf(all_, loss_scale); }

  PassResult RunPass(TrainingPass pass, double seconds = kAllAtOnce) {
    trainer_->Begin(std::move(pass));
    for (num_slices_ = 1; !trainer_->Advance(seconds);) ++num_slices_;
    return trainer_->Result();
  }

  void ExpectResult(const PassResult& got, const std::vector<int>& sequences) const {
    PassResult want;
    for (const int number : sequences) {
      want.loss += model_->sequences[number].result.loss;
      want.num_correct += model_->sequences[number].result.num_correct;
    }
    EXPECT_NEAR(got.loss, want.loss,
                want.loss * (target().is_cpu() ? kExactError : 1 - kRoundedCosine));
    EXPECT_EQ(got.num_correct, want.num_correct);
  }

  // `got` is for every sequence once, each with this loss_scale.
  void ExpectGradients(const std::vector<float>& got, double scale, const char* report = nullptr) {
    ASSERT_EQ(got.size(), model_->gradients.size());
    double least_cosine = 1;
    double largest_error = 0;
    for (const TensorPlace& place : TensorPlaces(adapter(), model_->sites)) {
      const std::span<const float> ours = place.Of(got);
      const std::span<const float> theirs = place.Of(model_->gradients);
      const double our_norm = std::sqrt(InnerProduct(ours, ours));
      const double their_norm = std::sqrt(InnerProduct(theirs, theirs));
      const double cosine = InnerProduct(ours, theirs) / (our_norm * their_norm);
      const double ratio = our_norm / (scale * their_norm);
      const double error = std::sqrt(std::abs(1 + ratio * ratio - 2 * ratio * cosine));
      const bool is_close =
          target().is_cpu() ? error < kExactError
                            : cosine > kRoundedCosine && std::abs(ratio - 1) < kRoundedNormError;
      EXPECT_TRUE(is_close) << place.name << ": cosine " << cosine << ", ratio of norms " << ratio
                            << ", relative error " << error;
      least_cosine = std::min(least_cosine, cosine);
      largest_error = std::max(largest_error, error);
    }
    if (report == nullptr) return;
    std::printf("[ MEASURED ] %s: least cosine %.5f, largest relative error %.5f\n", report,
                least_cosine, largest_error);
  }

  const std::vector<int> all_ = {0, 1, 2, 3};
  std::unique_ptr<AdaptedModel> model_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Trainer> trainer_;
  int num_slices_ = 0;
};

TEST_P(TrainerParity, LossAndGradientsMatchPeft) {
  for (const bool recompute : {false, true}) {
    const char* mode = recompute ? "recomputed" : "kept";
    SCOPED_TRACE(mode);
    TrainerOptions options = Options();
    options.recompute = recompute;
    ASSERT_NO_FATAL_FAILURE(Start(options));
    EXPECT_EQ(trainer_->recomputes(), recompute);
    ExpectResult(RunPass(WholePass(0.01F)), all_);
    ExpectGradients(trainer_->ReadGradients(), 0.01, mode);
  }
}

INSTANTIATE_TEST_SUITE_P(, TrainerParity,
                         testing::Combine(testing::ValuesIn(AllTargets()),
                                          testing::ValuesIn(AllAdaptedModels())),
                         AdaptedCaseName);

// The rest of trainer.h, which depends less on the model.
class TrainerContract : public TrainerParity {
 protected:
  // A GPU may add in any order.
  void ExpectSameGradients(const std::vector<float>& got, const std::vector<float>& first) {
    ExpectGradients(got, 1);
    if (target().is_cpu()) {
      EXPECT_TRUE(test::SameBits(got, first));
    }
  }

  void ExpectNoGradients() {
    EXPECT_EQ(trainer_->GradientNorm(), 0);
    EXPECT_EQ(trainer_->ReadGradients(), std::vector<float>(adapter().values.size()));
  }

  // The state after one update from `start`, and the gradients that it used.
  std::pair<TrainerState, std::vector<float>> Updated(Optimizer optimizer,
                                                      const TrainerState& start,
                                                      const OptimizerStep& step) {
    TrainerOptions options = Options();
    options.optimizer = optimizer;
    Start(options, start);
    EXPECT_EQ(trainer_->ReadState().adapter.values, start.adapter.values);
    const double loss_before = RunPass(WholePass(1)).loss;
    std::vector<float> gradients = trainer_->ReadGradients();
    const double norm = std::sqrt(InnerProduct(gradients, gradients));
    EXPECT_NEAR(trainer_->GradientNorm(), norm, 1e-4 * norm);
    trainer_->Update(step);
    ExpectNoGradients();

    // The next pass sees the new values, as a trainer that resumes from them does.
    const double loss_after = RunPass(WholePass(0)).loss;
    EXPECT_LT(loss_after, 0.98 * loss_before);
    TrainerState state = trainer_->ReadState();
    Start(options, state);
    EXPECT_NEAR(RunPass(WholePass(0)).loss, loss_after, target().is_cpu() ? 0 : 1e-3 * loss_after);
    return {std::move(state), std::move(gradients)};
  }
};

TEST_P(TrainerContract, SlicingChangesNothing) {
  for (const bool recompute : {false, true}) {
    TrainerOptions options = Options();
    options.recompute = recompute;
    Start(options);
    RunPass(WholePass(1));
    const std::vector<float> first = trainer_->ReadGradients();
    for (const double seconds : {3e-4, 0.0}) {
      Start(options);
      ExpectResult(RunPass(WholePass(1), seconds), all_);
      ExpectSameGradients(trainer_->ReadGradients(), first);
    }
    EXPECT_GE(num_slices_, 4) << "it must be able to pause after each layer, both ways";
  }
}

TEST_P(TrainerContract, PassesAddUpAndForwardOnesAddNothing) {
  Start(Options());
  trainer_->Begin(WholePass(0));  // Dropped by the next.
  trainer_->Advance(0);
  ExpectResult(RunPass(PassOf({2, 0}, 0)), {2, 0});
  TrainingPass unlabeled = WholePass(1);
  std::fill(unlabeled.labels.begin(), unlabeled.labels.end(), kIgnoredLabel);
  ExpectResult(RunPass(unlabeled), {});
  ExpectNoGradients();

  ExpectResult(RunPass(PassOf({3, 0}, 0.25F)), {3, 0});
  RunPass(PassOf({1}, 0.25F));
  ExpectResult(RunPass(WholePass(0)), all_);
  RunPass(PassOf({2}, 0.125F));
  RunPass(PassOf({2}, 0.125F));
  ExpectGradients(trainer_->ReadGradients(), 0.25);
}

TEST_P(TrainerContract, UpdatesWithAdamW) {
  const size_t size = adapter().values.size();
  std::vector<float> moments = test::Random(1).Normals(2 * size, 0.01F);
  for (size_t i = size; i < 2 * size; ++i) moments[i] *= moments[i];
  for (const bool resumed : {false, true}) {
    const OptimizerStep step{.learning_rate = 2e-3F,
                             .weight_decay = 0.5F,
                             .gradient_scale = 0.5F,
                             .number = resumed ? 3 : 1};
    const TrainerState start{adapter(), resumed ? moments : std::vector<float>()};
    const auto [got, gradients] = Updated(Optimizer::kAdamW, start, step);
    const std::vector<float> before = resumed ? moments : std::vector<float>(2 * size);
    const auto middle = before.begin() + std::ssize(gradients);
    const reference::AdamWState want = reference::AdamW(
        step, gradients, {adapter().values, {before.begin(), middle}, {middle, before.end()}});
    EXPECT_TRUE(test::AllClose(got.adapter.values, want.values, 1e-6));
    ASSERT_EQ(got.moments.size(), 2 * size);
    EXPECT_TRUE(test::AllClose(std::span(got.moments).first(size), want.first_moments, 1e-5));
    EXPECT_TRUE(test::AllClose(std::span(got.moments).last(size), want.second_moments, 1e-5));
  }
}

// Its groups start anew with each A and each B.
TEST_P(TrainerContract, UpdatesWithQpola) {
  const OptimizerStep step{.learning_rate = 2e-3F};
  const auto [got, gradients] = Updated(Optimizer::kQpola, {adapter()}, step);
  EXPECT_TRUE(got.moments.empty());
  for (const TensorPlace& place : TensorPlaces(adapter(), model_->sites)) {
    const std::vector<float> want = reference::Qpola(step, ParameterType::kF32, place.Of(gradients),
                                                     place.Of(adapter().values));
    EXPECT_TRUE(test::AllClose(place.Of(got.adapter.values), want, 1e-6)) << place.name;
  }
}

TEST_P(TrainerContract, ADivergedOrOversizedJobLeavesNoTrace) {
  TrainerState diverged{adapter()};
  std::fill(diverged.adapter.values.begin(), diverged.adapter.values.end(),
            std::numeric_limits<float>::infinity());
  Start(Options(), diverged);
  const double loss = RunPass(WholePass(1)).loss;
  EXPECT_FALSE(std::isfinite(loss + trainer_->GradientNorm()));

  trainer_.reset();
  try {
    backend_->MakeTrainer({adapter()}, {.max_length = 1 << 20, .max_rows = 1 << 20});
    ADD_FAILURE() << "a million rows cannot fit";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument) << error.what();
  }
  Start(Options());
  ExpectResult(RunPass(WholePass(1)), all_);
  ExpectGradients(trainer_->ReadGradients(), 1);
}

TEST_P(TrainerContract, StepsAndSlicesDoNotDisturbEachOther) {
  Start(Options());
  RunPass(WholePass(1));
  const std::vector<float> undisturbed = trainer_->ReadGradients();
  Start(Options());
  Engine engine(std::move(backend_), model_->program.cache_windows, model_->program.vocab_size);
  std::vector<Request> requests(2, SteeredRequest(model_->reference.tokens, 40, 200));
  requests[0].adapter = model_->other.served;

  trainer_->Begin(WholePass(1));
  std::future<std::vector<Outcome>> replies;
  int num_among_steps = 0;
  engine.RunInSlices([&](Backend&, double) {
    // Only now, or the requests could end before the first slice.
    if (!replies.valid()) {
      replies = std::async(std::launch::async, [&] { return RunAll(engine, requests); });
    }
    const EngineStats stats = engine.stats();
    num_among_steps += stats.num_running > 0 ? 1 : 0;
    return (num_among_steps > 0 || stats.counters.steps > 0) && trainer_->Advance(0);
  });
  const std::vector<Outcome> outcomes = replies.get();
  EXPECT_GE(num_among_steps, 4);
  ExpectResult(trainer_->Result(), all_);
  ExpectSameGradients(trainer_->ReadGradients(), undisturbed);
  trainer_.reset();
  const std::vector<float>* wanted[] = {&model_->other.logprobs, &model_->reference.logprobs};
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const Distance distance = Measure(outcomes[i].logprobs, std::span(*wanted[i]).subspan(39, 160));
    EXPECT_LE(distance.mean, model_->limit.mean);
  }
}

// Mixed ranks and biases; fused layers.
INSTANTIATE_TEST_SUITE_P(, TrainerContract,
                         testing::Combine(testing::ValuesIn(AllTargets()),
                                          testing::Values(SeededCase{"qwen2", "int8"},
                                                          SeededCase{"phi3_short", "none"})),
                         AdaptedCaseName);

}  // namespace
}  // namespace nibble::parity
