// The quantizer and the evaluator, on the seeded models of every family.
#include "engine/quantize/quantizer.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "engine/base/files.h"
#include "engine/checkpoint/staged_folder.h"
#include "engine/evaluate/perplexity.h"
#include "engine/quantize/calibration.h"
#include "engine/quantize/rounding.h"
#include "tests/checkpoint/refusal.h"
#include "tests/parity/harness.h"
#include "tests/parity/seeded_checkpoint.h"
#include "tests/support/random.h"

namespace nibble::quantize {
namespace {

constexpr WeightFormat kFourBits = {.bits = 4, .group_size = 32, .has_zeros = true};

class FloatMatrix final : public WeightSource {
 public:
  FloatMatrix(int rows, int cols, std::vector<float> values)
      : WeightSource(rows, cols, {.type = DType::kF32}), values_(std::move(values)) {}

  void ReadRows(int begin, int end, const WeightRows& out) const override {
    std::copy_n(values_.begin() + begin * cols(), (end - begin) * cols(),
                reinterpret_cast<float*>(out.values));
  }

 private:
  std::vector<float> values_;
};

// Of plain or 4-bit weights.
std::vector<float> Expand(const WeightSource& weights) {
  const WeightFormat& format = weights.format();
  if (!format.quantized()) return ReadPlainRows(weights, 0, weights.rows());
  WeightRowBuffer buffer(format, weights.rows(), weights.cols());
  const WeightRows rows = buffer.rows();
  weights.ReadRows(0, weights.rows(), rows);
  std::vector<float> values(static_cast<size_t>(weights.rows()) * weights.cols());
  for (size_t i = 0; i < values.size(); ++i) {
    const int level = rows.values[i / 2] >> (i % 2 * 4) & 15;
    const size_t group = i / format.group_size;
    values[i] = rows.scales[group] * static_cast<float>(level - rows.zeros[group]);
  }
  return values;
}

class RoundingTest : public testing::Test {
 protected:
  static constexpr int kRows = 32;
  static constexpr int kCols = 96;

  // Inputs of uneven sizes, mostly along a few directions, as a model's are. One is always 0.
  std::vector<float> Inputs(int tokens) {
    std::vector<float> inputs;
    for (int token = 0; token < tokens; ++token) {
      const std::vector<float> causes = random_.Normals(8);
      for (int col = 0; col < kCols; ++col) {
        const float value = causes[col % 8] - causes[col % 5] + 0.3F * random_.Normal();
        inputs.push_back(col == 40 ? 0 : value * static_cast<float>(1 + col % 7));
      }
    }
    return inputs;
  }

  Feedback FeedbackOf(std::span<const float> inputs) const {
    const std::span<const float> samples[] = {inputs.first(kCols), inputs.subspan(kCols)};
    return ComputeFeedback(workers_, samples, kCols);
  }

  double OutputError(const Feedback* feedback, std::span<const float> inputs) const {
    const std::vector<float> rounded =
        Expand(*RoundMatrix(workers_, FloatMatrix(kRows, kCols, weights_), kFourBits, feedback));
    double squares = 0;
    for (size_t at = 0; at < inputs.size(); at += kCols) {
      for (int row = 0; row < kRows * kCols; row += kCols) {
        double error = 0;
        for (int i = 0; i < kCols; ++i) {
          error += (rounded[row + i] - weights_[row + i]) * inputs[at + i];
        }
        squares += error * error;
      }
    }
    return squares;
  }

