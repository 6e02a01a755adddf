// `nibble tune`: has a running server fine-tune its model on a file. The new model's name goes to
// standard output, and all else to standard error.
#include <spdlog/fmt/fmt.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>

#include "engine/base/error.h"
#include "server/cli/client_flags.h"
#include "server/cli/commands.h"
#include "server/cli/common_flags.h"
#include "server/cli/stop_signal.h"
#include "server/cli/terminal.h"
#include "server/cli/tuning_client.h"
#include "server/cli/tuning_display.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kTunePollPeriod{500};
// A job outlives a restart of its server, so following it does too.
constexpr std::chrono::minutes kTuneOutagePatience{5};

struct TuneFlags {
  TuningServer server;
  std::string file;
  std::string validation_file;
  std::string follow;
  std::string cancel;
  nlohmann::json job = {{"model", ""}};  // The request, but for its files.
};

std::string TuneKeyFromEnvironment() {
  for (const char* name : {"NIBBLE_ADMIN_KEY", "NIBBLE_API_KEY"}) {
    const char* const value = std::getenv(name);
    if (value == nullptr || *value == '\0') continue;
    std::string key = FirstKeyOf(value);
    if (const std::string fault = CheckClientKey(key); !fault.empty()) {
      throw CLI::ValidationError(name, fault);
    }
    return key;
  }
  return "";
}

std::string CreateTuningJob(const TuningClient& client, const TuneFlags& flags) {
  // Learns of a wrong key, or that fine-tuning is off, before a long upload.
  client.Get("/fine_tuning/jobs?limit=1");
  nlohmann::json request = flags.job;
  std::vector<std::string> uploads;
  try {
    request["training_file"] = uploads.emplace_back(client.Upload(flags.file));
    if (!flags.validation_file.empty()) {
      request["validation_file"] = uploads.emplace_back(client.Upload(flags.validation_file));
    }
    // From here on there may be a job, which Ctrl-C must not leave unnamed.
    ExitOnStopSignal();
    DeferStopSignal();
    return client.Post("/fine_tuning/jobs", request).at("id").get<std::string>();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUnavailable) throw;
    for (const std::string& id : uploads) client.Delete("/files/" + id);
    throw;
  }
}

// Shows the events after `last_event`, and returns the job as it was before them.
nlohmann::json PollTuningJob(const TuningClient& client, const std::string& id,
                             std::string& last_event, TuningDisplay& display) {
  nlohmann::json job = client.Get(TuningJobPath(id));
  for (bool has_more = true; has_more;) {
    const nlohmann::json page = client.Get(TuningJobPath(id) + "/events?order=asc&limit=1000" +
                                           (last_event.empty() ? "" : "&after=" + last_event));
    for (const nlohmann::json& event : page.at("data")) {
      display.Show(event);
      last_event = event.at("id").get<std::string>();
    }
    has_more = page.value("has_more", false);
  }
  return job;
}

// The job once it has ended, or nothing after Ctrl-C.
std::optional<nlohmann::json> FollowTuningJob(const TuningClient& client, const std::string& id) {
  using Clock = std::chrono::steady_clock;
  TuningDisplay display;
  std::string last_event;
  std::optional<Clock::time_point> outage_start;
  do {
    try {
      nlohmann::json job = PollTuningJob(client, id, last_event, display);
      outage_start.reset();
      const std::string status = job.at("status");
      if (status == "succeeded" || status == "failed" || status == "cancelled") return job;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnavailable) throw;
      if (!outage_start) {
        display.Say(std::string(error.what()) + "; waiting for it");
        outage_start = Clock::now();
      }
      if (Clock::now() - *outage_start > kTuneOutagePatience) throw;
    }
  } while (!WaitForStopSignal(kTunePollPeriod));
  return std::nullopt;
}

std::string TuneServerWords(const TuningServer& server) {
  return (server.url == TuningServer().url ? "" : " --url " + ShellQuote(server.url)) +
         (server.ca_file.empty() ? "" : " --ca-file " + ShellQuote(server.ca_file));
}

void ReportTunedModel(const TuningClient& client, const TuningServer& server,
                      const nlohmann::json& job) {
  const std::string status = job.at("status");
  if (status == "cancelled") throw Error(ErrorKind::kInvalidArgument, "the job was cancelled");
  if (status == "failed") {
    throw Error(ErrorKind::kInvalidArgument,
                "the job failed: " + job.at("error").value("message", ""));
  }
  const std::string model = job.at("fine_tuned_model");
  std::cout << Harmless(model) << '\n' << std::flush;
  const nlohmann::ordered_json body = {{"model", model},
                                       {"messages", {{{"role", "user"}, {"content", "Hello"}}}}};
  std::cerr << Harmless(
      fmt::format("Ask for it by name:\n  nibble chat --model {}\n"
                  "  curl {}{} -H 'Content-Type: application/json'{} -d {}\n",
                  ShellQuote(model), ShellQuote(client.root() + "/chat/completions"),
                  server.ca_file.empty() ? "" : " --cacert " + ShellQuote(server.ca_file),
                  server.api_key.empty() ? "" : R"( -H "Authorization: Bearer $NIBBLE_API_KEY")",
                  ShellQuote(body.dump())));
}

