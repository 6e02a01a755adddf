// `nibble download`: fetches a model into the Hugging Face cache and prints its path.
#include <iostream>
#include <memory>
#include <string>

#include "server/cli/commands.h"
#include "server/cli/common_flags.h"
#include "server/cli/fetch_model.h"

namespace nibble {

void AddDownloadCommand(CLI::App& program) {
  struct Flags {
    std::string model;
    std::string revision;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *program.add_subcommand("download", "Fetch a model and print its path");
  command
      .add_option("model", flags->model,
                  "A Hugging Face name, as owner/name, or owner/name:Q4_K_M for GGUF")
      ->required();
  AddRevisionFlag(command, flags->revision);
  command.callback(
      [flags] { std::cout << FetchModel(flags->model, flags->revision).string() << '\n'; });
}

}  // namespace nibble
