// Times the CPU back end on a whole model, against this machine's measured memory bandwidth.
// bench_cpu_kernels checks and times the kernels one by one.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>

#include "bench/cpu_timing.h"
#include "engine/backend/cpu/cpu_backend.h"
#include "engine/backend/cpu/host_limits.h"
#include "engine/model/model.h"
#include "tests/support/decoder.h"

namespace nibble::bench {
namespace {

constexpr const char* kUsage = R"(usage: bench_cpu_model [WORD]...
  PATH                  a GGUF file or a model's folder; else seeded weights of
  360m 1.7b             SmolLM2's shapes, as
  int4 q4_0 q4_k int8 bf16
  threads=N,...         kernels=NAME          context=N (4096, at least 512)
  only=ROW,...          of bandwidth, decode, batch, drafts, prefill, long-decode, long-prefill
)";

constexpr int kStreams = 16;
constexpr int kShortContext = 128;
constexpr int kPrompt = 512;

struct Settings {
  std::filesystem::path model;
  test::DecoderShape shape = {.layers = 32,
                              .hidden = 960,
                              .mlp = 2560,
                              .vocab = 49152,
                              .attention = {15, 5, 64, 0.125F},
                              .format = {4, 32, true},
                              .head_format = {8, 32, false}};
  std::vector<int> threads = {cpu::UsableThreads()};
  std::string kernels;
  int long_context = 4096;
  std::set<std::string> rows = {"bandwidth", "decode",      "batch",       "drafts",
                                "prefill",   "long-decode", "long-prefill"};
};

bool ParseOption(const std::string& name, const std::string& value, Settings& settings) {
  std::vector<std::string> items;
  std::istringstream list(value);
  for (std::string item; std::getline(list, item, ',');) items.push_back(item);
  if (items.empty()) return false;
  if (name == "threads") {
    settings.threads.clear();
    for (const std::string& item : items) settings.threads.push_back(std::stoi(item));
    return std::ranges::min(settings.threads) > 0;
  }
  if (name == "only") {
    settings.rows = {items.begin(), items.end()};
    return std::ranges::includes(Settings().rows, settings.rows);
  }
  if (name == "context") return (settings.long_context = std::stoi(value)) >= kPrompt;
  settings.kernels = value;
  return name == "kernels";
}

bool Parse(const std::string& word, Settings& settings) {
  test::DecoderShape& shape = settings.shape;
  if (word == "1.7b") {
    shape = {24, 2048, 8192, 49152, {32, 32, 64, 0.125F}, shape.format, shape.head_format};
  } else if (word == "q4_0") {
    shape.format = {4, 32};
  } else if (word == "q4_k") {
    shape.format = {.bits = 4, .group_size = 32, .has_offsets = true, .two_level = true};
    shape.head_format = {.bits = 6, .group_size = 16, .two_level = true};
  } else if (word == "int8") {
    shape.format = shape.head_format;
  } else if (word == "bf16") {
    shape.format = shape.head_format = {.type = DType::kBF16};
  } else if (std::filesystem::exists(word)) {
    settings.model = word;
  } else if (const size_t equals = word.find('='); equals != std::string::npos) {
    return ParseOption(word.substr(0, equals), word.substr(equals + 1), settings);
  } else {
    return word == "360m" || word == "int4";
  }
  return true;
}

Program MakeProgram(const Settings& settings) {
  if (!settings.model.empty()) return LoadModel(settings.model, Quantization::kNone).program;
  if (settings.shape.format.two_level && settings.shape.hidden % kSuperGroupCols != 0) {
    throw std::invalid_argument("q4_k needs the widths of 1.7b");
  }
  return test::RandomDecoder(settings.shape);
}

// What a decoding row reads of the cache.
double CacheBytesRead(const Program& program, int context) {
  double bytes = 0;
  for (const Op& op : program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      const AttentionShape& shape = attention->shape;
      const int keys = shape.window > 0 ? std::min(shape.window, context) : context;
      bytes += 2.0 * sizeof(uint16_t) * shape.num_kv_heads * shape.head_dim * keys;
    }
  }
  return bytes;
}

// Steps over sequences that each own a run of pages.
class Stepper {
 public:
  Stepper(Backend& backend, const Program& program)
      : backend_(backend), num_groups_(program.cache_windows.size()) {}

  // Runs positions [begin, end) of each sequence, and samples after its last `num_sampled`.
  void Step(int num_sequences, int begin, int end, int num_sampled = 1) {
    StepPlan plan;
    std::vector<int32_t> table;
    for (int sequence = 0; sequence < num_sequences; ++sequence) {
      plan.chunks.push_back({static_cast<int32_t>(plan.tokens.size()), end - begin, end,
                             static_cast<int32_t>(table.size())});
      for (int i = begin; i < end; ++i) {
        if (i >= end - num_sampled) plan.logit_rows.push_back(std::ssize(plan.tokens));
        plan.tokens.push_back(i % kPrompt + sequence);
      }
      for (int page = 0; page < PagesFor(end); ++page) table.push_back(std::ssize(table));
    }
    Run(plan, table);
  }

  // Gives every sequence keys and values of its own, so that reading them costs what it should.
  // Writing one token into each page does that at a sixteenth of the cost of a prefill.
  void TouchPages(int num_sequences, int num_keys) {
    while (num_touched_ < num_sequences * PagesFor(num_keys)) {
      StepPlan plan;
      std::vector<int32_t> table;
      for (int row = 0; row < kStreams; ++row) {
        plan.tokens.push_back(row);
        plan.chunks.push_back({row, 1, 1, row});
        table.push_back(num_touched_++);
      }
      Run(plan, table);
    }
  }

