#include "server/bench/sweep.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>

#include "engine/base/error.h"
#include "server/bench/report.h"

namespace nibble::bench {
namespace {

// Without --num-prompts, a point lasts about this long.
constexpr int kDefaultPromptsPerStream = 4;
constexpr double kDefaultArrivalSeconds = 30;

void WriteOutput(const std::string& path, const std::string& text, std::ios::openmode mode) {
  if (path.empty()) return;
  std::ofstream file(path, mode);
  if (file << text << std::flush) return;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("cannot write {}: {}", path, std::strerror(errno)));
}

std::vector<Load> PlanLoads(const SweepOptions& options, int num_file_prompts) {
  const int asked = options.num_prompts > 0 ? options.num_prompts : num_file_prompts;
  std::vector<Load> loads;
  for (const double rate : options.rates) {
    const int usual = 1 + static_cast<int>(rate * kDefaultArrivalSeconds);
    loads.push_back({.rate = rate, .num_prompts = asked > 0 ? asked : usual});
  }
  if (!loads.empty()) return loads;
  for (const int concurrency : options.concurrencies) {
    const int num_prompts = asked > 0 ? asked : kDefaultPromptsPerStream * concurrency;
    if (num_prompts < concurrency) {
      throw Error(ErrorKind::kInvalidArgument,
                  fmt::format("{} prompts cannot fill {} streams; raise --num-prompts", num_prompts,
                              concurrency));
    }
    loads.push_back({.concurrency = concurrency, .num_prompts = num_prompts});
  }
  return loads;
}

// One line on standard error that is redrawn in place, and only for a terminal.
class ProgressLine {
 public:
  ~ProgressLine() { Show(""); }

  void Show(const std::string& text) const {
    if (terminal_) std::cerr << "\r" + text + "\033[K" << std::flush;
  }

 private:
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
};

Summary RunPoint(Client& client, const Load& load, const PromptSource& prompts,
                 const RequestOptions& request, const std::function<bool()>& stop) {
  const ProgressLine progress;
  const auto keep_going = [&](int num_ended, int num_open, double seconds) {
    progress.Show(fmt::format("{}: {} of {} ended, {} open, {:.0f} s", DescribeLoad(load),
                              num_ended, load.num_prompts, num_open, seconds));
    return !stop();
  };
  return Summarize(load, RunLoad(client, load, prompts, request, keep_going));
}

Report StartReport(const SweepOptions& options, Client& client) {
  Report report;
  report.server = options.grpc_address.empty() ? options.url : options.grpc_address;
  report.prompt_file = options.prompt_file;
  report.shape = options.shape;
  report.options = options.request;
  std::string& title = report.options.model;
  for (const std::string& model : options.models) title += (title.empty() ? "" : ", ") + model;
  if (title.empty()) title = client.FindModel();
  if (options.prompt_file.empty()) report.options.ignore_eos = true;
  // A new seed for each test, or the second would find the first's prompts in the prefix cache.
  report.seed = options.seed ? *options.seed : std::random_device()();
  return report;
}

}  // namespace

void RunSweep(const SweepOptions& options, const std::function<bool()>& interrupted) {
  std::vector<Prompt> from_file;
  if (!options.prompt_file.empty()) from_file = ReadPromptFile(options.prompt_file, options.shape);
  const std::vector<Load> loads = PlanLoads(options, static_cast<int>(from_file.size()));
  const auto client = options.grpc_address.empty()
                          ? MakeHttpClient(options.url, options.access)
                          : MakeGrpcClient(options.grpc_address, options.access);
  Report report = StartReport(options, *client);
  // A wrong path should show before the test, not after it.
  for (const auto& path : {options.json_file, options.svg_file}) {
    WriteOutput(path, "", std::ios::app);
  }
  std::cout << fmt::format("{} at {}: {}, seed {}\n", Printable(report.options.model),
                           Printable(report.server), DescribePrompts(report), report.seed)
            << std::flush;

  std::mt19937_64 seeds(report.seed);
  size_t next_line = 0;
  const PromptSource file_prompts = [&] { return from_file[next_line++ % from_file.size()]; };
  bool stopped = false;
  const auto stop = [&] { return stopped = stopped || interrupted(); };
  int num_failed = 0;
  for (Load load : loads) {
    load.max_seconds = options.max_seconds;
    load.seed = seeds();
    if (options.models.size() > 1) load.models = options.models;
    const PromptSource prompts =
        from_file.empty() ? SyntheticPrompts(options.shape, seeds()) : file_prompts;
    const Summary& point =
        report.points.emplace_back(RunPoint(*client, load, prompts, report.options, stop));
    std::cout << '\n' << FormatSummary(point) << std::flush;
    num_failed += point.num_failed;
    if (stop() || point.num_failed == load.num_prompts) break;
  }
  WriteOutput(options.json_file, FormatJson(report), std::ios::trunc);
  WriteOutput(options.svg_file, DrawChart(report), std::ios::trunc);
  if (num_failed > 0) {
    throw Error(ErrorKind::kUnavailable, fmt::format("requests failed: {}", num_failed));
  }
}

}  // namespace nibble::bench
