// Times the CPU back end on a model of a real shape with seeded weights, against this machine's
// measured memory bandwidth. bench_cpu_kernels checks and times the kernels one by one.
//
//   bench_cpu_model [360m|1.7b] [int4|int8|bf16] [threads=N] [context=N]
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

#include "bench/cpu_timing.h"
#include "engine/backend/cpu/cpu_backend.h"
#include "engine/backend/cpu/host_limits.h"
#include "tests/support/decoder.h"

namespace nibble::bench {
namespace {

constexpr int kStreams = 16;
constexpr int kShortContext = 128;
constexpr int kPrompt = 512;

struct Settings {
  test::DecoderShape shape = {.layers = 32,
                              .hidden = 960,
                              .mlp = 2560,
                              .vocab = 49152,
                              .attention = {15, 5, 64, 0.125F},
                              .format = {4, 32, true},
                              .head_format = {8, 32, false}};
  int threads = cpu::UsableThreads();
  int long_context = 4096;
};

bool Parse(const std::string& word, Settings& settings) {
  test::DecoderShape& shape = settings.shape;
  if (word == "1.7b") {
    shape = {24, 2048, 8192, 49152, {32, 32, 64, 0.125F}, shape.format, shape.head_format};
  } else if (word == "int8") {
    shape.format = shape.head_format;
  } else if (word == "bf16") {
    shape.format = shape.head_format = {.type = DType::kBF16};
  } else if (word.starts_with("threads=")) {
    return (settings.threads = std::stoi(word.substr(std::strlen("threads=")))) > 0;
  } else if (word.starts_with("context=")) {
    return (settings.long_context = std::stoi(word.substr(std::strlen("context=")))) >= kPrompt;
  } else {
    return word == "360m" || word == "int4";
  }
  return true;
}

// Steps over sequences that each own a run of pages.
class Stepper {
 public:
  Stepper(Backend& backend, int max_keys)
      : backend_(backend), pages_each_(cpu::DivideUp(max_keys, backend.info().page_size)) {}

  // Runs positions [begin, end) of the first `num_sequences`, and samples after each.
  void Step(int num_sequences, int begin, int end) {
    StepPlan plan = {.page_tables = {{}}};
    std::vector<int32_t>& table = plan.page_tables[0];
    for (int sequence = 0; sequence < num_sequences; ++sequence) {
      plan.chunks.push_back({static_cast<int32_t>(plan.tokens.size()), end - begin, end,
                             static_cast<int32_t>(table.size())});
      for (int i = begin; i < end; ++i) plan.tokens.push_back(i + sequence);
      for (int page = 0; page * backend_.info().page_size < end; ++page) {
        table.push_back(sequence * pages_each_ + page);
      }
      plan.logit_rows.push_back(static_cast<int32_t>(plan.tokens.size()) - 1);
    }
    backend_.Forward(plan);
    backend_.Sample({.rows = std::vector<SampleRow>(num_sequences)});
    for (const SampleResult& result : backend_.Collect()) {
      if (result.chosen.token == kNoToken) throw std::runtime_error("the logits are not finite");
    }
  }

  // Gives every sequence keys and values of its own, so that reading them costs what it should.
  // Writing one token into each page does that at a sixteenth of the cost of a prefill.
  void TouchPages(int num_sequences, int num_keys) {
    const int page_size = backend_.info().page_size;
    const int num_pages = cpu::DivideUp(num_keys, page_size);
    for (int page = 0; page < num_pages; ++page) {
      StepPlan plan = {.page_tables = {{}}};
      for (int sequence = 0; sequence < num_sequences; ++sequence) {
        plan.tokens.push_back(page);
        plan.chunks.push_back({sequence, 1, 1, sequence});
        plan.page_tables[0].push_back(sequence * pages_each_ + page);
      }
      backend_.Forward(plan);
      backend_.Sample({});
      backend_.Collect();
    }
  }

 private:
  Backend& backend_;
  int pages_each_;
};

void Run(const Settings& settings) {
  const Timer timer(settings.threads);
  const Program program = test::RandomDecoder(settings.shape);
  const int max_keys = settings.long_context + 1;
  const BackendOptions options = {.threads = settings.threads,
                                  .max_context = max_keys,
                                  .max_step_tokens = kPrompt,
                                  .kv_cache_tokens = int64_t{kStreams} * (max_keys + 16)};
  std::unique_ptr<Backend> backend;
  const double load_seconds = timer.Once([&] { backend = MakeCpuBackend(program, options); });
  const BackendInfo& info = backend->info();
  std::printf("%s; %.0f MB of weights packed in %.2f s\n", info.device.c_str(),
              info.weight_bytes / 1e6, load_seconds);

  std::printf("predicted: decode %.1f, prefill %.1f tokens/s\n",
              1 / (info.cost.seconds_per_step + info.cost.seconds_per_token),
              1 / (info.cost.seconds_per_token + info.cost.seconds_per_pair * kPrompt / 2));

  cpu::ThreadPool pool(settings.threads);
  const double bandwidth = MeasureReadBandwidth(pool, timer);
  const AttentionShape& heads = settings.shape.attention;
  const double key_bytes = 4.0 * settings.shape.layers * heads.num_kv_heads * heads.head_dim;
  Stepper stepper(*backend, max_keys);
  const auto decode = [&](int streams, int context, int repeats) {
    stepper.TouchPages(streams, context + 1);
    const double seconds =
        timer.Median(repeats, [&] { stepper.Step(streams, context, context + 1); });
    const double rate = (info.weight_bytes + key_bytes * streams * context) / seconds;
    std::printf("decode  %2d x %4d keys  %7.1f tokens/s  %5.1f GB/s  %3.0f%% of the bandwidth\n",
                streams, context, streams / seconds, rate / 1e9, 100 * rate / bandwidth);
  };
  const auto prefill = [&](int tokens, int repeats) {
    const double seconds = timer.Median(repeats, [&] {
      for (int i = 0; i < tokens; i += kPrompt) stepper.Step(1, i, std::min(i + kPrompt, tokens));
    });
    std::printf("prefill    %5d       %7.1f tokens/s\n", tokens, tokens / seconds);
  };
  decode(1, kShortContext, 31);
  decode(kStreams, kShortContext, 9);
  prefill(kPrompt, settings.long_context > kPrompt ? 3 : 1);
  if (settings.long_context == kPrompt) return;
  prefill(settings.long_context, 1);
  decode(1, settings.long_context, 15);
  decode(kStreams, settings.long_context, 3);
}

}  // namespace
}  // namespace nibble::bench

int main(int argc, char** argv) try {
  nibble::bench::Settings settings;
  for (int i = 1; i < argc; ++i) {
    if (nibble::bench::Parse(argv[i], settings)) continue;
    std::fprintf(stderr, "usage: %s [360m|1.7b] [int4|int8|bf16] [threads=N] [context=N>=512]\n",
                 argv[0]);
    return 2;
  }
  nibble::bench::Run(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
