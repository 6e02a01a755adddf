// The same answer every time: on the CPU, a request's tokens and log-probabilities have the same
// bits whatever else the engine does, and however it goes about it.
#include <gtest/gtest.h>

#include <latch>

#include "engine/engine.h"
#include "engine/served_adapter.h"
#include "kernels/cpu/kernel_table.h"
#include "tests/support/compare.h"
#include "tests/support/decoder.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::test {
namespace {

constexpr int kSmallVocabulary = 80;
constexpr int kLongestText = 320;
constexpr int kMixedRanks = 20;

// Every token and log-probability that a request was told, in order.
struct Transcript {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
};

class Transcriber : public RequestSink {
 public:
  Transcriber(int num_top, Transcript& transcript, std::latch& finished)
      : num_top_(num_top), transcript_(transcript), finished_(finished) {}

  void OnEvent(RequestEvent event) override {
    EXPECT_FALSE(event.error);
    for (const auto* results : {&event.prompt_logprobs, &event.logprobs}) {
      for (const SampleResult& result : *results) {
        Record(result.chosen);
        for (int i = 0; i < num_top_; ++i) Record(result.top[i]);
      }
    }
    if (event.finish) finished_.count_down();
  }

 private:
  void Record(const TokenLogprob& entry) {
    transcript_.tokens.push_back(entry.token);
    transcript_.logprobs.push_back(entry.logprob);
  }

  int num_top_;
  Transcript& transcript_;
  std::latch& finished_;
};

// The real back end, with a given cost in place of the one that it measured.
class CostedBackend : public Backend {
 public:
  CostedBackend(const Program& program, const BackendOptions& options, const StepCost& cost)
      : inner_(MakeBackend(program, options)), info_(inner_->info()) {
    info_.cost = cost;
  }

  const BackendInfo& info() const override { return info_; }
  void Forward(const StepPlan& plan) override { inner_->Forward(plan); }
  void Sample(const SamplePlan& plan) override { inner_->Sample(plan); }
  std::span<const SampleResult> Collect() override { return inner_->Collect(); }
  void ReadLogits(int index, std::span<float> out) override { inner_->ReadLogits(index, out); }
  void LoadAdapter(int slot, const Adapter& adapter) override {
    inner_->LoadAdapter(slot, adapter);
  }