  cpu::ThreadPool pool_{2};
  const Workers workers_ = {{*cpu::SupportedKernels().front(), pool_}};
  test::Random random_{1};
  std::vector<float> weights_ = random_.Normals(size_t{kRows} * kCols, 0.1F);
};

TEST_F(RoundingTest, FeedbackFactorsTheProductsOfInputs) {
  const std::vector<float> inputs = Inputs(300);
  const Feedback feedback = FeedbackOf(inputs);
  const auto share = [&](int j, int k) -> double {
    const Feedback::Block& block = feedback.blocks[k / kPanelRows];
    const int end = (k / kPanelRows + 1) * kPanelRows;
    if (j < end) return block.within[k % kPanelRows][j % kPanelRows];
    return block.later[k % kPanelRows * (kCols - end) + j - end];
  };
  // The diagonal is damped, so it is left out.
  for (int i = 0; i < kCols; ++i) {
    for (int j = 0; j < i; ++j) {
      double want = 0;
      for (size_t at = 0; at < inputs.size(); at += kCols) {
        want += inputs[at + feedback.columns[i]] * inputs[at + feedback.columns[j]];
      }
      double got = 0;
      for (int k = 0; k <= j; ++k) {
        got += share(i, k) * feedback.costs[feedback.columns[k]] * share(j, k);
      }
      ASSERT_NEAR(got, want, 0.05) << i << ", " << j;  // The largest are above 10,000.
    }
  }
}

TEST_F(RoundingTest, FeedbackCutsTheErrorOnOtherInputs) {
  const std::vector<float> held_out = Inputs(100);
  const double nearest = OutputError(nullptr, held_out);
  const Feedback plenty = FeedbackOf(Inputs(1000));
  EXPECT_LT(OutputError(&plenty, held_out), 0.3 * nearest);
  const Feedback fewer_than_columns = FeedbackOf(Inputs(40));
  EXPECT_LT(OutputError(&fewer_than_columns, held_out), 0.7 * nearest);
}

TEST_F(RoundingTest, ZerosStayZero) {
  std::fill_n(weights_.begin(), kCols, 0.0F);
  const Feedback feedback = FeedbackOf(std::vector<float>(size_t{4} * kCols));
  const std::vector<float> rounded =
      Expand(*RoundMatrix(workers_, FloatMatrix(kRows, kCols, weights_), kFourBits, &feedback));
  for (int i = 0; i < kRows * kCols; ++i) ASSERT_NEAR(rounded[i], weights_[i], i < kCols ? 0 : 0.1);
}

TEST_F(RoundingTest, RefusesWhatIsNotFinite) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), -Limits::infinity(), 1e30F}) {
    weights_[200] = bad;
    EXPECT_TRUE(test::IsRefused([&] { OutputError(nullptr, {}); }, "not finite, or too large"));
    std::vector<float> inputs = Inputs(3);
    inputs[200] = bad;
    EXPECT_TRUE(test::IsRefused([&] { FeedbackOf(inputs); }, "not finite"));
  }
}

// A seeded model in a folder, and room for what is made of it.
struct Workshop {
  explicit Workshop(const std::string& name, const std::string& changes = "{}")
      : recipe("tests/parity/expected/seeded/" + name + ".json") {
    parity::WriteSeededCheckpoint(recipe, source, changes);
    plain = LoadModel(source.path(), Quantization::kNone, 384).program;
    text = parity::ReadReference(recipe, "none").tokens;
  }

  Program Make(const std::string& name, const QuantizeOptions& options) const {
    QuantizeModel(source.path(), plain, room.path() / name, options);
    return LoadModel(room.path() / name, Quantization::kNone, 384).program;
  }

  const std::string recipe;
  const TemporaryFolder source;
  const TemporaryFolder room;
  Program plain;
  TokenWindow text;
};

const BackendOptions kOneCpuThread = {.device = Device::kCpu, .threads = 1};

double KlFrom(const Program& reference, const Program& model, const TokenWindow& text) {
  const EvaluatedModel other = {reference, kOneCpuThread};
  return Evaluate({model, kOneCpuThread}, &other, {&text, 1}).comparison->kl_divergence;
}

class FamilyQuantizerTest : public testing::TestWithParam<const char*> {};

TEST_P(FamilyQuantizerTest, CalibrationBringsTheModelCloser) {
  const Workshop shop(GetParam());
  const TokenWindow text(shop.text.begin(), shop.text.begin() + 100);
  const double rounded = KlFrom(shop.plain, shop.Make("rounded", {.threads = 1}), text);
  const double calibrated =
      KlFrom(shop.plain, shop.Make("calibrated", {.calibration = {text}, .threads = 1}), text);
  EXPECT_LT(rounded, 0.5);
  EXPECT_LT(calibrated, 0.7 * rounded);
}

// Stopping before every linear layer, it must arrive at the back end's logits.
TEST_P(FamilyQuantizerTest, CalibrationComputesWhatIsServed) {
  Workshop shop(GetParam());
  const TokenWindow text(shop.text.begin(), shop.text.begin() + 100);
  const std::span<Op> ops = shop.plain.ops;
  cpu::ThreadPool pool(1);
  const Workers workers = {{*cpu::SupportedKernels().front(), pool}};
  CalibrationRun run(workers, shop.plain, {&text, 1});
  size_t done = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    auto* linear = std::get_if<LinearOp>(&ops[i]);
    if (linear == nullptr) continue;
    linear->weights = Quantize(linear->weights, Quantization::kInt4, linear->site);
    if (std::holds_alternative<LinearOp>(ops[i - 1])) continue;
    run.Advance(ops.subspan(done, i - done), linear->in);
    done = i;
  }
  const LogitsOp& last = std::get<LogitsOp>(ops.back());
  const int width = last.head->cols();
  const auto state = run.Advance(ops.subspan(done, ops.size() - 1 - done), last.in)[0].last(width);

  BackendOptions options = kOneCpuThread;
  options.max_context = options.max_step_tokens = 128;
  const auto backend = MakeBackend(shop.plain, options);
  backend->Forward({.tokens = text,
                    .chunks = {{.num_rows = 100, .num_keys = 100}},
                    .page_tables = {shop.plain.cache_windows.size(), {0, 1, 2, 3, 4, 5, 6}},
                    .logit_rows = {99}});
  std::vector<float> logits(shop.plain.vocab_size);
  backend->ReadLogits(0, logits);
  const std::vector<float> head = Expand(*last.head);
  for (int token = 0; token < shop.plain.vocab_size; ++token) {
    const double got = std::inner_product(state.begin(), state.end(), &head[token * width], 0.0);
    ASSERT_NEAR(got, logits[token], 1e-3) << token;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeded, FamilyQuantizerTest,
                         testing::Values("smollm2", "qwen2", "qwen3", "phi4_mini",
                                         "gemma3_wrapped"));