 private:
  int PagesFor(int num_keys) const { return cpu::DivideUp(num_keys, backend_.info().page_size); }

  void Run(StepPlan& plan, const std::vector<int32_t>& table) {
    plan.page_tables.assign(num_groups_, table);
    backend_.Forward(plan);
    backend_.Sample({.rows = std::vector<SampleRow>(plan.logit_rows.size())});
    for (const SampleResult& result : backend_.Collect()) {
      if (result.chosen.token == kNoToken) throw std::runtime_error("the logits are not finite");
    }
  }

  Backend& backend_;
  size_t num_groups_;
  int num_touched_ = 0;
};

// The measurements of one back end.
class ModelBench {
 public:
  ModelBench(Backend& backend, const Program& program, const Timer& timer, double bandwidth)
      : program_(program),
        info_(backend.info()),
        timer_(timer),
        bandwidth_(bandwidth),
        stepper_(backend, program) {}

  void Decode(int streams, int context, int repeats) {
    stepper_.TouchPages(streams, context + 1);
    const double seconds =
        timer_.Median(repeats, [&] { stepper_.Step(streams, context, context + 1); });
    const double rate =
        (info_.weight_bytes + streams * CacheBytesRead(program_, context)) / seconds;
    std::printf("decode  %2d x %4d keys  %7.1f tokens/s  %5.1f GB/s", streams, context,
                streams / seconds, rate / 1e9);
    if (bandwidth_ > 0) std::printf("  %3.0f%% of the bandwidth", 100 * rate / bandwidth_);
    std::printf("\n");
  }

  // The steps that speculation chooses between, beside the predictions that it goes by.
  void Drafts() {
    const StepCost& cost = info_.cost;
    stepper_.TouchPages(1, 2 * kShortContext);
    for (const int rows : {1, 2, 3, 4, 8, 16}) {
      const double seconds =
          timer_.Median(5, [&] { stepper_.Step(1, kShortContext, kShortContext + rows, rows); });
      const double row_seconds = cost.seconds_per_token + cost.seconds_per_logit_row +
                                 kShortContext * cost.seconds_per_pair;
      std::printf("a token and %2d drafts   %7.1f ms, predicted %.1f\n", rows - 1, 1e3 * seconds,
                  1e3 * (cost.seconds_per_step + rows * row_seconds));
    }
  }

  void Prefill(int tokens, int repeats) {
    const double seconds = timer_.Median(repeats, [&] {
      for (int i = 0; i < tokens; i += kPrompt) stepper_.Step(1, i, std::min(i + kPrompt, tokens));
    });
    std::printf("prefill    %5d        %7.1f tokens/s\n", tokens, tokens / seconds);
  }

 private:
  const Program& program_;
  const BackendInfo& info_;
  const Timer& timer_;
  double bandwidth_;  // 0 when it was not measured.
  Stepper stepper_;
};

void Run(const Settings& settings, const Program& program, int threads, double bandwidth) {
  const Timer timer(threads);
  const int context = settings.long_context;
  const BackendOptions options = {.threads = threads,
                                  .max_context = context + 1,
                                  .max_step_tokens = kPrompt,
                                  .kv_cache_tokens = context + kStreams * 2 * kShortContext,
                                  .cpu_kernels = settings.kernels};
  std::unique_ptr<Backend> backend;
  const double load_seconds = timer.Once([&] { backend = MakeCpuBackend(program, options); });
  std::printf("%s; %.0f MB of weights; ready in %.2f s\n", backend->info().device.c_str(),
              backend->info().weight_bytes / 1e6, load_seconds);

  const std::set<std::string>& rows = settings.rows;
  ModelBench bench(*backend, program, timer, bandwidth);
  if (rows.contains("decode")) bench.Decode(1, kShortContext, 31);
  if (rows.contains("batch")) bench.Decode(kStreams, kShortContext, 9);
  if (rows.contains("drafts")) bench.Drafts();
  if (rows.contains("prefill")) bench.Prefill(kPrompt, 3);
  if (rows.contains("long-decode")) bench.Decode(1, context, 15);
  if (rows.contains("long-prefill")) bench.Prefill(context, 1);
}

void Run(const Settings& settings) {
  const bool wants_bandwidth = settings.rows.contains("bandwidth");
  const bool wants_model = !wants_bandwidth || settings.rows.size() > 1;
  const Program program = wants_model ? MakeProgram(settings) : Program();
  for (const int threads : settings.threads) {
    double bandwidth = 0;
    if (wants_bandwidth) {
      cpu::ThreadPool pool(threads);
      bandwidth = MeasureReadBandwidth(pool, Timer(threads));
    }
    if (wants_model) Run(settings, program, threads, bandwidth);
  }
}

}  // namespace
}  // namespace nibble::bench

int main(int argc, char** argv) try {
  nibble::bench::Settings settings;
  for (int i = 1; i < argc; ++i) {
    if (nibble::bench::Parse(argv[i], settings)) continue;
    if (std::string(argv[i]) == "--help") {
      std::fputs(nibble::bench::kUsage, stdout);
      return 0;
    }
    std::fprintf(stderr, "cannot use %s\n%s", argv[i], nibble::bench::kUsage);
    return 2;
  }
  nibble::bench::Run(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