 private:
  std::unique_ptr<Backend> inner_;
  BackendInfo info_;
};

struct Circumstances {
  BackendOptions backend;
  EngineOptions engine;
  StepCost cost;
};

std::vector<Transcript> Transcribe(const Program& program, const std::vector<Request>& requests,
                                   const Circumstances& how, EngineCounters& totals) {
  std::vector<Transcript> transcripts(requests.size());
  std::latch finished(std::ssize(requests));
  Engine engine(std::make_unique<CostedBackend>(program, how.backend, how.cost),
                program.cache_windows, program.vocab_size, how.engine);
  std::vector<RequestHandle> handles;
  handles.reserve(requests.size());
  // All between two steps, so that the steps do not depend on timing.
  engine.RunInSlices([&](Backend& /*backend*/, double /*seconds*/) {
    for (size_t i = 0; i < requests.size(); ++i) {
      handles.push_back(engine.Submit(
          requests[i],
          std::make_shared<Transcriber>(requests[i].num_top_logprobs, transcripts[i], finished)));
    }
    return true;
  });
  finished.wait();
  const EngineCounters counters = engine.stats().counters;
  totals.prefix_hit_tokens += counters.prefix_hit_tokens;
  totals.preemptions += counters.preemptions;
  totals.draft_tokens += counters.draft_tokens;
  totals.accepted_draft_tokens += counters.accepted_draft_tokens;
  return transcripts;
}

// Two layers with three heads to a KV head; the second has a window.
Program WindowedDecoder(const WeightFormat& format) {
  const int width = format.two_level ? kSuperGroupCols : 64;
  const AttentionShape heads =
      format.two_level ? AttentionShape{8, 2, 32, 0.3F} : AttentionShape{6, 2, 32, 0.3F};
  Program program = RandomDecoder({2, width, width, kSmallVocabulary, heads, format, format});
  program.cache_windows.push_back(40);
  for (size_t i = program.ops.size() / 2; i < program.ops.size(); ++i) {
    if (auto* attention = std::get_if<AttentionOp>(&program.ops[i])) {
      attention->shape.window = program.cache_windows[1];
      attention->cache_group = 1;
    }
  }
  return program;
}

// Prompts share prefixes, and the first reply crosses from one segment of keys into the next. A
// bias towards two tokens makes replies repeat themselves, so that some guesses are right.
std::vector<Request> MixedRequests(Random& random) {
  std::vector<int32_t> text(240);
  for (int32_t& token : text) token = random.Int(0, kSmallVocabulary);
  std::vector<Request> requests(6);
  for (int i = 0; i < std::ssize(requests); ++i) {
    Request& request = requests[i];
    request.prompt.assign(text.begin(), i == 0 ? text.end() : text.begin() + random.Int(16, 32));
    request.prompt.push_back(random.Int(0, kSmallVocabulary));
    request.max_tokens = i == 0 ? 50 : random.Int(70, 90);
    request.num_top_logprobs = i % 3;
    request.num_prompt_top_logprobs = i == 4 ? request.num_top_logprobs : -1;
    request.sampling = {.temperature = i % 2 == 0 ? 0 : 0.5F + random.Uniform(),
                        .top_p = i == 1 ? 0.9F : 1,
                        .top_k = i == 3 ? 5 : 0,
                        .frequency_penalty = i >= 4 ? 0.05F : 0,
                        .logit_bias = {{i, 8}, {i + 1, 7}},
                        .seed = random.Bits()};
  }
  return requests;
}

// Three adapters, with ranks from 0 to kMixedRanks, for all but two of the requests.
void GiveAdapters(const Program& program, std::vector<Request>& requests, Random& random) {
  const std::vector<LoraSite> sites = LoraSites(program);
  for (const int i : {0, 1, 4}) {
    std::vector<LoraPair> pairs(sites.size());
    for (LoraPair& pair : pairs) pair = {random.Int(0, kMixedRanks + 1), random.Uniform()};
    Adapter adapter = LayOutAdapter(sites, pairs);
    adapter.values = random.Normals(adapter.values.size(), 0.1F);
    requests[i].adapter = std::make_shared<ServedAdapter>("", std::move(adapter));
  }
  requests[3].adapter = requests[0].adapter;
}

Circumstances RandomCircumstances(int trial, BackendOptions options, Random& random) {
  options.threads = random.Int(1, 6);
  options.max_sequences = trial == 0 ? 6 : random.Int(2, 7);
  options.max_step_tokens = random.Int(0, 2) == 0 ? random.Int(8, 24) : random.Int(24, 200);
  if (options.max_adapters > 0) options.max_adapters = 3 - trial;
  // The first trial has room for the short requests to start together, but not to end so.
  options.kv_cache_tokens = trial == 0 ? kLongestText : random.Int(kLongestText, 1000);
  return {options,
          {.prefix_caching = trial != 0, .speculation = trial != 1},
          {.seconds_per_step = 1,
           .seconds_per_token = 0.01,
           .budget_seconds = trial == 0 ? 0 : random.Uniform()}};
}

void ExpectTheSameAnswers(const WeightFormat& format, const char* kernels, uint64_t seed,
                          bool with_adapters = false) {
  SCOPED_TRACE(FormatName(format) + ", " + kernels);
  Random random(seed);
  const Program program = WindowedDecoder(format);
  std::vector<Request> requests = MixedRequests(random);
  if (with_adapters) GiveAdapters(program, requests, random);
  const BackendOptions alone = {.device = Device::kCpu,
                                .threads = 1,
                                .max_context = kLongestText,
                                .max_sequences = 1,
                                .max_step_tokens = kLongestText,
                                .cpu_kernels = kernels,
                                .max_adapters = with_adapters ? 1 : 0,
                                .max_adapter_rank = kMixedRanks};
  EngineCounters totals;
  const std::vector<Transcript> want = Transcribe(
      program, requests, {alone, {.prefix_caching = false, .speculation = false}}, totals);
  for (int trial = 0; trial < 3; ++trial) {
    const std::vector<Transcript> got =
        Transcribe(program, requests, RandomCircumstances(trial, alone, random), totals);
    for (size_t i = 0; i < requests.size(); ++i) {
      ASSERT_GE(std::ssize(want[i].tokens), requests[i].max_tokens);
      EXPECT_EQ(got[i].tokens, want[i].tokens) << "trial " << trial << ", request " << i;
      EXPECT_TRUE(SameBits(got[i].logprobs, want[i].logprobs))
          << "trial " << trial << ", request " << i;
    }
  }
  // Each circumstance did arise.
  EXPECT_GT(totals.prefix_hit_tokens, 0);
  EXPECT_GT(totals.preemptions, 0);
  EXPECT_GT(totals.accepted_draft_tokens, 0);
  EXPECT_GT(totals.draft_tokens, totals.accepted_draft_tokens);
}

TEST(SameAnswer, WithEveryWeightFormat) {
  std::vector<WeightFormat> formats = {{.type = DType::kBF16}, {4, 32}, {4, 64, true}, {8, 32}};
  formats.insert(formats.end(), std::begin(kGgufFormats), std::end(kGgufFormats));
  uint64_t seed = 0;
  for (const WeightFormat& format : formats) ExpectTheSameAnswers(format, "auto", ++seed);
}

TEST(SameAnswer, WithEveryInstructionSet) {
  // AVX2 has products of its own for the K formats.
  const WeightFormat q4_k = {.bits = 4, .group_size = 32, .has_offsets = true, .two_level = true};
  for (const cpu::KernelTable* kernels : cpu::SupportedKernels()) {
    ExpectTheSameAnswers({4, 32, true}, kernels->name, 100);
    ExpectTheSameAnswers(q4_k, kernels->name, 101);
  }
}

TEST(SameAnswer, WithAdapters) {
  ExpectTheSameAnswers({.type = DType::kBF16}, "auto", 200, /*with_adapters=*/true);
  for (const cpu::KernelTable* kernels : cpu::SupportedKernels()) {
    ExpectTheSameAnswers({4, 32, true}, kernels->name, 201, /*with_adapters=*/true);
  }
}

}  // namespace
}  // namespace nibble::test