void Tune(TuneFlags& flags) {
  if (flags.file.empty() && flags.follow.empty() && flags.cancel.empty()) {
    throw CLI::RequiredError("FILE, --follow or --cancel");
  }
  // The key must not go out in plain text when TLS was asked for.
  if (!flags.server.ca_file.empty() && !flags.server.url.starts_with("https://")) {
    throw CLI::ValidationError("with --ca-file, --url must begin with https://");
  }
  if (flags.server.api_key.empty()) flags.server.api_key = TuneKeyFromEnvironment();
  std::signal(SIGPIPE, SIG_IGN);
  const TuningClient client(flags.server);
  if (!flags.cancel.empty()) {
    client.Post(TuningJobPath(flags.cancel) + "/cancel", nlohmann::json::object());
    std::cerr << "The job is cancelled.\n";
    return;
  }
  std::string id = flags.follow;
  if (id.empty()) {
    id = CreateTuningJob(client, flags);
  } else {
    client.Get(TuningJobPath(id));  // A wrong address is no outage to wait out.
    ExitOnStopSignal();
    DeferStopSignal();
  }
  std::cerr << "job " << Harmless(id) << '\n';
  if (const std::optional<nlohmann::json> job = FollowTuningJob(client, id)) {
    return ReportTunedModel(client, flags.server, *job);
  }
  std::cerr << Harmless(
      fmt::format("The job goes on in the server.\n  nibble tune{0} --follow {1}\n  nibble tune{0} "
                  "--cancel {1}\n",
                  TuneServerWords(flags.server), id));
  throw CLI::RuntimeError(128 + SIGINT);
}

// A flag that is sent as it is, and checked by the server.
template <typename Value>
CLI::Option* AddJobFlag(CLI::App& command, TuneFlags& flags, const std::string& name,
                        const std::string& place, const std::string& help) {
  const auto store = [&flags, name, place](const Value& value) {
    if constexpr (std::is_floating_point_v<Value>) {
      // JSON would carry it as null, which stands for "auto".
      if (!std::isfinite(value)) throw CLI::ValidationError(name, "must be finite");
    }
    flags.job[nlohmann::json::json_pointer(place)] = value;
  };
  return command.add_option_function<Value>(name, store, help)->needs("FILE");
}

void AddTuneJobFlags(CLI::App& command, TuneFlags& flags) {
  command.option_defaults()->group("Job");
  AddFileFlag(command, "--validation-file", flags.validation_file, "Conversations to measure on")
      ->needs("FILE");
  AddJobFlag<std::string>(command, flags, "--model", "/model",
                          "By default, the one that is served");
  AddJobFlag<std::string>(command, flags, "--suffix", "/suffix", "A part of the new model's name");
  AddJobFlag<int64_t>(command, flags, "--seed", "/seed", "Makes the run repeatable");

  command.option_defaults()->group("Hyperparameters, chosen by the server unless given");
  const std::string in = "/hyperparameters/";
  AddJobFlag<int>(command, flags, "--epochs", in + "n_epochs", "Times through the file");
  AddJobFlag<int>(command, flags, "--batch-size", in + "batch_size", "Conversations in a step");
  AddJobFlag<double>(command, flags, "--learning-rate", in + "learning_rate", "At its peak");
  AddJobFlag<double>(command, flags, "--learning-rate-multiplier", in + "learning_rate_multiplier",
                     "Of the rate that is given or chosen");
  AddJobFlag<int>(command, flags, "--lora-rank", in + "lora_rank", "Of the adapter");
  AddJobFlag<double>(command, flags, "--lora-alpha", in + "lora_alpha",
                     "The adapter is scaled by alpha / rank");
  AddJobFlag<std::string>(command, flags, "--optimizer", in + "optimizer", "adamw, or qpola");
  AddJobFlag<int>(command, flags, "--max-length", in + "max_length",
                  "Tokens; a longer conversation loses its end");
}

}  // namespace

void AddTuneCommand(CLI::App& program) {
  const auto flags = std::make_shared<TuneFlags>();
  CLI::App& command = *program.add_subcommand("tune", "Fine-tune the model of a running server");
  CLI::Option* const file =
      command.add_option("FILE", flags->file, "Conversations to learn from, as JSON lines")
          ->check(CLI::ExistingFile);
  CLI::Option* const follow =
      command.add_option("--follow", flags->follow, "Follow a job that was started earlier")
          ->type_name("JOB")
          ->excludes(file);
  command.add_option("--cancel", flags->cancel, "Cancel a job")
      ->type_name("JOB")
      ->excludes(file, follow);

  command.option_defaults()->group("Server");
  command.add_option("--url", flags->server.url, "Its HTTP address")->capture_default_str();
  command
      .add_option("--api-key", flags->server.api_key,
                  "Its admin key; by default NIBBLE_ADMIN_KEY, or else NIBBLE_API_KEY")
      ->check(CheckClientKey);
  AddFileFlag(command, "--ca-file", flags->server.ca_file,
              "Trust these certificates in place of the system's");
  AddTuneJobFlags(command, *flags);
  command.callback([flags] { Tune(*flags); });
}

}  // namespace nibble
