// The `nibble` program. It exits with 0, with 1 after a failure, or with 2 after a wrong setting.
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <cctype>
#include <iostream>
#include <string>
#include <vector>

#include "server/cli/commands.h"
#include "server/cli/terminal.h"
#include "server/cli/version.h"
#include "server/cli/vllm_flags.h"

namespace {

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

// Messages quote the user's text, which must not break the line or drive the terminal.
int Fail(std::string message, int status) {
  std::replace_if(
      message.begin(), message.end(), [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  std::cerr << "nibble: " << nibble::Harmless(message) << '\n';
  return status;
}

// Each connection takes a descriptor, and the usual soft limit of 1024 is less than a full queue.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int RunProgram(int argc, char** argv) {
  RaiseOpenFileLimit();
  // Standard output is kept for results.
  spdlog::set_default_logger(spdlog::stderr_color_mt("nibble"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");

  CLI::App program("Serves language models from 4-bit weights, over HTTP and gRPC.", "nibble");
  program.set_version_flag("--version", nibble::VersionLine());
  program.require_subcommand(0, 1);
  nibble::AddServeCommand(program);
  nibble::AddChatCommand(program);
  nibble::AddTuneCommand(program);
  nibble::AddDownloadCommand(program);
  nibble::AddInspectCommand(program);
  nibble::AddQuantizeCommand(program);
  nibble::AddPerplexityCommand(program);
  nibble::AddBenchCommand(program);
  try {
    std::vector<std::string> words = nibble::RespellFlags(program, {argv + 1, argv + argc});
    std::reverse(words.begin(), words.end());  // As CLI11 wants them.
    program.parse(words);
  } catch (const CLI::Success& request) {  // For help or the version.
    return program.exit(request);
  }
  if (!program.get_subcommands().empty()) return 0;
  std::cerr << program.help();
  return kExitUsage;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return RunProgram(argc, argv);
  } catch (const CLI::RuntimeError& told) {
    return told.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return Fail(std::string(error.what()) + " (see --help)", kExitUsage);
  } catch (const std::exception& error) {
    return Fail(error.what(), kExitFailure);
  }
}
