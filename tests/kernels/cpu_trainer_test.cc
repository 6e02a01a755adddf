// What the CPU's trainer promises beyond PEFT's gradients, which tests/parity compares.
#include <cmath>
#include <string>

#include "engine/backend/cpu/cpu_backend.h"
#include "engine/backend/cpu/training/pass_rows.h"
#include "kernels/reference/optimizers.h"
#include "tests/kernels/small_decoder.h"
#include "tests/support/compare.h"

namespace nibble::test {
namespace {

// Each sequence learns its next tokens from its middle on.
TrainingPass PassOf(const std::vector<Tokens>& sequences) {
  TrainingPass pass = {.loss_scale = 0.25F};
  for (const Tokens& tokens : sequences) {
    pass.lengths.push_back(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) {
      pass.tokens.push_back(tokens[i]);
      const bool learns = i >= tokens.size() / 2 && i + 1 < tokens.size();
      pass.labels.push_back(learns ? tokens[i + 1] : kIgnoredLabel);
    }
  }
  return pass;
}

struct TrainingRun {
  TrainingRun(const Program& program, const TrainerState& state, TrainerOptions options = {},
              int threads = 1, int64_t bytes = 64 << 20)
      : backend(MakeCpuBackend(program,
                               {.threads = threads, .max_context = 16, .training_bytes = bytes})) {
    options.max_length = 256;
    options.max_rows = 512;
    trainer = backend->MakeTrainer(state, options);
  }

  double Loss(const TrainingPass& pass, double slice_seconds = 1e9) const {
    trainer->Begin(pass);
    while (!trainer->Advance(slice_seconds)) {
    }
    return trainer->Result().loss;
  }

  std::vector<float> Gradients(const TrainingPass& pass, double slice_seconds = 1e9) const {
    Loss(pass, slice_seconds);
    return trainer->ReadGradients();
  }

