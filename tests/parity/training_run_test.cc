// Whole training runs on the CPU back end.
#include <gtest/gtest.h>

#include "engine/training/train.h"
#include "tests/parity/seeded_model.h"
#include "tests/support/compare.h"

namespace nibble::parity {
namespace {

// Four prompts, each with a reply of its own to learn by heart.
Dataset RepliesToLearn() {
  Dataset dataset;
  for (int32_t i = 0; i < 4; ++i) {
    dataset.examples.push_back({{{1, 10 + i, 2, 20 + i, 3}, {false, false, false, true, true}}});
  }
  return dataset;
}

class TrainingRuns : public testing::TestWithParam<Optimizer> {};

TEST_P(TrainingRuns, LearnOnTheCpuAndResumeToTheBit) {
  SeededModel model(AllTargets().front(), {"smollm2", "int4"});
  model.options.training_bytes = 64 << 20;
  Engine engine = StartEngine(model.program, model.options);
  const std::vector<LoraSite> sites = LoraSites(model.program);
  const Dataset data = RepliesToLearn();
  std::vector<StepReport> reports;
  TrainingTask task{
      .sites = sites,
      .training = &data,
      .validation = &data,
      .hyperparameters = ChooseHyperparameters(
          {.n_epochs = 20, .learning_rate = 5e-3, .optimizer = GetParam()}, 16, 4, sites),
      .on_step = [&reports](const StepReport& report) { reports.push_back(report); }};
  const Adapter whole = *Train(engine, task);
  EXPECT_EQ(reports.front().training.accuracy, 0);
  EXPECT_EQ(reports.back().full_validation->accuracy, 1);

  const TemporaryFolder folder;
  task.checkpoint_file = folder.path() / "checkpoint";
  std::stop_source stop;
  task.on_step = [&stop](const StepReport& report) {
    if (report.step == 7) stop.request_stop();
  };
  ASSERT_FALSE(Train(engine, task, stop.get_token()));
  EXPECT_TRUE(test::SameBits(Train(engine, task)->values, whole.values));
}

INSTANTIATE_TEST_SUITE_P(, TrainingRuns, testing::Values(Optimizer::kAdamW, Optimizer::kQpola),
                         [](const auto& info) {
                           return info.param == Optimizer::kAdamW ? "AdamW" : "Qpola";
                         });

}  // namespace
}  // namespace nibble::parity
