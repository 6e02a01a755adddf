// `nibble bench`: the flags of the load generator.
#include <csignal>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <string>

#include "server/bench/openai.h"
#include "server/bench/sweep.h"
#include "server/cli/client_flags.h"
#include "server/cli/commands.h"
#include "server/cli/common_flags.h"
#include "server/cli/stop_signal.h"

namespace nibble {
namespace {

constexpr int kMaxBenchStreams = 50000;  // Each takes one of the host's ports.
constexpr int kMaxBenchCount = 10000000;

// Unlike CLI::Range, it refuses NaN.
CLI::Validator Between(double low, double high) {
  const auto check = [low, high](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    std::ostringstream complaint;
    complaint.precision(10);
    complaint << "must be from " << low << " to " << high << ", not " << text;
    return value >= low && value <= high ? std::string() : complaint.str();
  };
  return {check, ""};
}

void AddTargetFlags(CLI::App& command, bench::SweepOptions& options) {
  command.option_defaults()->group("Server");
  CLI::Option* const url =
      command.add_option("--url", options.url, "An OpenAI-style server")->capture_default_str();
  command.add_option("--grpc", options.grpc_address, "Use nibble's gRPC API at this address")
      ->type_name("HOST:PORT")
      ->check(CheckNotEmpty)
      ->excludes(url);
  AddClientFlags(command, options.access);
  command
      .add_option("--model", options.models,
                  "By default, the first that it lists; if repeated, requests take them in turn")
      ->allow_extra_args(false);
}

void AddLoadFlags(CLI::App& command, bench::SweepOptions& options) {
  command.option_defaults()->group("Load");
  CLI::Option* const concurrency =
      command
          .add_option("--concurrency", options.concurrencies, "Requests kept open; 1,4,16 sweeps")
          ->delimiter(',')
          ->check(Between(1, kMaxBenchStreams))
          ->default_str("1");
  command.add_option("--rate", options.rates, "Poisson arrivals a second; a list sweeps")
      ->delimiter(',')
      ->check(Between(0.001, kMaxBenchStreams))
      ->excludes(concurrency);
  command
      .add_option("--num-prompts", options.num_prompts,
                  "Requests in each point; by default the file's, 4 a stream, or 30 s of arrivals")
      ->check(Between(1, kMaxBenchCount));
  command.add_option("--max-seconds", options.max_seconds, "Cut each point short after this long")
      ->check(Between(0.001, kMaxBenchCount))
      ->capture_default_str();
}

void AddPromptFlags(CLI::App& command, bench::SweepOptions& options) {
  command.option_defaults()->group("Requests");
  bench::PromptShape& shape = options.shape;
  const auto add_length = [&](const char* name, int& value, int low, const char* help) {
    return command.add_option(name, value, help)
        ->check(Between(low, kMaxBenchCount))
        ->capture_default_str();
  };
  CLI::Option* const input = add_length("--input-len", shape.input_len, 1, "Tokens of each prompt");
  CLI::Option* const prefix = add_length("--shared-prefix-len", shape.shared_prefix_len, 0,
                                         "How many of them all prompts have in common");
  add_length("--output-len", shape.output_len, 1, "Tokens of each reply");
  command.add_option("--prompts", options.prompt_file, "JSON lines, in place of random prompts")
      ->type_name("FILE")
      ->check(CheckNotEmpty)
      ->excludes(input)
      ->excludes(prefix);
  command.add_flag("--chat", shape.chat, "Send each prompt as a user's message");
  command.add_flag("--ignore-eos", options.request.ignore_eos,
                   "Go on past end tokens, as random prompts always do");
  command.add_option("--temperature", options.request.temperature, "0 is greedy")
      ->check(Between(0, 100))
      ->capture_default_str();
  command.add_option("--top-p", options.request.top_p, "The share of probability to sample from")
      ->check(Between(0, 1))
      ->capture_default_str();
  command.add_option("--extra-body", options.request.extra_body, "More fields for each request")
      ->type_name("JSON")
      ->check([](const std::string& text) {
        return bench::IsJsonObject(text) ? "" : "must be a JSON object";
      })
      ->excludes("--grpc");
  command.add_option("--seed", options.seed, "Of prompts and arrivals; by default, a new one");
}

void Bench(const bench::SweepOptions& options) {
  if (options.shape.shared_prefix_len > options.shape.input_len) {
    throw CLI::ValidationError("--shared-prefix-len is part of --input-len, and cannot exceed it");
  }
  // The key must not go out in plain text when TLS was asked for.
  const bool wants_tls = options.access.tls || !options.access.ca_file.empty();
  if (wants_tls && options.grpc_address.empty() && !options.url.starts_with("https://")) {
    throw CLI::ValidationError("with --tls or --ca-file, --url must begin with https://");
  }
  std::signal(SIGPIPE, SIG_IGN);  // A server that hangs up is a failed request.
  ExitOnStopSignal();
  DeferStopSignal();
  bench::RunSweep(options, [] { return WaitForStopSignal(std::chrono::milliseconds(0)); });
}

}  // namespace

void AddBenchCommand(CLI::App& program) {
  const auto options = std::make_shared<bench::SweepOptions>();
  CLI::App& command = *program.add_subcommand("bench", "Measure a server's throughput and latency");
  AddTargetFlags(command, *options);
  AddLoadFlags(command, *options);
  AddPromptFlags(command, *options);
  command.option_defaults()->group("Output");
  command.add_option("--json", options->json_file, "Write every figure here")->type_name("FILE");
  command.add_option("--svg", options->svg_file, "Draw latency against throughput here")
      ->type_name("FILE");
  command.callback([options] { Bench(*options); });
}

}  // namespace nibble
