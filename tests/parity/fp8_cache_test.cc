// What an fp8 KV cache does to log-probabilities and to memory.
#include <gtest/gtest.h>

#include "engine/base/error.h"
#include "tests/parity/harness.h"
#include "tests/parity/seeded_checkpoint.h"

namespace nibble::parity {
namespace {

std::string SeededPath(const std::string& name) {
  return "tests/parity/expected/seeded/" + name + ".json";
}

Program LoadSeeded(const std::string& name, const TemporaryFolder& folder) {
  WriteSeededCheckpoint(SeededPath(name), folder);
  return LoadModel(folder.path(), Quantization::kNone).program;
}

TEST(Fp8CacheOnCpu, IsRefused) {
  const TemporaryFolder folder;
  const Program program = LoadSeeded("smollm2", folder);
  EXPECT_THROW(
      MakeBackend(program, {.device = Device::kCpu, .fp8_kv_cache = true, .max_context = 64}),
      Error);
}

class Fp8Cache : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    if (const auto reason = GetParam().WhyNot()) GTEST_SKIP() << *reason;
  }

  static BackendOptions Options(bool fp8, int step_tokens = 512) {
    BackendOptions options = GetParam().options;
    options.fp8_kv_cache = fp8;
    options.max_context = 512;
    options.max_sequences = 1;
    options.max_step_tokens = step_tokens;
    options.kv_cache_tokens = 1024;
    return options;
  }

  // Steps of 8 tokens take the kernels of decoding. `simulated` is the mean error that
  // simulate_fp8_cache.py finds; which way each number rounds differs from it, and so may the mean.
  static void ExpectNoWorse(const std::string& name, const Program& program,
                            const Reference& reference, double simulated) {
    for (const int step_tokens : {512, 8}) {
      Engine engine = StartEngine(program, Options(true, step_tokens));
      const Distance distance = Measure(Score(engine, reference.tokens), reference.logprobs);
      Report(name + " in steps of " + std::to_string(step_tokens), distance);
      EXPECT_LE(distance.mean, 1.3 * simulated);
    }
  }
};

TEST_P(Fp8Cache, TakesHalfTheMemory) {
  const TemporaryFolder folder;
  const Program program = LoadSeeded("smollm2", folder);
  EXPECT_EQ(2 * MakeBackend(program, Options(true))->info().kv_cache_bytes,
            MakeBackend(program, Options(false))->info().kv_cache_bytes);
}

TEST_P(Fp8Cache, SeededModels) {
  const std::pair<std::string, double> models[] = {{"llama2_odd_widths", 0.0498},
                                                   {"llama3", 0.1515},
                                                   {"mistral", 0.1405},
                                                   {"qwen2", 0.1031},
                                                   {"qwen3", 0.1205},
                                                   {"smollm2", 0.1429}};
  for (const auto& [name, simulated] : models) {
    const TemporaryFolder folder;
    ExpectNoWorse(name, LoadSeeded(name, folder), ReadReference(SeededPath(name), "none"),
                  simulated);
  }
}

TEST_P(Fp8Cache, CutModel) {
  const auto folder = PathFromEnvironment("NIBBLE_TEST_CUT_MODEL");
  if (!folder) GTEST_SKIP() << "NIBBLE_TEST_CUT_MODEL is not set; `make_expected.py cut` makes one";
  ExpectNoWorse("cut model", LoadModel(*folder, Quantization::kNone).program,
                ReadReference(*folder / "expected.json", "none"), 0.1129);
}

std::vector<Target> GpuTargets() {
  std::vector<Target> targets = AllTargets();
  std::erase_if(targets, [](const Target& target) { return target.is_cpu(); });
  return targets;
}

INSTANTIATE_TEST_SUITE_P(, Fp8Cache, testing::ValuesIn(GpuTargets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace nibble::parity
