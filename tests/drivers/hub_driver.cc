// Lets Python tests run the hub client: `hub_driver MODEL REVISION` prints the model's folder, with
// progress and errors on standard error.
#include <exception>
#include <iostream>

#include "engine/checkpoint/hub/hub.h"

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: hub_driver MODEL REVISION\n";
    return 2;
  }
  const auto report = [](const nibble::DownloadProgress& progress) {
    std::cerr << progress.file << " " << progress.done_bytes << "/" << progress.total_bytes << "\n";
  };
  const auto options = nibble::HubOptions::FromEnvironment();
  std::cout << nibble::ResolveModel(argv[1], argv[2], options, report).string() << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