  std::unique_ptr<Backend> backend;
  std::unique_ptr<Trainer> trainer;
};

// Calls body(offset, size) for each A and B.
template <typename Body>
void ForEachLoraTensor(const Program& program, const Adapter& adapter, const Body& body) {
  const std::vector<LoraSite> sites = LoraSites(program);
  for (size_t i = 0; i < sites.size(); ++i) {
    const LoraPair& pair = adapter.pairs[i];
    if (pair.rank == 0) continue;
    body(pair.a, pair.rank * sites[i].cols);
    body(pair.b, pair.rank * sites[i].rows);
  }
}

// Along each tensor's gradient, plus a random direction of the same length.
void CheckAgainstDifferences(const Program& program, const Adapter& adapter) {
  const TrainingPass pass = PassOf({RandomTokens(13)});
  const auto oracle_loss = [&](const Adapter& moved) {
    const std::vector<float> scores =
        Interpreter(program, pass.tokens, moved, pass.labels).scores();
    return -std::accumulate(scores.begin(), scores.end(), 0.0);
  };
  const TrainingRun run(program, {adapter});
  EXPECT_NEAR(run.Loss(pass), oracle_loss(adapter), 1e-4);
  const std::vector<float> gradients = run.trainer->ReadGradients();
  Random random(1);
  ForEachLoraTensor(program, adapter, [&](size_t offset, int size) {
    const float* own = &gradients[offset];
    const double length = std::sqrt(std::inner_product(own, own + size, own, 0.0));
    Adapter above = adapter;
    Adapter below = adapter;
    double predicted = 0;
    for (int i = 0; i < size; ++i) {
      const double move = 0.004 * (own[i] / length + random.Normal() / std::sqrt(size));
      above.values[offset + i] += move;
      below.values[offset + i] -= move;
      predicted += 2 * move * own[i] / pass.loss_scale;
    }
    EXPECT_NEAR((oracle_loss(above) - oracle_loss(below)) / predicted, 1, 5e-3) << offset;
  });
}

TEST(CpuTrainer, MatchesDifferencesOfTheOracles) {
  Program ordered = SmallDecoder({4, 32, true});
  StoreInActOrder(ordered, 3);
  CheckAgainstDifferences(ordered, RandomAdapter(ordered, {0, 3, 0, 1}));
  const Program fused = SmallDecoder({}, /*fused=*/true);
  CheckAgainstDifferences(fused, RandomAdapter(fused, {2, 0, 5}));
}

TEST(CpuTrainer, GivesTheSameBitsHoweverItRuns) {
  const Program program = SmallDecoder({4, 32, true});
  const TrainingPass pass = PassOf({RandomTokens(210), RandomTokens(33)});
  for (const Adapter& adapter :
       {RandomAdapter(program, {4}), RandomAdapter(program, {0, 0, 0, 0, 0, 2})}) {
    const std::vector<float> want = TrainingRun(program, {adapter}).Gradients(pass);
    const TrainingRun run(program, {adapter}, {.recompute = true}, 3);
    ASSERT_TRUE(run.trainer->recomputes());
    // Neither a dropped pass nor one that only goes forward leaves anything behind.
    run.trainer->Begin(PassOf({RandomTokens(50)}));
    while (run.trainer->GradientNorm() == 0) run.trainer->Advance(0);
    run.trainer->Update({.learning_rate = 0});
    run.Loss({pass.tokens, pass.labels, pass.lengths});
    EXPECT_EQ(run.trainer->GradientNorm(), 0);
    EXPECT_TRUE(SameBits(run.Gradients(pass, 0), want));
  }
}

TEST(CpuTrainer, SharesPrefixesWithoutChangingTheResult) {
  const Tokens first = RandomTokens(30);
  Tokens second = first;
  second[17] = (second[17] + 1) % kVocabulary;
  Tokens third = second;
  third[25] = (third[25] + 1) % kVocabulary;
  const Tokens start(first.begin(), first.begin() + 9);
  const std::vector<Tokens> sequences = {first, second, {7}, third, start, first, first, first};
  EXPECT_EQ(cpu::ArrangeRows(PassOf(sequences), true).tokens.size(), 29 + 12 + 4);

  const Program program = SmallDecoder({});
  const TrainerState state = {RandomAdapter(program, {4})};
  const TrainingRun apart(program, state);
  double loss = 0;
  for (const Tokens& tokens : sequences) loss += apart.Loss(PassOf({tokens}));
  const TrainingRun together(program, state);
  EXPECT_DOUBLE_EQ(together.Loss(PassOf(sequences)), loss);
  EXPECT_TRUE(AllClose(together.trainer->ReadGradients(), apart.trainer->ReadGradients(), 1e-5));
}

TEST(CpuTrainer, UpdatesAsTheOraclesDoInTheAdaptersOwnLayout) {
  const Program program = SmallDecoder({}, /*fused=*/true);
  const Adapter adapter = RandomAdapter(program, {3, 8});
  const size_t count = adapter.values.size();
  const TrainingPass pass = PassOf({RandomTokens(12)});
  const OptimizerStep step = {.learning_rate = 0.01F, .number = 2};

  std::vector<float> moments = Random(1).Normals(2 * count, 0.1F);
  for (size_t i = count; i < 2 * count; ++i) moments[i] = std::abs(moments[i]);
  const TrainingRun adamw(program, {adapter, moments});
  const std::vector<float> gradients = adamw.Gradients(pass);
  const double squares =
      std::inner_product(gradients.begin(), gradients.end(), gradients.begin(), 0.0);
  EXPECT_NEAR(adamw.trainer->GradientNorm() / std::sqrt(squares), 1, 1e-5);
  adamw.trainer->Update(step);
  const auto middle = moments.begin() + count;
  const reference::AdamWState want = reference::AdamW(
      step, gradients, {adapter.values, {moments.begin(), middle}, {middle, moments.end()}});
  const TrainerState got = adamw.trainer->ReadState();
  EXPECT_TRUE(AllClose(got.adapter.values, want.values, 1e-6));
  EXPECT_TRUE(AllClose(std::span(got.moments).first(count), want.first_moments, 1e-6));
  EXPECT_TRUE(AllClose(std::span(got.moments).last(count), want.second_moments, 1e-6));

  const TrainingRun qpola(program, {adapter}, {.optimizer = Optimizer::kQpola});
  qpola.Loss(pass);
  qpola.trainer->Update(step);
  const std::vector<float> values = qpola.trainer->ReadState().adapter.values;
  ForEachLoraTensor(program, adapter, [&](size_t offset, int size) {
    const auto own = [=](std::span<const float> all) { return all.subspan(offset, size); };
    EXPECT_TRUE(AllClose(
        own(values),
        reference::Qpola(step, ParameterType::kF32, own(gradients), own(adapter.values)), 1e-6));
  });
}

TEST(CpuTrainer, ShortensPassesAndThenRecomputesAsMemoryShrinks) {
  const Program program = SmallDecoder({});
  const TrainerState state = {RandomAdapter(program, {4})};
  std::string outcomes;
  for (int64_t bytes = 16 << 20; bytes > 1 << 20; bytes -= bytes / 16) {
    char outcome = 'x';
    try {
      const TrainingRun run(program, state, {}, 1, bytes);
      EXPECT_GE(run.trainer->max_rows(), 256);
      outcome = run.trainer->recomputes() ? 'r' : run.trainer->max_rows() < 512 ? 's' : 'w';
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument);
    }
    if (!outcomes.ends_with(outcome)) outcomes += outcome;
  }
  EXPECT_EQ(outcomes, "wsrx");
}

TEST(CpuTrainer, RefusesAPassThatItCannotRun) {
  const Program program = SmallDecoder({});
  const TrainingRun run(program, {RandomAdapter(program, {1})});
  EXPECT_THROW(run.trainer->Begin(PassOf({RandomTokens(257)})), Error);
  EXPECT_THROW(run.trainer->Begin({{1, 2}, {2, 3}, {3}}), Error);
  EXPECT_THROW(run.trainer->Begin({{1000}, {2}, {1}}), Error);
  EXPECT_THROW(run.trainer->Begin({{1}, {kVocabulary}, {1}}), Error);
  EXPECT_EQ(run.Loss({{1, 2}, {kIgnoredLabel, kIgnoredLabel}, {2}, 1}), 0);
}

}  // namespace
}  // namespace nibble::test