TEST(QuantizerTest, RoundsAnFp16ModelAsServingDoes) {
  const Workshop shop("phi3_short", R"({"torch_dtype": "float16"})");
  const Program stored = shop.Make("rounded", {.threads = 1});
  const Program served = LoadModel(shop.source.path(), Quantization::kInt4, 384).program;
  for (size_t i = 0; i < stored.ops.size(); ++i) {
    const auto* linear = std::get_if<LinearOp>(&stored.ops[i]);
    if (linear == nullptr) continue;
    EXPECT_TRUE(Expand(*linear->weights) == Expand(*std::get<LinearOp>(served.ops[i]).weights))
        << linear->site;
  }
  EXPECT_EQ(std::get<LogitsOp>(stored.ops.back()).head->format().bits, 8);
}

TEST(QuantizerTest, ThreadsChangeNoByte) {
  const Workshop shop("mistral");
  const std::vector<TokenWindow> windows = {{1, 2, 3}, {shop.text.begin(), shop.text.begin() + 40}};
  shop.Make("one", {.calibration = windows, .threads = 1});
  shop.Make("three", {.calibration = windows, .threads = 3});
  EXPECT_TRUE(ReadTextFile(shop.room.path() / "one/model.safetensors") ==
              ReadTextFile(shop.room.path() / "three/model.safetensors"));
}

TEST(QuantizerTest, LeavesNothingWhenStopped) {
  const Workshop shop("mistral");
  std::atomic<bool> stop = false;
  for (const double when : {0.0, 1.0}) {
    stop = false;
    const auto progress = [&](double share) { stop = share >= when; };
    EXPECT_THROW(shop.Make("out", {.threads = 2, .progress = progress, .stop = &stop}), Error);
    EXPECT_TRUE(std::filesystem::is_empty(shop.room.path()));
  }
}

TEST(StagedFolderTest, KeepsBothWhenTheNameIsTakenMeanwhile) {
  const TemporaryFolder room;
  std::filesystem::path staged;
  {
    StagedFolder folder(room.path() / "out/");
    staged = room.Write(folder.path() / "file", "ours");
    room.Write("out/file", "theirs");
    EXPECT_THROW(folder.Publish(), Error);
  }
  EXPECT_EQ(ReadTextFile(staged), "ours");
  EXPECT_EQ(ReadTextFile(room.path() / "out/file"), "theirs");
}

class PerplexityTest : public testing::TestWithParam<parity::Target> {};

TEST_P(PerplexityTest, IsThatOfTransformers) {
  if (const auto reason = GetParam().WhyNot()) GTEST_SKIP() << *reason;
  const Workshop shop("qwen2");  // It has two cache groups.
  const std::vector<float> logprobs = parity::ReadReference(shop.recipe, "none").logprobs;
  const std::vector<TokenWindow> windows = {{shop.text.begin(), shop.text.begin() + 66}, shop.text};
  const double sum = std::accumulate(logprobs.begin(), logprobs.begin() + 65, 0.0) +
                     std::accumulate(logprobs.begin(), logprobs.end(), 0.0);

  const EvaluatedModel reference = {shop.plain, kOneCpuThread};
  const Evaluation got = Evaluate({shop.plain, GetParam().options}, &reference, windows);
  ASSERT_EQ(got.num_tokens, 65 + std::ssize(logprobs));
  const double limit = GetParam().is_cpu() ? 1e-3 : 1e-2;
  EXPECT_NEAR(std::log(got.perplexity), -sum / static_cast<double>(got.num_tokens), limit);
  EXPECT_LE(got.comparison->kl_divergence, GetParam().is_cpu() ? 0 : 1e-2);
  EXPECT_GE(got.comparison->top1_agreement, GetParam().is_cpu() ? 1 : 0.9);
}

INSTANTIATE_TEST_SUITE_P(Targets, PerplexityTest, testing::ValuesIn(parity::AllTargets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace nibble::quantize
